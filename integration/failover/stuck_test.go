package failover

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestClientsLeaveAMemberThatAnswersButDoesNoWork(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for _, f := range []kit.Fault{kit.DiskHangs, kit.BackendLocked} {
		for _, auth := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/auth=%t", f.Name, auth), func(t *testing.T) {
				if auth {
					cluster.Long(t)
				}
				t.Parallel()
				c := cluster.Start(t, cluster.Config{Size: 3, Auth: auth, Fsync: f.Name == kit.DiskHangs.Name})
				t.Run("follower", func(t *testing.T) {
					c := c.For(t)
					leaveStuckMember(t, c, f, c.Followers()[0])
				})
				t.Run("leader", func(t *testing.T) {
					cluster.Long(t)
					c := c.For(t)
					leaveStuckMember(t, c, f, c.Leader())
				})
			})
		}
	}
}

// Each client has one job, so that none learns of the fault from another's traffic.
func leaveStuckMember(t *testing.T, c *cluster.Fixture, f kit.Fault, bad *cluster.Member) {
	id, lockedLeader := c.ClusterID(bad), f.Name == kit.BackendLocked.Name && bad == c.Leader()
	caller := subject.Start(t, c.ClientConfig())
	kit.AwaitInUse(t, caller, c.Members)
	watcher, spread := kit.StartOn(t, c, bad, c.ClientConfig())
	watch, _ := kit.ConfirmedWatch(t.Context(), t, watcher)
	spread()
	holder, spread := kit.StartOn(t, c, bad, c.ClientConfig())
	_, lease := kit.Hold(t.Context(), t, holder, 8) // enough for an election that takes a second round
	spread()

	f.Strike(t, c, bad)
	struck := time.Now()
	c.Leader()
	value := t.Name()
	kit.Put(t, c, "key", value)
	if !lockedLeader { // which renews nothing, as the next test shows
		t.Run("lease", func(t *testing.T) { kit.ExpectKept(t, struck, lease) })
	}
	t.Run("watch", func(t *testing.T) { kit.ExpectEvent(t, watch, value) })
	t.Run("calls", func(t *testing.T) { awaitSteadyCalls(t, caller, id) })
}

// This is about etcd, and is why no client can keep a lease through this fault.
func TestALeaderWithALockedBackendRenewsNoLeaseOnceAWriteWaits(t *testing.T) {
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	leader, follower := c.Leader(), c.Followers()[0]
	lease, err := c.Admin().Grant(kit.Bounded(t), 6)
	kit.Check(t, err)
	kit.BackendLocked.Strike(t, c, leader)
	kit.Put(t, c, "key", "value")

	kit.Eventually(t, func() error {
		for _, m := range []*cluster.Member{leader, follower} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, err := m.Client().KeepAliveOnce(ctx, lease.ID)
			cancel()
			if err == nil {
				t.Fatalf("%v renewed the lease, and %v leads", m, leader)
			}
		}
		live, err := follower.Client().Leases(kit.Bounded(t))
		if err == nil && len(live.Leases) > 0 {
			err = errors.New("the lease has not expired")
		}
		return err
	})
}

func TestAWatchLeavesAMemberThatFreezesWhileItShutsDown(t *testing.T) {
	kit.NeedsMembers(t)
	// A member drains its streams only from a port that serves nothing but gRPC.
	draining := cluster.Config{Size: 3, Flags: []string{"--listen-client-http-urls=http://127.0.0.1:0"}}
	if !cluster.BuiltIn() && !cluster.Start(t, cluster.Config{}).AtLeast(3, 5, 8) {
		t.Skip("etcd has --listen-client-http-urls from 3.5.8 on")
	}
	kit.WithAndWithoutAuth(t, draining, func(t *testing.T, c *cluster.Fixture) {
		bad := c.Followers()[0]
		cli, spread := kit.StartOn(t, c, bad, c.ClientConfig())
		watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)
		spread()
		kit.AwaitInUse(t, cli, c.Members)

		bad.Terminate()
		time.Sleep(time.Second) // it has sent GOAWAY, and waits for the watch to end
		bad.Freeze()
		frozen := time.Now()
		kit.Put(t, c, "key", "value")
		kit.ExpectEvent(t, watch, "value")
		if took := time.Since(frozen); took > 12*time.Second {
			t.Errorf("the event took %v, as if only a dead connection had moved the watch", took)
		}
	})
}

func TestMaintenanceCallsStayOnTheEndpointThatTheyName(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	bad := c.Followers()[0]
	cli, spread := kit.StartOn(t, c, bad, c.ClientConfig())
	watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)
	spread()

	bad.Freeze()
	answeredBy := func(h *pb.ResponseHeader) error {
		if h.MemberId != bad.ID {
			return fmt.Errorf("%v answered for %v", c.Member(h.MemberId), bad)
		}
		return nil
	}
	ctx := kit.Bounded(t)
	calls := map[string]<-chan error{
		"Status": kit.InBackground(func() error {
			resp, err := cli.Status(ctx, bad.Endpoint())
			if err != nil {
				return err
			}
			return answeredBy(resp.Header)
		}),
		"HashKV": kit.InBackground(func() error {
			resp, err := cli.HashKV(ctx, bad.Endpoint(), 0)
			if err != nil {
				return err
			}
			return answeredBy(resp.Header)
		}),
	}
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, watch, "value") // so the client knows that the member is bad
	bad.Thaw()
	for name, done := range calls {
		if err, _ := kit.Next(t, done); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
