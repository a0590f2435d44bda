package dropin

import (
	"context"
	"net"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// Tests that break nothing share these clusters, each under its own keys.
var (
	single  = kit.Shared{}
	secured = kit.Shared{Config: cluster.Config{ClientCertAuth: true, Auth: true}}
	trio    = kit.Shared{Config: cluster.Config{Size: 3}}
)

// confinedUser returns the login of a new user who may touch only keys under
// the user's own name.
func confinedUser(t *testing.T, c *cluster.Cluster) clientv3.Config {
	t.Helper()
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = kit.Unique(), "password"
	kit.Check(t, c.AddUser(cfg.Username, cfg.Password, cfg.Username, cluster.ReadWrite))
	return cfg
}

// dialerTo ignores the address that it is given.
func dialerTo(url string) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", kit.HostPort(url))
	}
}

// identical is ==, which programs use on clientv3's errors.
func identical(a, b error) bool {
	return a == b //nolint:errorlint // Identity is what is tested.
}
