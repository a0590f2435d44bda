package calls

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/gateway"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// failuresAmong makes calls through cli, one after another, and returns how many of n failed.
// Each runs beside the same call through a control that no fault touches, and does not count
// if that one is late too: the machine has stalled.
func failuresAmong(t *testing.T, n int, send call, deadline time.Duration, cli, control *clientv3.Client) (failed int) {
	t.Helper()
	for counted, patience := 0, kit.Within(t, crowdPatience); counted < n; {
		kit.Check(t, patience.Err())
		controlErr := make(chan error, 1)
		go func() { controlErr <- kit.ErrOf(send(kit.Within(t, deadline*4/5), control)) }()
		_, err := send(kit.Within(t, deadline), cli)
		if <-controlErr != nil {
			continue
		}
		counted++
		if err != nil {
			failed++
		}
	}
	return failed
}

// A call is late after 100 ms and twice its usual time. These end before that. The members
// are far away only so that a deadline can be that short, and still suit a busy machine.
func TestCallsWithShortDeadlinesLeaveAFrozenMember(t *testing.T) {
	const calls, roundTrip = 18, 160 * time.Millisecond
	t.Parallel()
	for name, send := range map[string]call{"Get": get(), "Put": put, "serializable Get": get(clientv3.WithSerializable())} {
		t.Run(name, func(t *testing.T) {
			c := start(t, trio)
			near, others := c.Followers()[0], []*cluster.Member{c.Leader(), c.Followers()[1]}
			c.DelayClients(roundTrip * 2 / 3)
			near.Proxy.Delay(roundTrip / 2)
			cli, control := settled(t, c, c.ClientConfig()), kit.Clientv3.Start(t, kit.Through(c.ClientConfig(), others...))
			reach(t, c, cli, send, 2*len(c.Members))
			reach(t, c, control, send, len(others))

			near.Freeze()
			if failed := failuresAmong(t, calls, send, 2*roundTrip+90*time.Millisecond, cli, control); failed > calls/6 {
				t.Errorf("%d of %d calls failed, where clientv3 loses a third", failed, calls)
			}
		})
	}
}

func TestOneSlowReadDoesNotHideAMemberThatThenFreezes(t *testing.T) {
	const reads, bytesPerSecond = 18, 100_000
	c := start(t, trio)
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "large", strings.Repeat("v", 2*bytesPerSecond))))
	for _, m := range c.Members {
		m.Proxy.Throttle(bytesPerSecond)
	}
	bad := c.Followers()[0]
	cli, control := settled(t, c, c.ClientConfig()), kit.Clientv3.Start(t, kit.Through(c.ClientConfig(), c.Leader(), c.Followers()[1]))
	reach(t, c, cli, get(), batch)
	kit.Check(t, kit.ErrOf(cli.Get(kit.Bounded(t), "large")))

	bad.Freeze()
	if failed := failuresAmong(t, reads, get(), time.Second, cli, control); failed > 1 {
		t.Errorf("%d of %d reads failed", failed, reads)
	}
}

// The first write has the survivor probed while it still believes in its leader. That probe
// hangs, so only the refusal of a later write shows that the leader has gone.
func TestWritesAreHeldOnceAMemberHasRefusedOneForWantOfALeader(t *testing.T) {
	const writes, deadline = 6, 500 * time.Millisecond
	c := start(t, cluster.Config{Size: 3})
	cfg := c.ClientConfig()
	left := noteDepartures(&cfg)
	cli, survivor := settled(t, c, cfg), c.Followers()[0]
	time.Sleep(kit.Brief) // makes the client idle

	for _, m := range c.Members {
		if m != survivor {
			m.Kill()
		}
	}
	write := func() {
		if _, err := put(kit.Within(t, deadline), cli); err == nil {
			t.Fatal("a write worked with no quorum")
		}
	}
	write()
	kit.Eventually(t, func() error {
		if c.Metric(survivor, "etcd_server_has_leader") > 0 {
			return errors.New("the member still has a leader")
		}
		return nil
	})
	time.Sleep(2 * kit.Brief) // makes it idle again

	before := len(left.of(pb.KV_Put_FullMethodName))
	for range writes {
		write()
	}
	if got := etcdx.Members(cli)[slices.Index(c.Members, survivor)]; got.State != etcdx.MemberNoLeader {
		t.Errorf("the survivor is reported as %v: %v", got.State, got.Err)
	}
	if sent := len(left.of(pb.KV_Put_FullMethodName)) - before; sent > writes/2 {
		t.Errorf("%d writes were sent %d times, want all but the first ones held", writes, sent)
	}
}

// A gateway gives each call to the next member, so most writes can work, whatever becomes
// of a probe.
func TestWritesGoOnBehindAGatewayWhileAFollowerIsFrozen(t *testing.T) {
	const writes = 15
	t.Parallel()
	for name, startGateway := range map[string]func(*cluster.Fixture) string{
		"nginx": func(c *cluster.Fixture) string { return c.StartNginx().Endpoint() },
		"every probe meets that follower": func(c *cluster.Fixture) string {
			return c.StartGateway(gateway.Rules{Pin: pb.KV_Range_FullMethodName}).Endpoint()
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := start(t, trio)
			c.MoveLeader(c.Members[1])
			cfg := c.ClientConfig()
			cfg.Endpoints = []string{startGateway(c)}
			left := noteDepartures(&cfg)
			cli := subject.Start(t, cfg)
			reach(t, c, cli, put, batch)

			c.Members[0].Freeze()
			before, worked := len(left.of(pb.KV_Put_FullMethodName)), 0
			for range writes {
				if _, err := put(kit.Within(t, time.Second), cli); err == nil {
					worked++
				}
			}
			if sent := len(left.of(pb.KV_Put_FullMethodName)) - before; sent < writes || worked < writes/3 {
				t.Errorf("of %d writes, %d were sent and %d worked", writes, sent, worked)
			}
		})
	}
}

// The large messages open the flow-control windows, so the server has no cause to send
// anything while the next one crawls towards it.
func TestACallOnALinkThatHasTurnedThinIsNotEnded(t *testing.T) {
	cluster.Long(t)
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		const bytesPerSecond = 40_000
		value := strings.Repeat("v", bytesPerSecond*int(longCall/time.Second))
		c := cluster.Start(t, cluster.Config{})
		link := c.Members[0].Proxy
		link.Delay(100 * time.Millisecond) // gRPC sizes its windows by what a round trip carries
		sender, receiver := kind.Start(t, c.ClientConfig()), kind.Start(t, c.ClientConfig())
		for range 4 {
			kit.Check(t, together(8, func(int) error { return kit.ErrOf(sender.Put(kit.Bounded(t), "key", value)) }))
		}
		kit.Check(t, kit.ErrOf(receiver.Get(kit.Bounded(t), "key")))
		link.Throttle(bytesPerSecond)

		sent := make(chan error, 1)
		go func() { sent <- kit.ErrOf(sender.Put(t.Context(), "key", value)) }()
		if _, err := receiver.Get(t.Context(), "key"); err != nil {
			t.Errorf("the Get: %v", err)
		}
		if err := <-sent; err != nil {
			t.Errorf("the Put: %v", err)
		}
	})
}
