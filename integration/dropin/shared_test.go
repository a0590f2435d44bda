package dropin

import (
	"context"
	"net"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// Tests that break nothing share these clusters, each under its own keys.
var (
	single  = kit.Shared{}
	secured = kit.Shared{Config: cluster.Config{ClientCertAuth: true, Auth: true}}
	trio    = kit.Shared{Config: cluster.Config{Size: 3}}
)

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
