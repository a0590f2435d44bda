package bench

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// BenchmarkListWatchServerMemory has 20 clients follow a prefix of 50 MB, in which nothing
// changes, and cuts them off for 8 s. It reports what etcd allocates from their return
// until they are current, and how much its resident memory grows. clientv3's clients have
// plain watches, and get a fixed time, since they show no sign of being current.
func BenchmarkListWatchServerMemory(b *testing.B) {
	const prefix, keys, valueSize, clients = "list/", 5000, 10_000, 20
	const outage, recovery = 8 * time.Second, 5 * time.Second
	for _, restart := range []bool{false, true} {
		b.Run(fmt.Sprint("restart=", restart), func(b *testing.B) {
			c := cluster.Start(b, cluster.Config{})
			member := c.Members[0]
			share(b, 4, keys, func(i int) error {
				return kit.ErrOf(c.Admin().Put(b.Context(), fmt.Sprint(prefix, i), strings.Repeat("v", valueSize)))
			})
			measure := func(b *testing.B, awaitCurrent func(current bool)) {
				metric := func(name string) float64 { return c.For(b).MetricSum(name) / 1e6 }
				var allocated, growth float64
				for b.Loop() {
					member.Proxy.Pause()
					time.Sleep(outage)
					awaitCurrent(false)
					if restart {
						member.Kill()
						c.For(b).Restart(member)
						c.For(b).Leader()
					}
					allocatedBefore, residentBefore := metric("go_memstats_alloc_bytes_total"), metric("process_resident_memory_bytes")
					member.Proxy.Resume()
					time.Sleep(recovery)
					awaitCurrent(true)
					allocated += metric("go_memstats_alloc_bytes_total") - allocatedBefore
					growth += metric("process_resident_memory_bytes") - residentBefore
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(allocated/float64(b.N), "server-MB-allocated")
				b.ReportMetric(growth/float64(b.N), "server-MB-growth")
			}

			b.Run("client=clientv3", func(b *testing.B) {
				for range clients {
					kit.Watch(b, kit.Clientv3.Start(b, c.ClientConfig()), prefix, clientv3.WithPrefix())
				}
				measure(b, func(bool) {})
			})
			b.Run("client=etcdx", func(b *testing.B) {
				var readers []func(want int)
				for range clients {
					awaitCurrent := startReaders(b, kit.Etcdx.Start(b, c.ClientConfig()), prefix, 1)
					awaitCurrent(1) // one at a time, so that the listings leave etcd no memory to spare
					readers = append(readers, awaitCurrent)
				}
				measure(b, func(current bool) {
					for _, awaitCurrent := range readers {
						awaitCurrent(map[bool]int{true: 1}[current])
					}
				})
			})
		})
	}
}

// BenchmarkLockRoundTrips takes a free lock and releases it, over a link that is slow
// enough for all else to vanish, and reports the time in round trips. clientv3's Mutex
// gets a session for each lock, as Lock takes a lease for each.
func BenchmarkLockRoundTrips(b *testing.B) {
	const delay, ttl = 50 * time.Millisecond, 60
	c := cluster.Start(b, cluster.Config{})
	front := c.StartGRPCProxy()
	c.Members[0].Proxy.Delay(delay)
	byMutex := func(ctx context.Context, cli *clientv3.Client) error {
		session, err := concurrency.NewSession(cli, concurrency.WithTTL(ttl))
		if err != nil {
			return err
		}
		return errors.Join(concurrency.NewMutex(session, "lock").Lock(ctx), session.Close())
	}
	byRecipe := func(ctx context.Context, cli *clientv3.Client) error {
		term, err := recipe.Lock(ctx, cli, "lock", ttl*time.Second)
		if err != nil {
			return err
		}
		return term.Resign(ctx)
	}
	for _, route := range []struct{ name, endpoint string }{{"member", c.Members[0].Endpoint()}, {"grpc-proxy", front.Endpoint()}} {
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{route.endpoint}
		run := func(k kit.Kind, lockAndRelease func(context.Context, *clientv3.Client) error) func(*testing.B) {
			return func(b *testing.B) {
				cli := k.Start(b, cfg)
				kit.Check(b, lockAndRelease(b.Context(), cli))
				for b.Loop() {
					kit.Check(b, lockAndRelease(b.Context(), cli))
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N)/float64(2*delay), "round-trips/op")
			}
		}
		b.Run("through="+route.name+"/client=clientv3", run(kit.Clientv3, byMutex))
		b.Run("through="+route.name+"/client=etcdx", run(kit.Etcdx, byRecipe))
	}
}
