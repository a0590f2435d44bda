package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// failoverGrace is how long a call may go on waiting once the cluster can serve it.
// It is less than the 7 s after which a member gives up on a request itself.
const failoverGrace = 4 * time.Second

func TestABadFollowerCostsNoRead(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	eachFault(t, []kit.Fault{kit.Frozen, kit.Isolated, kit.DiskHangs, kit.BackendLocked}, func(t *testing.T, c *cluster.Fixture, f kit.Fault) {
		bad := c.Followers()[0]
		cli := subject.Start(t, c.ClientConfig())
		kit.AwaitInUse(t, cli, c.Members)
		l := startLoad(t, cli, false)
		f.Strike(t, c, bad)
		awaitAnswers(t, l, 30)
		expectFewFailed(t, "reads", l.Stop(failoverGrace), 0)
	})
}

func TestABadLeaderCostsNoReadAndFewWrites(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	t.Parallel()
	eachFault(t, []kit.Fault{kit.Killed, kit.Frozen, kit.Isolated, kit.DiskHangs, kit.BackendLocked}, func(t *testing.T, c *cluster.Fixture, f kit.Fault) {
		bad := c.Leader()
		cli := subject.Start(t, c.ClientConfig())
		kit.AwaitInUse(t, cli, c.Members)
		l := startLoad(t, cli, true)
		f.Strike(t, c, bad)
		// Writes go out until one is late, and that takes longer where all of them are slow.
		slowness := 2 * l.Calls().Succeeded().Slowest()
		c.Leader()
		awaitAnswers(t, l, 50)

		calls := l.Stop(failoverGrace)
		expectFewFailed(t, "reads", calls.Reads(), 0)
		expectFewFailed(t, "writes", calls.Writes(), 16+int(slowness/writeInterval)) // 25 or more begin during an election
		expectAppliedOnce(t, c, calls)
	})
}

func TestEveryKindOfReadMoves(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		lease, err := c.Admin().Grant(kit.Bounded(t), 600)
		kit.Check(t, err)
		bad := c.Followers()[0]
		cli := subject.Start(t, c.ClientConfig())
		kit.AwaitInUse(t, cli, c.Members)

		bad.Freeze()
		ctx, cancel := context.WithTimeout(t.Context(), 12*time.Second)
		defer cancel()
		absent := clientv3.Compare(clientv3.Version("key"), "=", 0)
		results := make(map[string][]<-chan error)
		for name, read := range map[string]func() error{
			"Get":        func() error { _, err := cli.Get(ctx, "key"); return err },
			"Txn":        func() error { _, err := cli.Txn(ctx).If(absent).Then(clientv3.OpGet("key")).Commit(); return err },
			"TimeToLive": func() error { _, err := cli.TimeToLive(ctx, lease.ID); return err },
			"MemberList": func() error { _, err := cli.MemberList(ctx); return err },
		} {
			// They go out before the client can know, so some go to the frozen member.
			for range 12 {
				results[name] = append(results[name], kit.InBackground(read))
			}
		}
		for name, all := range results {
			for _, done := range all {
				if err, _ := kit.Next(t, done); err != nil {
					t.Errorf("%s: %v", name, err)
					break
				}
			}
		}
	})
}

func TestAReadOnAHalfOpenConnectionIsAnswered(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	one, _ := kit.StartOn(t, c, c.Members[0], c.ClientConfig())
	three := subject.Start(t, c.ClientConfig())
	kit.AwaitInUse(t, one, c.Members[:1])
	kit.AwaitInUse(t, three, c.Members)

	kit.EachFront(c, (*proxy.Proxy).Darken)
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Second)
	defer cancel()
	for name, done := range map[string]<-chan error{
		"one endpoint":    kit.InBackground(func() error { _, err := one.Get(ctx, "key"); return err }),
		"three endpoints": kit.InBackground(func() error { _, err := three.Get(ctx, "key"); return err }),
	} {
		if err, _ := kit.Next(t, done); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAHeavyReadOnAHealthyMemberIsSentOnce(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	const maxOps = 128
	for i := range 2 {
		var puts []clientv3.Op
		for j := range maxOps {
			puts = append(puts, clientv3.OpPut(fmt.Sprint("many/", i*maxOps+j), fmt.Sprint(j)))
		}
		_, err := c.Admin().Txn(kit.Bounded(t)).Then(puts...).Commit()
		kit.Check(t, err)
	}
	kit.Put(t, c, "large", strings.Repeat("x", 300_000))
	c.Leader()

	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg)
	if c.GRPCProxy == nil {
		kit.AwaitInUse(t, cli, c.Members)
	}
	sendOnce := func(t *testing.T, ops ...clientv3.Op) {
		before, began := calls.Of(pb.KV_Txn_FullMethodName), time.Now()
		_, err := cli.Txn(kit.Bounded(t)).Then(ops...).Commit()
		kit.Check(t, err)
		t.Logf("it took %v", time.Since(began))
		if n := calls.Of(pb.KV_Txn_FullMethodName) - before; n != 1 {
			t.Errorf("it was sent %d times", n)
		}
	}
	t.Run("slow to compute", func(t *testing.T) {
		sortAll := clientv3.OpGet("many/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend), clientv3.WithLimit(1))
		sendOnce(t, slices.Repeat([]clientv3.Op{sortAll}, maxOps)...)
	})
	t.Run("slow to carry", func(t *testing.T) {
		kit.EachFront(c, func(p *proxy.Proxy) { p.Share(proxy.NewBottleneck(150_000)) })
		sendOnce(t, clientv3.OpGet("large"))
	})
}

func TestAWriteWaitsOutALossOfQuorum(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	cli := subject.Start(t, c.ClientConfig())
	kit.AwaitInUse(t, cli, c.Members)
	followers := c.Followers()
	for _, m := range followers {
		m.Isolate()
	}
	kit.AwaitNoLeader(t, c, c.Members...)

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	done := kit.InBackground(func() error { _, err := cli.Put(ctx, "key", "value"); return err })
	time.Sleep(9 * time.Second) // longer than a member waits for a proposal
	for _, m := range followers {
		m.Rejoin()
	}
	err, _ := kit.Next(t, done)
	kit.Check(t, err)
	c.Leader()
	resp, err := c.Admin().Get(kit.Bounded(t), "key")
	if kit.Check(t, err); resp.Count != 1 || resp.Kvs[0].Version != 1 {
		t.Errorf("the cluster holds %v, want the key written once", resp.Kvs)
	}
}

func TestAWriteThatRequiresALeaderIsNotHeld(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 2})
	cli := subject.Start(t, c.ClientConfig())
	kit.AwaitInUse(t, cli, c.Members)
	c.Followers()[0].Isolate()
	kit.AwaitNoLeader(t, c, c.Members...)

	// The later ones find a client that knows of the outage.
	ctx := clientv3.WithRequireLeader(kit.Bounded(t))
	for range 10 {
		if _, err := cli.Put(ctx, "key", "value"); !errors.Is(err, rpctypes.ErrNoLeader) {
			t.Fatalf("got %v, want %v", err, rpctypes.ErrNoLeader)
		}
	}
}

// The client uses the leader alone. A follower never hears that the leader dropped
// what it forwarded, so no client can know that such a write was not applied.
func TestWritesSurviveALeadershipTransfer(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	// The leader drops proposals for as long as it waits for its heir, up to an election timeout.
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	leader, heir := c.Leader(), c.Followers()[0]
	cli, _ := kit.StartOn(t, c, leader, c.ClientConfig())
	l := startLoad(t, cli, true)

	heir.Freeze()
	ctx := kit.Bounded(t)
	transfer := kit.InBackground(func() error { _, err := leader.Client().MoveLeader(ctx, heir.ID); return err })
	kit.Eventually(t, func() error {
		if c.Metric(leader, "etcd_server_proposals_failed_total") == 0 {
			return errors.New("the leader has dropped no proposal")
		}
		return nil
	})
	heir.Thaw()
	kit.Check(t, kit.Receive(t, transfer))
	c.Leader()
	awaitAnswers(t, l, 10)

	calls := l.Stop(kit.Patience)
	expectFewFailed(t, "writes", calls.Writes(), 0)
	expectAppliedOnce(t, c, calls)
}
