package bench

import (
	"flag"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

var scale = flag.Int("scale", 10_000, "number of idle watches, and of leases")

// eachKind runs f for both kinds, under the names that benchstat -col /client compares.
func eachKind(b *testing.B, f func(*testing.B, kit.Kind)) {
	b.Run("client=clientv3", func(b *testing.B) { f(b, kit.Clientv3) })
	b.Run("client=etcdx", func(b *testing.B) { f(b, kit.Etcdx) })
}

// connect returns a client of all of c's members that has made one call.
func connect(b *testing.B, k kit.Kind, c *cluster.Fixture) *clientv3.Client {
	b.Helper()
	cfg := c.ClientConfig()
	cfg.Endpoints = nil
	for _, m := range c.Members {
		cfg.Endpoints = append(cfg.Endpoints, m.DirectEndpoint())
	}
	cli := k.Start(b, cfg)
	kit.Check(b, kit.ErrOf(cli.Get(b.Context(), "absent")))
	return cli
}

// share has some goroutines call f with each of 0 to n-1 between them.
func share(b *testing.B, goroutines, n int, f func(i int) error) {
	var next atomic.Int64
	var running sync.WaitGroup
	work := func() {
		for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
			if err := f(i - 1); err != nil {
				b.Error(err)
				return
			}
		}
	}
	for range goroutines - 1 {
		running.Go(work)
	}
	work() // so that a single caller is one goroutine, not a new one for each turn
	running.Wait()
	if b.Failed() {
		b.FailNow()
	}
}
