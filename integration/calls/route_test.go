package calls

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

const (
	// batch is how many calls show where calls go. Two and three divide it.
	batch = 30
	// far is a delay each way that makes a member not near, and not slow either.
	far = 40 * time.Millisecond
)

// trio is a cluster whose leader changes only when a test has it change.
var trio = cluster.Config{Size: 3, ElectionTimeout: cluster.Steady}

// measureOften lets a client soon forget a round trip that a busy machine has spoiled.
var measureOften = etcdx.WithHealthInterval(200 * time.Millisecond)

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

// awaitBatch waits for a batch of calls that goes to none but these members, and gives
// each of them least or more. A busy machine can make any member seem far for a while.
func awaitBatch(t *testing.T, c *cluster.Fixture, cli *clientv3.Client, send call, least int, want []*cluster.Member) {
	t.Helper()
	kit.Eventually(t, func() error {
		reached := make(map[*cluster.Member]int)
		for range batch {
			header, err := send(kit.Bounded(t), cli)
			kit.Check(t, err)
			m := c.Member(header.MemberId)
			if !slices.Contains(want, m) {
				return fmt.Errorf("a call reached %v, want one of %v", m, want)
			}
			reached[m]++
		}
		if slices.ContainsFunc(want, func(m *cluster.Member) bool { return reached[m] < least }) {
			return fmt.Errorf("the calls reached %v, want them shared among %v", reached, want)
		}
		return nil
	})
}

// expectOnly requires calls to keep to these members. It asks for no even shares, since
// on a busy machine the quorum reads of equal members differ by more than near ones may.
func expectOnly(t *testing.T, c *cluster.Fixture, cli *clientv3.Client, send call, want ...*cluster.Member) {
	t.Helper()
	awaitBatch(t, c, cli, send, 0, want)
}

// expectShared requires calls to be shared among these members, about evenly.
func expectShared(t *testing.T, c *cluster.Fixture, cli *clientv3.Client, send call, want ...*cluster.Member) {
	t.Helper()
	awaitBatch(t, c, cli, send, batch/len(want)*2/3, want)
}

func TestWritesGoToALeaderThatIsNear(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]cluster.Config{"three members": {Size: 3}, "five": {Size: 5}, "with auth": {Size: 3, Auth: true}} {
		t.Run(name, func(t *testing.T) {
			cfg.ElectionTimeout = cluster.Steady
			c := start(t, cfg)
			login := c.ClientConfig()
			if cfg.Auth {
				login = c.AddUser("app", "password", "key", cluster.ReadWrite)
			}
			cli := subject.Start(t, login, measureOften)
			expectOnly(t, c, cli, put, c.Leader())
			expectOnly(t, c, cli, writingTxn, c.Leader())
		})
	}
}

func TestWritesGoToNearFollowersWhenTheLeaderIsFar(t *testing.T) {
	c := start(t, trio)
	c.Leader().Proxy.Delay(far)
	expectOnly(t, c, settled(t, c, c.ClientConfig(), measureOften), put, c.Followers()...)
}

func TestWritesFollowALeaderThatHasJustChanged(t *testing.T) {
	c := start(t, trio)
	cli := subject.Start(t, c.ClientConfig(), measureOften)
	expectOnly(t, c, cli, put, c.Leader())
	for _, next := range c.Followers() {
		c.MoveLeader(next)
		expectOnly(t, c, cli, put, next)
	}

	c.Leader().Kill()
	expectOnly(t, c, cli, put, c.Leader())
}

// A serializable read goes by the quickest answer that a member has ever given, which a
// busy machine does not spoil.
func TestReadsOfOneKeyTakeTurnsAmongTheNearMembers(t *testing.T) {
	c := start(t, trio)
	expectShared(t, c, subject.Start(t, c.ClientConfig(), measureOften), get(clientv3.WithSerializable()), c.Members...)

	followers := c.Followers()
	followers[0].Proxy.Delay(far)
	cli := settled(t, c, c.ClientConfig(), measureOften)
	expectOnly(t, c, cli, get(), followers[1], c.Leader())
	expectShared(t, c, cli, get(clientv3.WithSerializable()), followers[1], c.Leader())
}

func TestRangesStaySpreadOverNearAndFarMembers(t *testing.T) {
	c := start(t, trio)
	for _, m := range c.Followers() {
		m.Proxy.Delay(far / 2) // so that a busy machine does not make them slow
	}
	cli := settled(t, c, c.ClientConfig(), measureOften)
	expectShared(t, c, cli, get(clientv3.WithPrefix()), c.Members...)
}

// If all calls took turns together, each range here would meet the same member.
func TestRangesStaySpreadBetweenOtherCalls(t *testing.T) {
	c := start(t, trio)
	cli := settled(t, c, c.ClientConfig(), measureOften)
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
	c.Members[0].Proxy.Delay(far)
	cli := settled(t, c, c.ClientConfig())
	for range 2 * len(c.Members) {
		next := c.Members[(slices.Index(c.Members, c.Leader())+2)%len(c.Members)]
		kit.Check(t, kit.ErrOf(cli.MoveLeader(kit.Bounded(t), next.ID)))
	}

	// The client has seen nothing of this move.
	c.MoveLeader(c.Followers()[0])
	kit.Check(t, kit.ErrOf(cli.MoveLeader(kit.Bounded(t), c.Followers()[0].ID)))
}
