package harm

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// blockLog gives cfg a log, at the default level, whose sink never returns while the
// test lasts. It returns the count of lines that have got stuck.
func blockLog(t *testing.T, cfg *clientv3.Config) *atomic.Int32 {
	stuck := new(atomic.Int32)
	cfg.Logger = loggerTo(zap.InfoLevel, func() {
		stuck.Add(1)
		<-t.Context().Done()
	})
	return stuck
}

// finishes fails the test if f does not return. A blocked log ignores contexts.
func finishes(t *testing.T, what string, f func() error) {
	t.Helper()
	done := make(chan error, 1)
	go func() { done <- f() }()
	select {
	case err := <-done:
		kit.Check(t, err)
	case <-time.After(kit.Patience):
		t.Fatalf("%s is held up", what)
	}
}

// clientv3 has nothing to say of an endpoint that is down, or of a connection that breaks.
func TestALogThatBlocksHoldsUpNoCallStreamOrClose(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{})
		cfg := kit.Through(c.ClientConfig(), c.Members...)
		cfg.Endpoints = append(cfg.Endpoints, "http://"+proxy.ClosedPort(t))
		blockLog(t, &cfg)
		var cli *clientv3.Client
		finishes(t, "New", func() (err error) {
			cli, err = kind(cfg)
			return err
		})
		t.Cleanup(func() { _ = cli.Close() })
		finishes(t, "a Put", func() error { return kit.ErrOf(cli.Put(t.Context(), "key", "before")) })

		watch := kit.Watch(t, cli, "other")
		c.Members[0].Proxy.Reset()
		kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "other", "v")))
		kit.ExpectEvent(t, watch, "v")
		finishes(t, "Close", cli.Close)
	})
}

func TestALogThatBlocksHoldsUpNoFailover(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	followers := c.Followers()
	frozen, cutOff := followers[0], followers[1]
	cfg := kit.Through(c.ClientConfig(), frozen)
	stuck := blockLog(t, &cfg)
	cli := subject.Start(t, cfg)
	watch := kit.Watch(t, cli, "key")

	cutOff.Proxy.Refuse()
	cli.SetEndpoints(c.Endpoints()...)
	kit.Eventually(t, func() error {
		if stuck.Load() == 0 {
			return errors.New("the member that cannot be reached was not logged")
		}
		return nil
	})

	frozen.Freeze()
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "key", "v")))
	for range 4 {
		finishes(t, "a Get", func() error { return kit.ErrOf(cli.Get(t.Context(), "key", clientv3.WithPrefix())) })
	}
	kit.ExpectEvent(t, watch, "v")
	finishes(t, "Close", cli.Close)
}
