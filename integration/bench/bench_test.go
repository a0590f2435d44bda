package bench

import (
	"flag"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
)

var scale = flag.Int("scale", 10_000, "number of idle watches, and of leases")

func TestMain(m *testing.M) {
	cluster.Main()
	m.Run()
}

// A kind is a way to build a client.
type kind func(clientv3.Config) (*clientv3.Client, error)

func plain(cfg clientv3.Config) (*clientv3.Client, error)   { return clientv3.New(cfg) }
func wrapped(cfg clientv3.Config) (*clientv3.Client, error) { return etcdx.New(cfg) }

// eachKind runs f for both kinds, under the names that benchstat -col /client compares.
func eachKind(b *testing.B, f func(*testing.B, kind)) {
	b.Run("client=clientv3", func(b *testing.B) { f(b, plain) })
	b.Run("client=etcdx", func(b *testing.B) { f(b, wrapped) })
}

// connect returns a client of all of c's members that has made one call.
func (k kind) connect(b *testing.B, c *cluster.Fixture) *clientv3.Client {
	b.Helper()
	cfg := c.ClientConfig()
	cfg.Endpoints = nil
	for _, m := range c.Members {
		cfg.Endpoints = append(cfg.Endpoints, m.DirectEndpoint())
	}
	cli, err := k(cfg)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = cli.Close() })
	if _, err := cli.Get(b.Context(), "absent"); err != nil {
		b.Fatal(err)
	}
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
