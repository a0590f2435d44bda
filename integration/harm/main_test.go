package harm

import (
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

func TestMain(m *testing.M) { kit.Main(m, 8) }

// Tests that break nothing share these clusters.
var (
	trio    = kit.Shared{Config: cluster.Config{Size: 3, ElectionTimeout: cluster.Steady}}
	secured = kit.Shared{Config: cluster.Config{Auth: true}}
)

// intercept adds a unary interceptor to cfg, inside clientv3's own.
func intercept(cfg *clientv3.Config, f grpc.UnaryClientInterceptor) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(f))
}

// presentAs has cfg present a client certificate with this common name.
func presentAs(t *testing.T, c *cluster.Fixture, cfg *clientv3.Config, name string) {
	t.Helper()
	kit.SkipBehindProxy(t, "does not pass on the name in a certificate")
	cfg.TLS = c.CA.ClientTLS(c.CA.MustIssue(t, certs.Spec{CommonName: name}))
}
