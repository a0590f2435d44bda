package health

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// The bytes that cross the link stand for the time, and no other load changes them.
func TestALargeEventCrossesASharedThinLinkOnce(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		const size, bytesPerSecond = 80_000, 8_000
		watches, links := make(map[int]clientv3.WatchChan), make(map[int][]*proxy.Proxy)
		for _, members := range []int{1, 3} {
			cfg := c.ClientConfig()
			cfg.Endpoints = nil
			thin := proxy.NewBottleneck(bytesPerSecond)
			for _, m := range c.Members[:members] {
				link := proxy.Start(t, m.Proxy.Addr())
				link.Share(thin)
				links[members] = append(links[members], link)
				cfg.Endpoints = append(cfg.Endpoints, "http://"+link.Addr())
			}
			watches[members], _ = kit.ConfirmedWatch(t.Context(), t, subject.Start(t, cfg))
		}

		value := strings.Repeat("x", size)
		kit.Put(t, c, "key", value)
		for members, watch := range watches {
			t.Run(fmt.Sprintf("members=%d", members), func(t *testing.T) {
				kit.ExpectEvent(t, watch, value)
				var carried int64
				for _, link := range links[members] {
					carried += link.Stats().BytesToClient
				}
				if carried > size*12/10 {
					t.Errorf("the link carried %d bytes for an event of %d", carried, size)
				}
			})
		}
	})
}

func TestOnlyACallWithNoDeadlineGivesUpOnAPausedMember(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	kit.Put(t, c, "large", strings.Repeat("x", 512<<10))
	cfg := c.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStaticStreamWindowSize(64<<10)) // holds the snapshot back
	cli := subject.Start(t, cfg)
	snapshot, err := cli.SnapshotWithVersion(t.Context())
	kit.Check(t, err)
	defer func() { _ = snapshot.Snapshot.Close() }()
	_, err = cli.Put(kit.Bounded(t), "first", "")
	kit.Check(t, err)

	c.Members[0].Freeze()
	frozen := time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	patient := kit.InBackground(func() error { _, err := cli.Put(ctx, "patient", ""); return err })
	for name, done := range map[string]<-chan error{
		"Put":      kit.InBackground(func() error { _, err := cli.Put(t.Context(), "key", ""); return err }),
		"Snapshot": kit.InBackground(func() error { _, err := io.Copy(io.Discard, snapshot.Snapshot); return err }),
	} {
		select {
		case err := <-done:
			if after := time.Since(frozen); err == nil || after < 15*time.Second {
				t.Errorf("the %s with no deadline ended after %v, with %v", name, after, err)
			}
		case <-time.After(time.Until(frozen.Add(45 * time.Second))):
			t.Errorf("the %s with no deadline still waits", name)
		}
	}
	time.Sleep(time.Until(frozen.Add(25 * time.Second))) // the length of the pause
	c.Members[0].Thaw()
	if err, _ := kit.Next(t, patient); err != nil {
		t.Errorf("the Put with time to spare failed: %v", err)
	}
}

func TestACallMayBlockForLongOnAServerThatAllowsFewPings(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Flags: []string{"--grpc-keepalive-min-time=30s"}})
	lock := func(cli *clientv3.Client) (clientv3.LeaseID, error) {
		lease, err := cli.Grant(t.Context(), 600)
		if err != nil {
			return 0, err
		}
		_, err = v3lockpb.NewLockClient(cli.ActiveConnection()).Lock(t.Context(), &v3lockpb.LockRequest{Name: []byte("lock"), Lease: int64(lease.ID)})
		return lease.ID, err
	}
	holder, err := lock(c.Admin())
	kit.Check(t, err)

	cli := subject.Start(t, c.ClientConfig())
	waiter := kit.InBackground(func() error { _, err := lock(cli); return err })
	select {
	case err := <-waiter:
		t.Fatalf("the wait for a held lock ended with %v", err)
	case <-time.After(35 * time.Second): // the server hangs up on the third ping, 10 s apart
	}
	_, err = c.Admin().Revoke(kit.Bounded(t), holder)
	kit.Check(t, err)
	err, _ = kit.Next(t, waiter)
	kit.Check(t, err)
}

func TestAConnectionWithNoStreamToSpareIsLeftAlone(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Flags: []string{"--max-concurrent-streams=4"}}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		var watches []clientv3.WatchChan
		for i := range 4 {
			// Watches share a stream only if their metadata is equal.
			watch, _ := kit.ConfirmedWatch(metadata.AppendToOutgoingContext(t.Context(), "stream", fmt.Sprint(i)), t, cli)
			watches = append(watches, watch)
		}

		front := c.Members[0].Proxy
		before := front.Stats().Accepted
		time.Sleep(14 * time.Second) // nothing is to happen
		if n := front.Stats().Accepted - before; n > 1 {
			t.Errorf("the client opened %d more connections", n)
		}
		kit.Put(t, c, "key", "value")
		for _, watch := range watches {
			kit.ExpectEvent(t, watch, "value")
		}
	})
}

func TestAWatchLeavesAFarMemberThatHasNoLeader(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		const interval = 200 * time.Millisecond
		bad := c.Followers()[0]
		bad.Proxy.Delay(interval) // each way
		cli, spread := kit.StartOn(t, c, bad, c.ClientConfig(), etcdx.WithHealthInterval(interval))
		watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)
		spread()

		bad.Isolate()
		kit.Put(t, c, "key", "value")
		kit.ExpectEvent(t, watch, "value")
	})
}

func TestCallsAvoidAMemberThatIsMuchFurtherAway(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	far := c.Followers()[0]
	far.Proxy.Delay(400 * time.Millisecond)
	cli := subject.Start(t, c.ClientConfig())
	kit.AwaitStates(t, cli, etcdx.MemberHealthy, etcdx.MemberHealthy, etcdx.MemberHealthy)

	// It may stand in while the others are being checked, so one round without it is enough.
	kit.Eventually(t, func() error {
		for _, op := range []clientv3.Op{clientv3.OpGet("key"), clientv3.OpGet("key", clientv3.WithPrefix())} {
			for range 4 * len(c.Members) {
				resp, err := cli.Do(kit.Bounded(t), op)
				kit.Check(t, err)
				if resp.Get().Header.MemberId == far.ID {
					return fmt.Errorf("%v is far, and still answers", far)
				}
			}
		}
		return nil
	})
	kit.AwaitInUse(t, cli, slices.DeleteFunc(slices.Clone(c.Members), func(m *cluster.Member) bool { return m == far }))
}
