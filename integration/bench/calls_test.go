package bench

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	key         = "key"
	manyCallers = 64
)

// Each turn starts its goroutines anew, so short turns include the growth of
// their stacks, as a server that has a goroutine for each request does.
var turnCalls = flag.Int("turn", 3, "calls that each goroutine makes in a turn of BenchmarkCallTimeRatio")

var value = strings.Repeat("v", 256)

// A load is one kind of call, from some number of goroutines.
type load struct {
	callers int
	call    func(context.Context, clientv3.KV) error
}

func get(ctx context.Context, kv clientv3.KV) error {
	_, err := kv.Get(ctx, key)
	return err
}

func put(ctx context.Context, kv clientv3.KV) error {
	_, err := kv.Put(ctx, key, value)
	return err
}

func txn(ctx context.Context, kv clientv3.KV) error {
	_, err := kv.Txn(ctx).If(clientv3.Compare(clientv3.Version(key), ">", 0)).Then(clientv3.OpPut(key, value)).Commit()
	return err
}

// run makes n calls, each with a deadline of its own as in a real program.
func (l load) run(b *testing.B, kv clientv3.KV, n int) {
	share(b, l.callers, n, func(int) error {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		return l.call(ctx, kv)
	})
}

// burst makes one call for each caller, all at once, and each from a new goroutine.
func (l load) burst(b *testing.B, kv clientv3.KV) {
	var running sync.WaitGroup
	for range l.callers {
		running.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			defer cancel()
			if err := l.call(ctx, kv); err != nil {
				b.Error(err)
			}
		})
	}
	running.Wait()
}

// startServer starts a member that holds key. One member with no fsync is the
// fastest that etcd gets, so the client's share of a call is at its largest.
func startServer(b *testing.B) *cluster.Fixture {
	c := cluster.Start(b, cluster.Config{})
	if err := put(b.Context(), c.Admin()); err != nil {
		b.Fatal(err)
	}
	return c
}

func eachLoad(b *testing.B, f func(*testing.B, load)) {
	for _, op := range []struct {
		name string
		call func(context.Context, clientv3.KV) error
	}{{"Get", get}, {"Put", put}, {"Txn", txn}} {
		for _, callers := range []int{1, manyCallers} {
			b.Run(fmt.Sprintf("op=%s/callers=%d", op.name, callers), func(b *testing.B) { f(b, load{callers, op.call}) })
		}
	}
}

// BenchmarkCalls gives the time, CPU and allocations of a call. To compare the
// times, see BenchmarkCallTimeRatio.
func BenchmarkCalls(b *testing.B) {
	eachKind(b, func(b *testing.B, k kit.Kind) {
		cli := connect(b, k, startServer(b))
		eachLoad(b, func(b *testing.B, l load) {
			m := startMeter(b)
			l.run(b, cli, b.N)
			m.reportPerOp()
		})
	})
}

// BenchmarkCallTimeRatio compares the time that calls take, by turns.
func BenchmarkCallTimeRatio(b *testing.B) {
	c := startServer(b)
	eachLoad(b, func(b *testing.B, l load) {
		takeTurns(b, stopwatch(), func(k kit.Kind) func() {
			cli := connect(b, k, c.For(b))
			return func() { l.run(b, cli, *turnCalls*l.callers) }
		})
	})
}

// BenchmarkNewGoroutineCPURatio compares the client's CPU for calls that each come from a
// new goroutine, as in a server. A deeper call pays for copying its stack as that grows.
func BenchmarkNewGoroutineCPURatio(b *testing.B) {
	c := startServer(b)
	eachLoad(b, func(b *testing.B, l load) {
		takeTurns(b, func() time.Duration { return clientCPU(b) }, func(k kit.Kind) func() {
			cli := connect(b, k, c.For(b))
			return func() {
				for range *turnCalls {
					l.burst(b, cli)
				}
			}
		})
	})
}
