package bench

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	steady "github.com/etcdx/etcdx/integration/internal/load"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// The benchmarks of this file are the cases in which favouring a member would do harm.

// BenchmarkBadLeaderLinkTimeRatio compares the mean time of Puts from the moment that the link
// to the leader gains 80 ms, or begins to lose packets. The clients call at once and at a fixed
// rate, so that all meet the same losses. One op is a second.
func BenchmarkBadLeaderLinkTimeRatio(b *testing.B) {
	run := func(b *testing.B, spoil func(link *proxy.Proxy)) {
		c := oneZone.start(b)
		var clients []*clientv3.Client
		for _, k := range compared {
			clients = append(clients, settle(b, k, c, load{1, put}))
		}
		spoil(c.Leader().Proxy)
		var loads []*steady.Load
		for _, cli := range clients {
			loads = append(loads, steady.Start(b.Context(), cli, steady.Config{Interval: 10 * time.Millisecond, Timeout: time.Minute, Writes: true}))
		}
		for b.Loop() {
			time.Sleep(time.Second)
		}
		var mean costs
		for who, l := range loads {
			writes := l.Stop(time.Minute).Writes()
			for _, took := range durations(writes) {
				mean[who] += took / float64(len(writes))
			}
		}
		b.ReportMetric(0, "ns/op")
		mean.report(b, "total")
	}
	b.Run("link=slow", func(b *testing.B) { run(b, func(link *proxy.Proxy) { link.Delay(4 * zone) }) })
	b.Run("link=lossy", func(b *testing.B) { run(b, func(link *proxy.Proxy) { go losePackets(b.Context(), link) }) })
}

// losePackets stalls link now and then, for as long as Linux takes to send a lost packet again.
func losePackets(ctx context.Context, link *proxy.Proxy) {
	for ctx.Err() == nil {
		time.Sleep(rand.N(time.Second))
		link.Pause()
		time.Sleep(200 * time.Millisecond)
		link.Resume()
	}
}

// durations returns how long the calls took, from the quickest.
func durations(calls steady.Calls) (took []float64) {
	for _, call := range calls {
		took = append(took, float64(call.Ended.Sub(call.Began)))
	}
	slices.Sort(took)
	return took
}

// BenchmarkFleetTimeRatio compares the Gets of a fleet that has one near member, and uses two
// thirds of the cluster's capacity. A member's capacity is that of a link which all of its
// clients share, since the members share this machine's cores. The fleets run in turn.
func BenchmarkFleetTimeRatio(b *testing.B) {
	const (
		clients, callsEach = 20, 15 // a second
		callSize           = 5_000
		length             = 4 * time.Second
	)
	c := layout{members: 3, leader: zone, others: zone}.start(b)
	for _, m := range c.Members {
		m.Proxy.Share(proxy.NewBottleneck(clients * callsEach * callSize / 2))
	}
	cfg := steady.Config{Interval: time.Second / callsEach, Timeout: time.Second, Prefix: strings.Repeat("k", callSize)}
	runFleet := func(k kit.Kind) (calls steady.Calls) {
		var fleet []*clientv3.Client
		for range clients {
			fleet = append(fleet, k.Start(b, c.ClientConfig()))
		}
		share(b, clients, clients, func(i int) error { return get(b.Context(), fleet[i]) })
		var loads []*steady.Load
		for _, cli := range fleet {
			loads = append(loads, steady.Start(b.Context(), cli, cfg))
			time.Sleep(cfg.Interval / clients)
		}
		time.Sleep(length)
		var ended kit.Record[steady.Calls]
		share(b, clients, clients, func(i int) error {
			ended.Add(loads[i].Stop(time.Minute))
			return fleet[i].Close()
		})
		return slices.Concat(ended.All()...)
	}

	var calls [len(compared)]steady.Calls
	for b.Loop() {
		for who, k := range compared {
			calls[who] = append(calls[who], runFleet(k)...)
		}
	}
	b.ReportMetric(0, "ns/op")
	for name, percent := range map[string]int{"p50": 50, "p90": 90, "p99": 99} {
		var took costs
		for who := range took {
			took[who] = durations(calls[who])[len(calls[who])*percent/100]
		}
		took.report(b, name)
	}
	b.ReportMetric(float64(len(calls[subject].Failed()))/float64(b.N), "etcdx-failed")
	b.ReportMetric(float64(len(calls[reference].Failed()))/float64(b.N), "clientv3-failed")
}

// BenchmarkCappedTimeRatio compares the time of large Puts when the bandwidth of each
// connection is capped. Puts a second are its inverse.
func BenchmarkCappedTimeRatio(b *testing.B) {
	c, large := oneZone.start(b), strings.Repeat("v", 20_000)
	for _, m := range c.Members {
		m.Proxy.Throttle(2_000_000)
	}
	compare(b, c, load{12, func(ctx context.Context, kv clientv3.KV) error { return kit.ErrOf(kv.Put(ctx, key, large)) }}, stopwatch())
}

// BenchmarkOccasionalPutTimeRatio compares the time of a Put from a client that makes one every
// 1.5 s, with auth, 1 ms from the members. It also counts the requests that each takes.
func BenchmarkOccasionalPutTimeRatio(b *testing.B) {
	const clientsOfAKind, gap = 10, 1500 * time.Millisecond
	c := cluster.Start(b, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady, Auth: true})
	c.DelayClients(time.Millisecond)
	var spent time.Duration
	var puts int
	var requests *kit.Requests
	begin := sync.OnceFunc(func() {
		time.Sleep(gap)
		requests = kit.CountRequests(b, kit.AnyMethod, c.Members...)
	})
	takeTurns(b, func() time.Duration { return spent }, func(k kit.Kind) func() {
		var clients []*clientv3.Client
		for range clientsOfAKind {
			clients = append(clients, settle(b, k, c, load{1, put}))
		}
		var turn int
		return func() {
			begin()
			time.Sleep(gap / time.Duration(len(compared)*clientsOfAKind))
			elapsed := stopwatch()
			load{1, put}.run(b, clients[turn%len(clients)], 1)
			spent += elapsed()
			turn++
			puts++
		}
	})
	// A plain client's Put is one request, so the rest are etcdx's.
	b.ReportMetric(1+float64((requests.Total()-puts)*len(compared))/float64(puts), "etcdx-requests/put")
}
