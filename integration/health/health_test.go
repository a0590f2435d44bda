package health

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// readMany makes n reads in a row, and returns the first error.
func readMany(ctx context.Context, cli *clientv3.Client, n int, timeout time.Duration, opts ...clientv3.OpOption) error {
	for range n {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		_, err := cli.Get(ctx, "key", opts...)
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}

func TestCallsAvoidABadFollowerUntilItRecovers(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for _, f := range []kit.Fault{kit.Frozen, kit.Isolated} {
		t.Run(f.Name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Size: 3})
			busy, idle := subject.Start(t, c.ClientConfig()), subject.Start(t, c.ClientConfig())
			kit.AwaitInUse(t, idle, c.Members)
			kit.AwaitInUse(t, busy, c.Members)

			bad := c.Followers()[0]
			f.Inflict(c, bad)
			// The bad member answers no read, so each that succeeds has got round it. The idle
			// client has to find out first, since it has sent nothing for seconds.
			for struck := time.Now(); time.Since(struck) < 3*time.Second; time.Sleep(50 * time.Millisecond) {
				kit.Check(t, readMany(t.Context(), busy, 3, 5*time.Second, clientv3.WithPrefix()))
			}
			for _, cli := range []*clientv3.Client{busy, idle} {
				kit.Check(t, readMany(t.Context(), cli, 15, 5*time.Second))
				kit.Check(t, readMany(t.Context(), cli, 15, 5*time.Second, clientv3.WithPrefix()))
			}

			f.Undo(c, bad)
			kit.AwaitInUse(t, busy, c.Members)
		})
	}
}

func TestStreamsLeaveABadMember(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for _, f := range []kit.Fault{kit.Frozen, kit.Isolated} {
		t.Run(f.Name, func(t *testing.T) {
			kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
				bad := c.Followers()[0]
				cli, spread := kit.StartOn(t, c, bad, c.ClientConfig())
				theirWatcher, theirLease := clientv3.NewWatcher(cli), clientv3.NewLease(cli)
				t.Cleanup(func() { _, _ = theirWatcher.Close(), theirLease.Close() })
				watches := map[string]clientv3.WatchChan{
					"watch":               cli.Watch(t.Context(), "key"),
					"leader required":     cli.Watch(clientv3.WithRequireLeader(t.Context()), "key"),
					"clientv3.NewWatcher": theirWatcher.Watch(t.Context(), "key"),
				}
				_, lease := kit.Hold(t.Context(), t, theirLease, 12)
				spread()

				f.Inflict(c, bad)
				kit.Put(t, c, "key", "value")
				for name, watch := range watches {
					t.Run(name, func(t *testing.T) { kit.ExpectEvent(t, watch, "value") })
				}
				for resp, ok := kit.Next(t, lease); !ok || resp.MemberId == bad.ID; resp, ok = kit.Next(t, lease) {
					if !ok {
						t.Fatal("the lease of clientv3.NewLease was lost")
					}
				}
			})
		})
	}
}

func TestASnapshotStaysOnItsMember(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	const size = 1 << 20 // too much to be in flight all at once
	kit.Put(t, c, "large", strings.Repeat("x", size))
	bad := c.Followers()[0]
	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	cli, spread := kit.StartOn(t, c, bad, cfg)
	watch := cli.Watch(t.Context(), "key")
	snapshot, err := cli.SnapshotWithVersion(t.Context())
	kit.Check(t, err)
	defer func() { _ = snapshot.Snapshot.Close() }()
	spread()

	bad.Isolate()
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, watch, "value") // so the watch has moved
	n, err := io.Copy(io.Discard, snapshot.Snapshot)
	if streams := calls.Of(pb.Maintenance_Snapshot_FullMethodName); err != nil || n < size || streams != 1 {
		t.Errorf("got %d bytes and %v, on %d streams", n, err, streams)
	}
}

func TestAStreamIsWatchedOverAfterItsEndpointWasRemoved(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	followers := c.Followers()
	cli, _ := kit.StartOn(t, c, followers[0], c.ClientConfig())
	watch := cli.Watch(t.Context(), "key")
	cli.SetEndpoints(followers[1].Endpoint())
	kit.AwaitInUse(t, cli, followers[1:])
	kit.Put(t, c, "key", "first")
	if kit.ExpectEvent(t, watch, "first").Header.MemberId != followers[0].ID {
		t.Error("the watch left a healthy member")
	}

	followers[0].Freeze()
	kit.Put(t, c, "key", "second")
	kit.ExpectEvent(t, watch, "second")
}

func TestALearnerAmongTheEndpointsBreaksNothing(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		learner := c.AddLearner()
		cfg := c.ClientConfig()
		cfg.Endpoints = append(cfg.Endpoints, learner.Endpoint())
		var watches []clientv3.WatchChan
		for i := range 12 {
			cli := subject.Start(t, cfg, etcdx.WithHealthInterval(time.Duration(i%2)*time.Second))
			watches = append(watches, cli.Watch(t.Context(), "key"))
			kit.Hold(t.Context(), t, cli, 60)
		}
		kit.Put(t, c, "key", "value")
		for _, watch := range watches {
			kit.ExpectEvent(t, watch, "value")
		}
	})
}

func TestClientsStartAndWriteWhileAMemberIsIsolated(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		bad := c.Followers()[0]
		bad.Isolate()
		kit.AwaitNoLeader(t, c, bad)
		cfg := c.ClientConfig()
		cfg.DialTimeout = 6 * time.Second // less than the isolated member takes to refuse

		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				for range 6 {
					cli, err := subject.New(cfg)
					if err == nil {
						_, err = cli.Put(kit.Bounded(t), "key", "value")
						_ = cli.Close()
					}
					if err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestAHalfOpenConnectionToTheOnlyEndpointIsReplaced(t *testing.T) {
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		watch := cli.Watch(t.Context(), "key")
		kit.EachFront(c, (*proxy.Proxy).Darken)
		stranded := make(chan error, 1)
		go func() {
			_, err := cli.Put(context.Background(), "stranded", "")
			stranded <- err
		}()
		kit.Put(t, c, "key", "value")
		kit.ExpectEvent(t, watch, "value")
		_, err := cli.Get(kit.Bounded(t), "key")
		kit.Check(t, err)

		// The write on the old connection is never sent again. Close ends it, and
		// so does time.
		if cfg := c.ClientConfig(); cfg.Username != "" {
			kit.Check(t, cli.Close())
		}
		if err, _ := kit.Next(t, stranded); !etcdx.MaybeApplied(err) {
			t.Errorf("the stranded write returned %v, want an error that leaves its fate open", err)
		}
		if resp, err := c.Admin().Get(kit.Bounded(t), "stranded"); err != nil || resp.Count != 0 {
			t.Errorf("the stranded write was resent: %v, %v", resp, err)
		}
	})
}

func TestAFrozenOnlyMemberKeepsItsCalls(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg)
	watch := cli.Watch(t.Context(), "key")

	m := c.Members[0]
	accepted := m.Proxy.Stats().Accepted
	m.Freeze()
	done := make(chan error)
	go func() {
		_, err := cli.Put(t.Context(), "key", "value")
		done <- err
	}()
	kit.Eventually(t, func() error {
		if m.Proxy.Stats().Accepted == accepted {
			return errors.New("no second connection has been tried")
		}
		return nil
	})
	m.Thaw()

	err, _ := kit.Next(t, done)
	kit.Check(t, err)
	kit.ExpectEvent(t, watch, "value")
	if n := calls.Of(pb.Watch_Watch_FullMethodName); n != 1 {
		t.Errorf("the watch took %d streams, want 1", n)
	}
}

func TestClientIsBackSoonAfterALongOutage(t *testing.T) {
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cli := subject.Start(t, c.ClientConfig())
	watch := cli.Watch(t.Context(), "key")
	front := kit.Fronts(c)[0]
	front.Refuse()
	front.Reset()

	// By then gRPC's own backoff would have grown past 10 s.
	away, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	if _, err := cli.Get(away, "key"); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("during the outage, got %v", err)
	}
	kit.Check(t, front.Accept())
	back := time.Now()
	soon, cancel := context.WithTimeout(t.Context(), 6*time.Second)
	defer cancel()
	_, err := cli.Put(soon, "key", "value")
	kit.Check(t, err)
	t.Logf("the first call worked after %v", time.Since(back))
	kit.ExpectEvent(t, watch, "value")
}

// gRPC discards the balancer of a connection that is idle, and builds another.
func TestHealthAndCausesOutliveAnIdleConnection(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	cfg := c.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithIdleTimeout(500*time.Millisecond))
	cli := subject.Start(t, cfg)
	awaitIdle := func() {
		kit.Eventually(t, func() error {
			if state := cli.ActiveConnection().GetState(); state != connectivity.Idle {
				return fmt.Errorf("the connection is %v", state)
			}
			return nil
		})
	}

	bad := c.Followers()[0]
	bad.Isolate()
	kit.AwaitNoLeader(t, c, bad)
	awaitIdle()
	kit.Check(t, readMany(t.Context(), cli, 12, 5*time.Second))

	awaitIdle()
	kit.EachFront(c, (*proxy.Proxy).Refuse)
	if _, err := cli.Get(kit.Within(t, kit.Brief), "key"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %v, want the dial causes", err)
	}
}

func TestAutoSyncKeepsEndpointsThatWork(t *testing.T) {
	kit.SkipBehindProxy(t, "advertises itself in place of the members")
	t.Parallel()
	other := cluster.Start(t, cluster.Config{})
	for name, advertised := range map[string]string{
		"unreachable":     "http://" + proxy.ClosedPort(t),
		"another cluster": other.Endpoints()[0],
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{AdvertiseClientURL: advertised})
			cfg := c.ClientConfig()
			cfg.AutoSyncInterval, cfg.DialTimeout = 50*time.Millisecond, time.Second
			cli := subject.Start(t, cfg)
			kit.Eventually(t, func() error {
				if c.MetricSum("grpc_server_handled_total", "grpc_method", "MemberList") < 3 {
					return fmt.Errorf("the client has stopped syncing, with the endpoints %v", cli.Endpoints())
				}
				return nil
			})
			if got := cli.Endpoints(); !slices.Equal(got, cfg.Endpoints) {
				t.Errorf("the endpoints became %v", got)
			}

			kit.Check(t, cli.Sync(kit.Bounded(t)))
			if got := cli.Endpoints(); !slices.Equal(got, []string{advertised}) {
				t.Errorf("after an explicit Sync the endpoints are %v, want %v", got, advertised)
			}
		})
	}
}

func TestAutoSyncFallsBackOnTheEndpointsGiven(t *testing.T) {
	kit.SkipBehindProxy(t, "advertises itself in place of the members")
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	m := c.Members[0]
	cfg := c.ClientConfig()
	cfg.Endpoints, cfg.AutoSyncInterval = []string{m.DirectEndpoint()}, 50*time.Millisecond
	cli := subject.Start(t, cfg)
	kit.Eventually(t, func() error {
		if got := cli.Endpoints(); !slices.Equal(got, []string{m.Endpoint()}) {
			return fmt.Errorf("the endpoints are %v, not the advertised one", got)
		}
		return nil
	})

	m.Proxy.Refuse()
	m.Proxy.Reset()
	_, err := cli.Get(kit.Bounded(t), "key")
	kit.Check(t, err)
}

func TestASlowLinkIsNoFault(t *testing.T) {
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		if c.ClientConfig().Username != "" {
			kit.SkipBehindProxy(t, "renews without the user's token")
		}
		kit.EachFront(c, func(p *proxy.Proxy) { p.Delay(400 * time.Millisecond) })
		cfg := c.ClientConfig()
		calls := kit.CountCalls(&cfg)
		cli := subject.Start(t, cfg)
		watch := cli.Watch(t.Context(), "key")
		first, lease := kit.Hold(t.Context(), t, cli, 5)

		last := kit.ExpectKept(t, time.Now(), lease)
		_, err := cli.Put(kit.Bounded(t), "key", "value")
		kit.Check(t, err)
		kit.ExpectEvent(t, watch, "value")
		if n := calls.Of(pb.Watch_Watch_FullMethodName); n != 1 {
			t.Errorf("the watch took %d streams, want 1", n)
		}
		if c.GRPCProxy == nil && last.MemberId != first.MemberId {
			t.Error("the lease moved to another member")
		}
	})
}

// The event holds up the answer to a probe, on whichever member carries it.
func TestALargeEventGetsThroughAThinLink(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	kit.EachFront(c, func(p *proxy.Proxy) { p.Throttle(50_000) })
	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	watch := subject.Start(t, cfg).Watch(t.Context(), "key")

	value, began := strings.Repeat("x", 200_000), time.Now()
	kit.Put(t, c, "key", value)
	kit.ExpectEvent(t, watch, value)
	t.Logf("it took %v and %d streams", time.Since(began), calls.Of(pb.Watch_Watch_FullMethodName))
}

func TestNothingMovesWhenAllMembersLookBad(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	kit.Put(t, c, "key", "old")
	c.Leader()
	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg)
	cli.Watch(t.Context(), "key")

	// No other member may be seen with a leader after the first has lost it.
	kit.EachFront(c, (*proxy.Proxy).Pause)
	for _, m := range c.Members {
		m.Isolate()
	}
	kit.AwaitNoLeader(t, c, c.Members...)
	kit.EachFront(c, (*proxy.Proxy).Resume)
	kit.Eventually(t, func() error {
		members := etcdx.Members(cli)
		if slices.ContainsFunc(members, func(m etcdx.Member) bool { return m.State != etcdx.MemberNoLeader }) {
			return fmt.Errorf("the members are %v", members)
		}
		return nil
	})

	kit.AwaitInUse(t, cli, c.Members, clientv3.WithSerializable())
	if n := calls.Of(pb.Watch_Watch_FullMethodName); n != 1 {
		t.Errorf("the watch took %d streams, want 1", n)
	}
}

func TestProbesNeedNoPermission(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	cfg := c.AddUser("reader", "password", "key", cluster.Read)
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg, etcdx.WithHealthInterval(50*time.Millisecond))
	cli.Watch(t.Context(), "key")

	kit.Eventually(t, func() error {
		if n, state := calls.Of(kit.ProbeCalls), etcdx.Members(cli)[0].State; n < 10 || state != etcdx.MemberHealthy {
			return fmt.Errorf("the caller's interceptor has seen %d probes, and the member is %v", n, state)
		}
		return nil
	})
	expectNoAlert(t, c.Members[0], 0)
}

func TestClientWorksThroughGRPCProxy(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
		calls := kit.CountCalls(&cfg)
		cli := subject.Start(t, cfg)
		watch, err := etcdx.OpenWatch(t.Context(), cli, "key")
		kit.Check(t, err)
		if cfg.Username == "" { // the proxy renews with no token, which etcd refuses
			first, lease := kit.Hold(t.Context(), t, cli, 4)
			_, err = cli.KeepAliveOnce(kit.Bounded(t), first.ID)
			kit.Check(t, err)
			kit.ExpectKept(t, time.Now(), lease)
		}

		_, err = cli.Put(kit.Bounded(t), "key", "value")
		kit.Check(t, err)
		kit.ExpectEvent(t, watch, "value")
		if n := calls.Of(pb.Watch_Watch_FullMethodName); n != 1 {
			t.Errorf("the watch took %d streams, want 1", n)
		}
	})
}
