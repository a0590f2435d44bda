package logins

import (
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// sidecar returns a plain endpoint that leads to m over TLS.
func sidecar(t *testing.T, m *cluster.Member, cfg *tls.Config) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	cfg.NextProtos = []string{"h2"}
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := tls.Dial("tcp", kit.HostPort(m.Endpoint()), cfg)
			if err != nil {
				_ = client.Close()
				continue
			}
			go relay(client, server)
			go relay(server, client)
		}
	}()
	return "http://" + listener.Addr().String()
}

func TestProbesUnderASidecarsCertificateLogAtMostOneStackTrace(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady, Auth: true, ClientCertAuth: true})
	cfg := c.AddUser("app", "password", "app", cluster.ReadWrite)
	cfg.TLS, cfg.Endpoints = nil, nil
	for _, m := range c.Members {
		cfg.Endpoints = append(cfg.Endpoints, sidecar(t, m, c.CA.ClientTLS(c.CA.MustIssue(t, certs.Spec{CommonName: "sidecar"}))))
	}
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg)
	kit.Watch(t, cli, "app")
	for range 3 {
		kit.Check(t, etcdx.CheckQuorum(kit.Bounded(t), cli))
	}
	// A probe is at most two requests.
	before := calls.Of(kit.ProbeCalls)
	etcdtest.Until(t, "there have been three more probes", func() bool { return calls.Of(kit.ProbeCalls) >= before+6 })

	traces := 0
	for _, m := range c.Members {
		log, err := m.Log()
		kit.Check(t, err)
		traces += strings.Count(log, "cannot find a user for permission check")
	}
	if traces > 1 {
		t.Errorf("etcd logged %d stack traces", traces)
	}
}
