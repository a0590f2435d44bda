package config

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// dialing has a client reach c's first member, whatever its endpoint says.
func dialing(c *cluster.Fixture) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", kit.HostPort(c.Members[0].Endpoint()))
	})
}

// explanation returns all that New and Diagnose say about cfg, less what they measure.
func explanation(t *testing.T, cfg clientv3.Config) string {
	cfg.DialTimeout = kit.Patience
	cli, err := etcdx.New(cfg)
	if err == nil {
		_ = cli.Close()
	}
	_, wrongName := errors.AsType[x509.HostnameError](err)
	report := etcdx.Diagnose(kit.Bounded(t), cfg)
	ep := report.Endpoints[0]
	expiries := slices.DeleteFunc(report.Warnings, func(w etcdx.Warning) bool { return !strings.Contains(w.Cause, "certificate") })
	return fmt.Sprintln(err, wrongName, ep.Stages, ep.CertNames, ep.CertExpiry, expiries)
}

func TestServersAreVerifiedAndFailuresExplainedAsWithConfigTLS(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true, ServerCert: &certs.Spec{DNSNames: []string{"etcd.test"}, IPs: []net.IP{{127, 0, 0, 2}}}})
	stranger := certs.MustCA(t)
	shortLived := c.CA.MustIssue(t, certs.Spec{}.ExpiringIn(time.Hour))
	for name, tt := range map[string]struct {
		host   string
		ca     *certs.CA
		cert   *certs.Cert
		refuse bool
		words  string
	}{
		"the right name":          {"etcd.test", c.CA, c.ClientCert, false, "{tls passed"},
		"the right address":       {"127.0.0.2", c.CA, c.ClientCert, false, "{tls passed"},
		"a certificate that ends": {"etcd.test", c.CA, shortLived, false, "the client certificate expires on"},
		"a wrong name":            {"other.test", c.CA, c.ClientCert, true, "not valid for other.test, only for etcd.test, 127.0.0.2"},
		"a wrong address":         {"127.0.0.1", c.CA, c.ClientCert, true, "not valid for 127.0.0.1, only for etcd.test, 127.0.0.2"},
		"a wrong CA":              {"etcd.test", stranger, c.ClientCert, true, "signed by an unknown authority"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fixed := clientv3.Config{Endpoints: []string{"https://" + tt.host + ":1"}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{dialing(c)}}
			rotating := fixed
			fixed.TLS = tt.ca.ClientTLS(tt.cert)
			kit.Check(t, trusting(tt.ca).showing(tt.cert).write(t, t.TempDir()).Apply(&rotating))

			if got, want := explanation(t, rotating), explanation(t, fixed); got != want || !strings.Contains(got, tt.words) {
				t.Errorf("got\n%swant %q in\n%s", got, tt.words, want)
			}
			if plain := kit.Clientv3.Start(t, rotating); tt.refuse {
				awaitRefusal(t, plain, "the server certificate is not accepted")
			} else {
				kit.CheckWorks(t, plain)
			}
		})
	}

	t.Run("a client certificate that etcd rejects", func(t *testing.T) {
		t.Parallel()
		cfg := clientv3.Config{Endpoints: []string{"etcd.test:1"}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{dialing(c)}}
		kit.Check(t, trusting(c.CA).showing(stranger.MustIssue(t, certs.Spec{})).write(t, t.TempDir()).Apply(&cfg))
		if got := explanation(t, cfg); strings.Count(got, "the server rejected the client certificate") != 2 {
			t.Errorf("got %s", got)
		}
	})
}

func TestTheProgramsOwnChecksStillApply(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{TLS: true})
		files, stranger := trusting(c.CA).write(t, t.TempDir()), certs.MustCA(t)
		pin := func(tls.ConnectionState) error { return errors.New("not the pinned key") }

		before := clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop(), TLS: &tls.Config{VerifyConnection: pin}}
		kit.Check(t, files.Apply(&before))
		awaitRefusal(t, kind.Start(t, before), "not the pinned key")

		after := withFiles(t, c, files)
		after.TLS.RootCAs = stranger.Pool()
		awaitRefusal(t, kind.Start(t, after), "unknown authority")

		own := clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop()}
		own.DialOptions = []grpc.DialOption{grpc.WithTransportCredentials(credentials.NewTLS(stranger.ClientTLS(nil)))}
		kit.Check(t, files.Apply(&own))
		awaitRefusal(t, kind.Start(t, own), "unknown authority")
	})
}

func TestAnHTTPEndpointStaysPlainAsWithConfigTLS(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{})
		kit.CheckWorks(t, kind.Start(t, withFiles(t, c, trusting(c.CA).write(t, t.TempDir()))))
	})
}
