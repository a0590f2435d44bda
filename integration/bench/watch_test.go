package bench

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	fanOutWatches = 200
)

// prepareFanOut opens watches on key, each with a reader. It returns a function
// that writes key and waits until all have read the event.
func prepareFanOut(b *testing.B, c *cluster.Fixture, k kit.Kind, key string) func() {
	cli := connect(b, k, c)
	var unread sync.WaitGroup
	for range fanOutWatches {
		events := cli.Watch(b.Context(), key)
		go func() {
			for resp := range events {
				unread.Add(-len(resp.Events))
			}
		}()
	}
	return func() {
		unread.Add(fanOutWatches)
		if _, err := c.Admin().Put(b.Context(), key, value); err != nil {
			b.Fatal(err)
		}
		unread.Wait()
	}
}

// BenchmarkFanOut gives the cost of one write that reaches 200 watches.
func BenchmarkFanOut(b *testing.B) {
	eachKind(b, func(b *testing.B, k kit.Kind) {
		write := prepareFanOut(b, startServer(b), k, key)
		write()
		m := startMeter(b)
		for b.Loop() {
			write()
		}
		m.reportPerOp()
	})
}

// BenchmarkFanOutCPURatio compares the client's CPU time for that, by turns.
func BenchmarkFanOutCPURatio(b *testing.B) {
	c := startServer(b)
	clients := 0
	takeTurns(b, func() time.Duration { return clientCPU(b) }, func(k kit.Kind) func() {
		clients++
		write := prepareFanOut(b, c, k, fmt.Sprint(key, clients))
		return func() {
			for range 4 {
				write()
			}
		}
	})
}

func requireWatches(b *testing.B, c *cluster.Fixture, want int) {
	b.Helper()
	if got := c.MetricSum("etcd_debugging_mvcc_watcher_total"); int(got) != want {
		b.Fatalf("the servers have %v watches, want %d", got, want)
	}
}

// BenchmarkIdleWatches gives the cost of many watches on one client, without
// their readers. One op opens them all.
func BenchmarkIdleWatches(b *testing.B) {
	eachKind(b, func(b *testing.B, k kit.Kind) {
		b.Run(fmt.Sprint("watches=", *scale), func(b *testing.B) {
			c := startServer(b)
			cli := connect(b, k, c)
			var watches []clientv3.WatchChan

			memory, m := liveMemory(), startMeter(b)
			for b.Loop() {
				for range *scale {
					watches = append(watches, cli.Watch(b.Context(), fmt.Sprint(key, len(watches))))
				}
			}
			m.reportPerOp()
			b.ReportMetric((liveMemory()-memory)/float64(len(watches)), "B/watch")
			b.ReportMetric(c.MetricSum("etcd_debugging_mvcc_watch_stream_total"), "streams")
			requireWatches(b, c, len(watches))
			runtime.KeepAlive(watches)
		})
	})
}

// BenchmarkStreams gives the cost of watches whose metadata gives each a stream of
// its own, to open and then for each second of idleness.
func BenchmarkStreams(b *testing.B) {
	eachKind(b, func(b *testing.B, k kit.Kind) {
		for _, n := range []int{*scale / 10, *scale} {
			b.Run(fmt.Sprint("streams=", n), func(b *testing.B) {
				c := startServer(b)
				cli := connect(b, k, c)
				memory, cpu := liveMemory(), clientCPU(b)
				for i := range n {
					cli.Watch(metadata.AppendToOutgoingContext(b.Context(), "watch", fmt.Sprint(i)), key)
				}
				opening, each := clientCPU(b)-cpu, (liveMemory()-memory)/float64(n)

				cpu = clientCPU(b)
				for b.Loop() {
					time.Sleep(time.Second)
				}
				b.ReportMetric(float64(clientCPU(b)-cpu)/float64(b.N*n), "idle-cpu-ns/stream/s")
				b.ReportMetric(float64(opening)/float64(n), "open-cpu-ns/stream")
				b.ReportMetric(each, "B/stream")
				requireWatches(b, c, n)
			})
		}
	})
}

// BenchmarkEndWatches gives the time to tell many watches that their client has closed.
func BenchmarkEndWatches(b *testing.B) {
	for _, n := range []int{*scale / 10, *scale} {
		b.Run(fmt.Sprint("watches=", n), func(b *testing.B) {
			c := startServer(b)
			var ending time.Duration
			for b.Loop() {
				cli := connect(b, kit.Etcdx, c)
				watcher, watches := etcdx.NewWatcher(cli), make([]clientv3.WatchChan, n)
				share(b, 100, n, func(i int) error {
					watches[i] = watcher.Watch(b.Context(), key)
					return nil
				})
				began := time.Now()
				_ = cli.Close()
				for _, watch := range watches {
					if resp := <-watch; resp.Err() == nil {
						b.Fatalf("got %+v, want an error", resp)
					}
				}
				ending += time.Since(began)
				_ = watcher.Close()
			}
			b.ReportMetric(float64(ending)/float64(b.N*n), "end-ns/watch")
		})
	}
}

// BenchmarkOpenAndResume gives the time to open many watches together over a 20 ms
// round trip, and for all of them to get an event that was written during a reset.
func BenchmarkOpenAndResume(b *testing.B) {
	b.Run("client=clientv3/watches=1000", func(b *testing.B) { openAndResume(b, kit.Clientv3, 1000) })
	// clientv3 takes a round trip for each watch, so it would need minutes for more.
	for _, n := range []int{1000, *scale} {
		b.Run(fmt.Sprint("client=etcdx/watches=", n), func(b *testing.B) { openAndResume(b, kit.Etcdx, n) })
	}
}

func openAndResume(b *testing.B, k kit.Kind, n int) {
	c := startServer(b)
	front := c.Members[0].Proxy
	front.Delay(10 * time.Millisecond)
	var opening, resuming time.Duration
	for b.Loop() {
		cli, err := k(c.ClientConfig())
		if err != nil {
			b.Fatal(err)
		}
		watches, began := make([]clientv3.WatchChan, n), time.Now()
		share(b, n, n, func(i int) error {
			watches[i] = cli.Watch(b.Context(), key)
			return nil
		})
		opening += time.Since(began)

		began = time.Now()
		front.Reset()
		written, err := c.Admin().Put(b.Context(), key, value)
		if err != nil {
			b.Fatal(err)
		}
		for _, watch := range watches {
			for seen := int64(0); seen < written.Header.Revision; { // clientv3 may replay an event
				resp := <-watch
				if len(resp.Events) == 0 {
					b.Fatalf("a watch ended with %v", resp.Err())
				}
				seen = resp.Events[len(resp.Events)-1].Kv.ModRevision
			}
		}
		resuming += time.Since(began)
		_ = cli.Close()
	}
	b.ReportMetric(opening.Seconds()/float64(b.N), "open-s")
	b.ReportMetric(resuming.Seconds()/float64(b.N), "resume-s")
}
