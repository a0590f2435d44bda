package bench

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/recipe"
)

// BenchmarkOnceAfterABurst has a user who is not root commit by turns through two
// Onces with one receipt each, and one with 256. It reports the server's CPU time
// for the second and the third, as ratios to that for the first.
func BenchmarkOnceAfterABurst(b *testing.B) {
	const prefix, burst, turn = "app/", 256, 200
	c := cluster.Start(b, cluster.Config{Auth: true})
	link := proxy.Start(b, strings.TrimPrefix(c.Members[0].DirectEndpoint(), "http://"))
	cfg := c.AddUser("app", "password", prefix, cluster.ReadWrite)
	cfg.Endpoints = []string{link.Addr()}
	cli, err := kit.Etcdx(cfg)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = cli.Close() })

	const reference, control, subject = 0, 1, 2
	var commit [3]func(int) error
	for i := range commit {
		once := recipe.NewOnce(cli, fmt.Sprint(prefix, "receipts", i, "/"))
		b.Cleanup(func() { _ = once.Close() })
		commit[i] = func(int) error {
			_, err := once.Commit(b.Context(), nil, []clientv3.Op{clientv3.OpPut(prefix+key, value)}, nil)
			return err
		}
	}
	link.Delay(50 * time.Millisecond) // so that the burst's commits all run at once
	share(b, burst, burst, commit[subject])
	link.Delay(0)
	receipts, err := cli.Get(b.Context(), fmt.Sprint(prefix, "receipts", subject), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil || receipts.Count != burst {
		b.Fatalf("the burst left %v, %v", receipts, err)
	}

	var cost [3]float64
	for b.Loop() {
		for i := range commit {
			before := serverCPU(b, c)
			share(b, 1, turn, commit[i])
			cost[i] += float64(serverCPU(b, c) - before)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(cost[subject]/cost[reference], "server-cpu-ratio")
	b.ReportMetric(cost[control]/cost[reference], "control-ratio")
}

// BenchmarkListWatchOutage has readers on one client follow 100 keys of 1 kB. It
// reports the calls that the server gets at rest, the client's probes included, and
// the time and bytes until all readers are current after an outage of 7 s.
func BenchmarkListWatchOutage(b *testing.B) {
	const prefix, keys, rest, outage = "list/", 100, 6 * time.Second, 7 * time.Second
	c := startServer(b)
	share(b, 4, keys, func(i int) error {
		_, err := c.Admin().Put(b.Context(), fmt.Sprint(prefix, i), strings.Repeat("v", 1000))
		return err
	})
	link := c.Members[0].Proxy
	calls := func() float64 { return c.For(b).MetricSum("grpc_server_started_total", "grpc_type", "unary") }

	for _, readers := range []int{1, 1000} {
		b.Run(fmt.Sprint("readers=", readers), func(b *testing.B) {
			cli, err := kit.Etcdx(c.ClientConfig())
			if err != nil {
				b.Fatal(err)
			}
			b.Cleanup(func() { _ = cli.Close() })
			awaitCurrent := startReaders(b, cli, prefix, readers)
			awaitCurrent(readers)

			var callsAtRest, seconds, bytes float64
			for b.Loop() {
				before := calls()
				time.Sleep(rest)
				callsAtRest += (calls() - before) / rest.Seconds()

				link.Pause()
				time.Sleep(outage)
				awaitCurrent(0)
				start, received := time.Now(), link.Stats().BytesToClient
				link.Resume()
				awaitCurrent(readers)
				seconds += time.Since(start).Seconds()
				bytes += float64(link.Stats().BytesToClient - received)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(callsAtRest/float64(b.N), "calls/s")
			b.ReportMetric(seconds/float64(b.N), "s-to-current")
			b.ReportMetric(bytes/float64(b.N)/1e6, "MB-to-current")
		})
	}
}

// startReaders returns a function that waits until so many take their copy to be current.
func startReaders(b *testing.B, cli *clientv3.Client, prefix string, readers int) (awaitCurrent func(want int)) {
	ctx, cancel := context.WithCancel(b.Context())
	var running sync.WaitGroup
	b.Cleanup(func() {
		cancel()
		running.Wait()
	})
	current := make([]atomic.Bool, readers)
	for i := range current {
		running.Go(func() {
			for _, err := range recipe.ListWatch(ctx, cli, prefix) {
				current[i].Store(err == nil)
			}
		})
	}
	return func(want int) {
		cluster.Eventually(b, time.Minute, func() error {
			got := 0
			for i := range current {
				if current[i].Load() {
					got++
				}
			}
			if got != want {
				return fmt.Errorf("%d readers are current, want %d", got, want)
			}
			return nil
		})
	}
}
