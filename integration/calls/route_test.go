package calls

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	// batch is how many calls show where calls go. Two and three divide it.
	batch = 30
	// zone is a delay each way that makes no call late.
	zone = 20 * time.Millisecond
	// far is one that makes a member clearly further, also on a busy machine.
	far = 120 * time.Millisecond
)

// trio is a cluster whose leader changes only when a test has it change.
var trio = cluster.Config{Size: 3, ElectionTimeout: cluster.Steady}

// A call returns the header of its reply, which names the member that it reached.
type call func(context.Context, *clientv3.Client) (*pb.ResponseHeader, error)

func put(ctx context.Context, cli *clientv3.Client) (*pb.ResponseHeader, error) {
	resp, err := cli.Put(ctx, "key", "v")
	return (*pb.PutResponse)(resp).GetHeader(), err
}

func writingTxn(ctx context.Context, cli *clientv3.Client) (*pb.ResponseHeader, error) {
	resp, err := cli.Txn(ctx).Then(clientv3.OpPut("key", "v")).Commit()
	return (*pb.TxnResponse)(resp).GetHeader(), err
}

func get(opts ...clientv3.OpOption) call {
	return func(ctx context.Context, cli *clientv3.Client) (*pb.ResponseHeader, error) {
		resp, err := cli.Get(ctx, "key", opts...)
		return (*pb.RangeResponse)(resp).GetHeader(), err
	}
}

// reach makes n calls, one after another, and returns how many each member answered.
func reach(t *testing.T, c *cluster.Fixture, cli *clientv3.Client, send call, n int) map[*cluster.Member]int {
	t.Helper()
	reached := make(map[*cluster.Member]int)
	for range n {
		header, err := send(kit.Bounded(t), cli)
		kit.Check(t, err)
		reached[c.Member(header.MemberId)]++
	}
	return reached
}

// expectShared waits for a batch of calls that these members share about evenly, and of
// which the others get only the few that keep their figures fresh. A busy machine can make
// any member seem slow for a while.
func expectShared(t *testing.T, c *cluster.Fixture, cli *clientv3.Client, send call, want ...*cluster.Member) {
	t.Helper()
	cluster.Eventually(t, crowdPatience, func() error {
		reached := reach(t, c, cli, send, batch)
		least, others := batch, batch
		for _, m := range want {
			least, others = min(least, reached[m]), others-reached[m]
		}
		if least < batch/len(want)*2/3 || others > batch/6 {
			return fmt.Errorf("the calls reached %v, want them shared among %v", reached, want)
		}
		return nil
	})
}

// sorts are the calls that may take a short cut.
var sorts = map[string]call{
	"Put":              put,
	"Txn":              writingTxn,
	"Get":              get(),
	"serializable Get": get(clientv3.WithSerializable()),
}

// The leader then spends no more on each write than with clientv3, and three connections
// carry more than one where the bandwidth of each is capped.
func TestCallsTakeTurnsWithinOneZone(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]cluster.Config{
		"plain":            {Size: 3},
		"with TLS and JWT": {Size: 3, TLS: true, Auth: true, JWT: true},
	} {
		t.Run(name, func(t *testing.T) {
			cfg.ElectionTimeout = cluster.Steady
			c := start(t, cfg)
			cli := settled(t, c, c.ClientConfig())
			for name, send := range sorts {
				t.Run(name, func(t *testing.T) { expectShared(t, c.For(t), cli, send, c.Members...) })
			}
		})
	}
}

func TestLargeWritesUseEveryConnectionWhoseBandwidthIsCapped(t *testing.T) {
	c := start(t, trio)
	for _, m := range c.Members {
		m.Proxy.Throttle(2_000_000)
	}
	value := strings.Repeat("v", 50_000)
	expectShared(t, c, settled(t, c, c.ClientConfig()), func(ctx context.Context, cli *clientv3.Client) (*pb.ResponseHeader, error) {
		resp, err := cli.Put(ctx, "key", value)
		return (*pb.PutResponse)(resp).GetHeader(), err
	}, c.Members...)
}

func TestCallsPassOverAMemberThatIsClearlyFurther(t *testing.T) {
	c := start(t, trio)
	c.Leader().Proxy.Delay(far)
	cli := settled(t, c, c.ClientConfig())
	for name, send := range sorts {
		t.Run(name, func(t *testing.T) { expectShared(t, c.For(t), cli, send, c.For(t).Followers()...) })
	}
}

func TestCallsFindAMemberThatHasComeNearer(t *testing.T) {
	c := start(t, trio)
	c.Leader().Proxy.Delay(far)
	cli := settled(t, c, c.ClientConfig())
	expectShared(t, c, cli, put, c.Followers()...)
	c.Leader().Proxy.Delay(0)
	expectShared(t, c, cli, put, c.Members...)
}

func TestALeaderWhoseLinkSlowsDownGetsNoMoreWritesThanFromClientv3(t *testing.T) {
	c := start(t, trio)
	cli, leader := settled(t, c, c.ClientConfig()), c.Leader()
	reach(t, c, cli, put, batch)

	leader.Proxy.Delay(zone)
	if reached := reach(t, c, cli, put, batch); reached[leader] > batch/2 {
		t.Errorf("the writes reached %v, of which %v leads", reached, leader)
	}
}

// That is how a member looks that a fleet of clients has crowded.
func TestAFavouriteThatSlowsDownLosesItsPlaceInAFewCalls(t *testing.T) {
	c := start(t, trio)
	near := c.Followers()[0]
	c.DelayClients(far + zone)
	near.Proxy.Delay(far / 2)
	cli := settled(t, c, c.ClientConfig())
	expectShared(t, c, cli, get(), near)

	near.Proxy.Delay(far + zone) // which makes no call late
	const reads = batch / 2
	if reached := reach(t, c, cli, get(), reads); reached[near] > reads*4/5 {
		t.Errorf("the reads reached %v, of which %v was the favourite", reached, near)
	}
}

func TestRangesStaySpreadOverNearAndFarMembers(t *testing.T) {
	c := start(t, trio)
	for _, m := range c.Followers() {
		m.Proxy.Delay(zone)
	}
	cli := settled(t, c, c.ClientConfig())
	expectShared(t, c, cli, get(clientv3.WithPrefix()), c.Members...)
}

// If all calls took turns together, each range here would meet the same member.
func TestRangesStaySpreadBetweenOtherCalls(t *testing.T) {
	c := start(t, trio)
	cli := settled(t, c, c.ClientConfig())
	afterAReadAndAWrite := func(ctx context.Context, cli *clientv3.Client) (*pb.ResponseHeader, error) {
		if err := errors.Join(kit.ErrOf(get()(ctx, cli)), kit.ErrOf(put(ctx, cli))); err != nil {
			return nil, err
		}
		return get(clientv3.WithPrefix())(ctx, cli)
	}
	expectShared(t, c, cli, afterAReadAndAWrite, c.Members...)
}

func TestMoveLeaderGoesToTheLeaderAtAnyDistance(t *testing.T) {
	c := start(t, trio)
	c.Members[0].Proxy.Delay(2 * zone)
	cli := settled(t, c, c.ClientConfig())
	for range 2 * len(c.Members) {
		next := c.Members[(slices.Index(c.Members, c.Leader())+2)%len(c.Members)]
		kit.Check(t, kit.ErrOf(cli.MoveLeader(kit.Bounded(t), next.ID)))
	}

	// The client has seen nothing of this move.
	c.MoveLeader(c.Followers()[0])
	kit.Check(t, kit.ErrOf(cli.MoveLeader(kit.Bounded(t), c.Followers()[0].ID)))
}
