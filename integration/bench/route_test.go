package bench

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// zone is the delay between two zones, each way.
const zone = 10 * time.Millisecond

// A layout says how far the members are from each other and from the client.
type layout struct {
	name    string
	members int
	peers   time.Duration
	// These are the client's links: to the leader, to one follower, and to the rest.
	leader, follower, others time.Duration
	// secure turns on TLS, and auth with signed tokens. The member that receives a call pays for both.
	secure bool
}

var (
	oneZone     = layout{name: "one-zone", members: 3}
	equidistant = layout{name: "equidistant", members: 3, peers: zone, leader: zone, follower: zone, others: zone}
	byLeader    = layout{name: "by-leader", members: 3, peers: zone, follower: zone, others: zone}

	// scripts/bench has these names too.
	severalZones = []layout{
		equidistant,
		byLeader,
		{name: "by-follower", members: 3, peers: zone, leader: zone, others: zone},
		{name: "by-follower-close-peers", members: 3, leader: zone, others: zone},
		{name: "far-leader", members: 3, peers: zone, leader: 4 * zone},
		{name: "five-members", members: 5, peers: zone, leader: zone, others: zone},
	}
)

// start returns a cluster in this layout that holds key.
func (l layout) start(b *testing.B) *cluster.Fixture {
	c := cluster.Start(b, cluster.Config{Size: l.members, ElectionTimeout: cluster.Steady, TLS: l.secure, Auth: l.secure, JWT: l.secure})
	kit.Check(b, put(b.Context(), c.Admin()))
	leader, follower := c.Leader(), c.Followers()[0]
	c.DelayPeers(l.peers)
	c.DelayClients(l.others)
	leader.Proxy.Delay(l.leader)
	follower.Proxy.Delay(l.follower)
	return c
}

// plainAndSecure runs f on a cluster in this layout, and then on a secure one.
func (l layout) plainAndSecure(b *testing.B, f func(*testing.B, *cluster.Fixture)) {
	for _, l.secure = range []bool{false, true} {
		b.Run(fmt.Sprint("secure=", l.secure), func(b *testing.B) { f(b, l.start(b)) })
	}
}

// settle returns a client that goes through c's delays, and has made l's call often enough to
// know which members are slower.
func settle(b *testing.B, k kit.Kind, c *cluster.Fixture, l load) *clientv3.Client {
	cli := k.Start(b, kit.Through(c.ClientConfig(), c.Members...))
	l.run(b, cli, 12*len(c.Members))
	return cli
}

// compare gives the ratios of what the calls of l add to meter, and to the leader's CPU time.
// On one machine a gain for the cluster can hide a loss for the leader. In each turn clientv3
// uses every member equally often.
func compare[T ~int64](b *testing.B, c *cluster.Fixture, l load, meter func() T) {
	leader := c.For(b).Leader()
	takeTurns(b, meter, func(k kit.Kind) func() {
		cli := settle(b, k, c, l)
		return func() { l.run(b, cli, l.callers*len(c.Members)) }
	}, gauge{"leader-cpu", func() time.Duration { return memberCPU(b, leader) }})
}

// BenchmarkZoneTimeRatio compares the time of calls when all is in one zone.
func BenchmarkZoneTimeRatio(b *testing.B) {
	oneZone.plainAndSecure(b, func(b *testing.B, c *cluster.Fixture) {
		for _, callers := range []int{1, manyCallers} {
			b.Run(fmt.Sprint("op=Put/callers=", callers), func(b *testing.B) { compare(b, c, load{callers, put}, stopwatch()) })
			b.Run(fmt.Sprint("op=Get/callers=", callers), func(b *testing.B) { compare(b, c, load{callers, get}, stopwatch()) })
		}
	})
}

// BenchmarkRouteTimeRatio compares the time of a Put, and of a Get of one key, across zones.
// A few calls go to far members on purpose, so read the total ratio, over eight ops or more.
func BenchmarkRouteTimeRatio(b *testing.B) {
	for _, l := range severalZones {
		b.Run("layout="+l.name, func(b *testing.B) {
			l.plainAndSecure(b, func(b *testing.B, c *cluster.Fixture) {
				b.Run("op=Put", func(b *testing.B) { compare(b, c, load{1, put}, stopwatch()) })
				b.Run("op=Get", func(b *testing.B) { compare(b, c, load{1, get}, stopwatch()) })
			})
		})
	}
}

// BenchmarkBusyRouteTimeRatio compares the time of much work at once: Puts from 64
// goroutines, and ranges that keep a member busy. Calls a second are its inverse.
func BenchmarkBusyRouteTimeRatio(b *testing.B) {
	const keys, perTxn, rangers = 2000, 100, 4
	heavyRange := func(ctx context.Context, kv clientv3.KV) error {
		return kit.ErrOf(kv.Get(ctx, "range/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend), clientv3.WithLimit(1)))
	}
	for _, l := range []layout{oneZone, byLeader} {
		b.Run("layout="+l.name, func(b *testing.B) {
			c := l.start(b)
			for first := 0; first < keys; first += perTxn {
				var puts []clientv3.Op
				for i := range perTxn {
					puts = append(puts, clientv3.OpPut(fmt.Sprint("range/", first+i), value))
				}
				kit.Check(b, kit.ErrOf(c.Admin().Txn(b.Context()).Then(puts...).Commit()))
			}
			b.Run("op=Put", func(b *testing.B) { compare(b, c, load{manyCallers, put}, stopwatch()) })
			b.Run("op=Range", func(b *testing.B) { compare(b, c, load{rangers, heavyRange}, stopwatch()) })
		})
	}
}

// BenchmarkPeerBytesRatio compares what the members send each other for a Put of 1 kB.
func BenchmarkPeerBytesRatio(b *testing.B) {
	c, large := oneZone.start(b), strings.Repeat("v", 1000)
	compare(b, c, load{1, func(ctx context.Context, kv clientv3.KV) error { return kit.ErrOf(kv.Put(ctx, key, large)) }}, c.PeerBytes)
}

// BenchmarkNewLeaderTimeRatio compares the time of the first Puts after the leadership
// has moved, of which the client has had no sign.
func BenchmarkNewLeaderTimeRatio(b *testing.B) {
	c := equidistant.start(b)
	var spent time.Duration
	takeTurns(b, func() time.Duration { return spent }, func(k kit.Kind) func() {
		cli := settle(b, k, c, load{1, put})
		return func() {
			load{1, put}.run(b, cli, 1) // so that the client knows the leader that is to go
			c.MoveLeader(c.Followers()[0])
			elapsed := stopwatch()
			load{1, put}.run(b, cli, len(c.Members))
			spent += elapsed()
		}
	})
}
