package calls

import (
	"errors"
	"slices"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestMain(m *testing.M) { kit.Main(m, 6) }

// start starts a cluster for a test that runs beside others.
func start(t *testing.T, cfg cluster.Config) *cluster.Fixture {
	t.Helper()
	kit.NeedsMembers(t)
	t.Parallel()
	return cluster.Start(t, cfg)
}

// settled returns a client that knows every member to be healthy.
func settled(t *testing.T, c *cluster.Fixture, cfg clientv3.Config, opts ...etcdx.Option) *clientv3.Client {
	t.Helper()
	cli := subject.Start(t, cfg, opts...)
	kit.AwaitStates(t, cli, slices.Repeat([]etcdx.MemberState{etcdx.MemberHealthy}, len(c.Members))...)
	return cli
}

// together runs n copies of f at once, and returns their errors.
func together(n int, f func(i int) error) error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { errs[i] = f(i) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// connections returns how many connections the members have accepted from clients.
func connections(c *cluster.Fixture) (n int) {
	for _, m := range c.Members {
		n += m.Proxy.Stats().Accepted
	}
	return n
}
