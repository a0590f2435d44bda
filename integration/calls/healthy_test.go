package calls

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/load"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// The far members take longer to connect than the Put may take.
func TestANewClientsWriteDoesNotWaitForFarMembers(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		const deadline = 900 * time.Millisecond
		c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
		for _, m := range c.Followers() {
			m.Proxy.Delay(deadline)
		}
		// A client that waited for them could never be in time, and a busy machine may make any late.
		kit.Eventually(t, func() error {
			cli := kind.Start(t, c.ClientConfig())
			defer func() { _ = cli.Close() }()
			return kit.ErrOf(cli.Put(kit.Within(t, deadline), "key", "v"))
		})
	})
}

func TestANewClientsFirstWriteTakesAtMostOneMoreRoundTrip(t *testing.T) {
	t.Parallel()
	for _, auth := range []bool{false, true} {
		t.Run(fmt.Sprint("auth=", auth), func(t *testing.T) {
			c := start(t, cluster.Config{Size: 3, Auth: auth, JWT: true})
			firstWrite := func(kind kit.Kind) time.Duration {
				began := time.Now()
				cli := kind.Start(t, c.ClientConfig())
				defer func() { _ = cli.Close() }()
				kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "key", "v")))
				return time.Since(began)
			}
			// A round trip is long beside the machine's own delays. Those only add time, so the
			// best of some tries counts round trips.
			const roundTrip = 400 * time.Millisecond
			c.DelayClients(roundTrip / 2)
			plain := min(firstWrite(kit.Clientv3), firstWrite(kit.Clientv3), firstWrite(kit.Clientv3))
			kit.Eventually(t, func() error {
				if took := firstWrite(kit.Etcdx); took > plain+roundTrip*3/2 {
					return fmt.Errorf("over %v it took %v, and %v with clientv3", roundTrip, took, plain)
				}
				return nil
			})
		})
	}
}

func TestAnOccasionalWriteWaitsForNoProbe(t *testing.T) {
	const (
		roundTrip = 300 * time.Millisecond // so that the machine does not make a write late
		writes    = 6
	)
	c := start(t, cluster.Config{Size: 5, ElectionTimeout: cluster.Steady})
	c.DelayClients(roundTrip / 2)
	cfg := c.ClientConfig()
	left := noteDepartures(&cfg)
	cli := settled(t, c, cfg)

	requests := kit.CountRequests(t, kit.AnyMethod, c.Members...)
	var waits []time.Duration
	for i := range writes {
		time.Sleep(1500 * time.Millisecond)
		began := time.Now()
		kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "key", "v")))
		waits = append(waits, left.of(pb.KV_Put_FullMethodName)[i].Sub(began))
	}
	if slices.Sort(waits); waits[writes-2] >= roundTrip/2 { // the longest may be the machine's doing
		t.Errorf("the writes waited in the client for %v, and a probe takes %v", waits, roundTrip)
	}
	if n := requests.Total(); n > 5*writes { // a probe of each member before each write would make it six
		t.Errorf("%d writes took %d requests", writes, n)
	}
}

// A follower hears of a commit a little after the leader has answered for it.
func TestAReadAtARevisionThatAFollowerLacksStillWorks(t *testing.T) {
	c := start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	cli, leader := settled(t, c, c.ClientConfig()), c.Leader().Client()
	c.DelayPeers(20 * time.Millisecond)
	write := func() int64 {
		resp, err := leader.Put(kit.Bounded(t), "key", "v")
		kit.Check(t, err)
		return resp.Header.Revision
	}
	at := func(revision int64) clientv3.Op {
		return clientv3.OpGet("key", clientv3.WithRev(revision), clientv3.WithSerializable())
	}

	for range 2 * len(c.Members) {
		if _, err := cli.Do(kit.Bounded(t), at(write())); err != nil {
			t.Errorf("a Get: %v", err)
		}
	}
	for range 2 * len(c.Members) {
		if _, err := cli.Txn(kit.Bounded(t)).Then(at(write())).Commit(); err != nil {
			t.Errorf("a Txn: %v", err)
		}
	}

	// An STM reads its second key at the revision of its first.
	writers := load.Start(t.Context(), leader, load.Config{Interval: 5 * time.Millisecond, Timeout: kit.Patience, Writes: true, Prefix: "load/"})
	for range 4 * len(c.Members) {
		_, err := concurrency.NewSTM(cli, func(stm concurrency.STM) error {
			stm.Get("a")
			stm.Get("b")
			return nil
		}, concurrency.WithAbortContext(kit.Bounded(t)))
		if err != nil {
			t.Errorf("an STM: %v", err)
		}
		kit.Check(t, kit.ErrOf(cli.Get(kit.Bounded(t), "key"))) // so that the turns shift
	}
	writers.Stop(kit.Patience)

	if _, err := cli.Do(kit.Bounded(t), at(write()+1000)); !errors.Is(err, rpctypes.ErrFutureRev) {
		t.Errorf("a revision that no member has gave %v", err)
	}
}

// longCall is well over the time for which etcdx bears with a silent member.
const longCall = 28 * time.Second

func TestALongCompactionOutlastsAStallOfItsConnection(t *testing.T) {
	cluster.Long(t)
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		if c := cluster.Start(t, cluster.Config{}); !c.AtLeast(3, 6, 0) {
			t.Skipf("etcd %v has other flags to slow a compaction", c.Version)
		}
		c := cluster.Start(t, cluster.Config{Flags: []string{"--compaction-batch-limit=1", "--compaction-sleep-interval=1s"}})
		// Only the first connection goes through the link that stalls.
		direct := c.Members[0].Proxy.Addr()
		link := proxy.Start(t, direct)
		front, err := proxy.NewBalancer(link.Addr(), direct)
		kit.Check(t, err)
		t.Cleanup(front.Close)
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{front.Addr()}
		cli := kind.Start(t, cfg)
		var revision int64
		for range longCall / time.Second {
			header, err := put(kit.Bounded(t), cli)
			kit.Check(t, err)
			revision = header.Revision
		}

		began, done := time.Now(), make(chan error, 1)
		go func() { done <- kit.ErrOf(cli.Compact(t.Context(), revision, clientv3.WithCompactPhysical())) }()
		time.Sleep(time.Second)
		front.Drop(link.Addr())
		link.Pause()
		time.Sleep(2500 * time.Millisecond)
		link.Resume()
		kit.Check(t, <-done)
		if took := time.Since(began); took < longCall*9/10 {
			t.Errorf("the compaction took only %v", took)
		}
	})
}

func TestACallWhoseBytesAreMovingIsNotEnded(t *testing.T) {
	cluster.Long(t)
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		const bytesPerSecond = 20_000
		value := strings.Repeat("v", bytesPerSecond*int(longCall/time.Second))
		c := cluster.Start(t, cluster.Config{})
		kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "down", value)))
		sender, receiver := kind.Start(t, c.ClientConfig()), kind.Start(t, c.ClientConfig())
		c.Members[0].Proxy.Throttle(bytesPerSecond)

		sent := make(chan error, 1)
		go func() { sent <- kit.ErrOf(sender.Put(t.Context(), "up", value)) }()
		kit.Check(t, errors.Join(kit.ErrOf(receiver.Get(t.Context(), "down")), <-sent))
		if got := c.Members[0].Proxy.Stats().BytesToClient; got > int64(len(value))*11/10 {
			t.Errorf("a value of %d bytes took %d", len(value), got)
		}
	})
}
