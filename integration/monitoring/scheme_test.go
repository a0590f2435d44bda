package monitoring

import (
	"crypto/tls"
	"errors"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// In each case all that the client sees is a connection that closes.
func TestAProxyWhoseBackendIsDownIsToldFromTheWrongScheme(t *testing.T) {
	t.Parallel()
	ca := certs.MustCA(t)
	trusting := ca.ClientTLS(nil)
	passing := proxy.Start(t, proxy.ClosedPort(t)).Addr()
	terminating, err := proxy.NewTLS(proxy.ClosedPort(t), &tls.Config{
		Certificates: []tls.Certificate{ca.MustIssue(t, certs.Loopback()).TLS()}, NextProtos: []string{"h2"},
	})
	kit.Check(t, err)
	t.Cleanup(terminating.Close)
	_, plainEtcd, _ := strings.Cut(cluster.Start(t, cluster.Config{}).Members[0].Endpoint(), "://")
	_, tlsEtcd, _ := strings.Cut(cluster.Start(t, cluster.Config{TLS: true}).Members[0].Endpoint(), "://")

	const backendDown = "check that etcd is running behind any proxy"
	for name, tc := range map[string]struct {
		endpoint    string
		tls         *tls.Config
		class       etcdx.Class
		stage, hint string
	}{
		"plain, backend down":            {"http://" + passing, nil, etcdx.ClassUnavailable, "connection", backendDown},
		"TLS, backend down":              {"https://" + passing, trusting, etcdx.ClassUnavailable, "connection", backendDown},
		"TLS to the proxy, backend down": {"https://" + terminating.Addr(), trusting, etcdx.ClassUnavailable, "connection", backendDown},
		"plain to a TLS port":            {"http://" + tlsEtcd, nil, etcdx.ClassTLS, "tls", "use https://"},
		"TLS to a plain port":            {"https://" + plainEtcd, trusting, etcdx.ClassTLS, "tls", "use http://"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := clientv3.Config{Endpoints: []string{tc.endpoint}, TLS: tc.tls, DialTimeout: kit.Brief, Logger: zap.NewNop()}
			diagnosed := make(chan etcdx.Report, 1)
			go func() { diagnosed <- etcdx.Diagnose(t.Context(), cfg) }()

			cli, err := etcdx.New(cfg)
			if err == nil {
				_ = cli.Close()
			}
			e, ok := errors.AsType[*etcdx.DialError](err)
			if !ok || etcdx.Classify(err) != tc.class || etcdx.IsTransient(err) != (tc.class == etcdx.ClassUnavailable) ||
				!strings.Contains(e.Endpoints[0].Hint, tc.hint) {
				t.Errorf("New gave the class %v: %v", etcdx.Classify(err), err)
			}

			stages := (<-diagnosed).Endpoints[0].Stages
			for _, s := range stages {
				if failed := s.Result == etcdx.StageFailed; failed != (s.Name == tc.stage) || failed && !strings.Contains(s.Hint, tc.hint) {
					t.Fatalf("Diagnose gave %+v", stages)
				}
			}
		})
	}
}
