package watches

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// watchTogether opens n watches on key at once.
func watchTogether(t *testing.T, cli *clientv3.Client, n int, key string) []clientv3.WatchChan {
	t.Helper()
	opened := make(chan clientv3.WatchChan, n)
	for range n {
		go func() { opened <- cli.Watch(t.Context(), key) }()
	}
	all := make([]clientv3.WatchChan, n)
	deadline := time.After(kit.Patience)
	for i := range all {
		select {
		case all[i] = <-opened:
		case <-deadline:
			t.Fatalf("only %d of %d watches opened", i, n)
		}
	}
	return all
}

// expectAllWithin requires each watch to get one event, and all of them in time.
func expectAllWithin(t *testing.T, limit time.Duration, watches []clientv3.WatchChan, value string) {
	t.Helper()
	began := time.Now()
	for i, watch := range watches {
		if kit.ExpectEvent(t, watch, value); time.Since(began) > limit {
			t.Fatalf("after %v, only %d of %d watches had the event", limit, i, len(watches))
		}
	}
	t.Logf("%d watches had %q after %v", len(watches), value, time.Since(began))
}

func roundTrip(c *cluster.Fixture, d time.Duration) {
	kit.EachFront(c, func(p *proxy.Proxy) { p.Delay(d / 2) })
}

// One create at a time would take 50 s, both to open and to resume.
func TestWatchesOpenAndResumeTogether(t *testing.T) {
	kit.SkipBehindProxy(t, "takes one create at a time")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		roundTrip(c, 100*time.Millisecond)
		watches := watchTogether(t, subject.Start(t, c.ClientConfig()), 500, "key")
		kit.EachFront(c, (*proxy.Proxy).Reset)
		kit.Put(t, c, "key", "value")
		expectAllWithin(t, kit.Patience, watches, "value")
	})
}

// Behind grpc-proxy, no connection lasts long enough to resume all the watches.
func TestNoWatchStarvesOnAConnectionThatKeepsBreaking(t *testing.T) {
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		front, cfg := c.StartGRPCProxy(), c.ClientConfig()
		cfg.Endpoints = []string{front.Endpoint()}
		cli := subject.Start(t, cfg)
		var watches []clientv3.WatchChan
		for i := range 60 {
			watches = append(watches, cli.Watch(t.Context(), "key", clientv3.WithRange("key"+strings.Repeat("z", i+1))))
		}

		front.Proxy.Delay(25 * time.Millisecond)
		front.Proxy.Reset()
		ctx, stop := context.WithCancel(t.Context())
		var breaking sync.WaitGroup
		defer breaking.Wait()
		defer stop()
		breaking.Go(func() {
			for {
				select {
				case <-time.After(2500 * time.Millisecond):
					front.Proxy.Reset()
				case <-ctx.Done():
					return
				}
			}
		})
		rev := kit.Put(t, c, "key", "value")
		watches = append(watches, cli.Watch(kit.Bounded(t), "key", clientv3.WithRev(rev)))
		expectAllWithin(t, 2*kit.Patience, watches, "value")
	})
}

func TestQuietWatchesOutliveAPauseAndACompaction(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		follower := c.Followers()[0]
		roundTrip(c, 20*time.Millisecond)
		cli, spread := kit.StartOn(t, c, follower, c.ClientConfig())
		watches := watchTogether(t, cli, 1000, "key")
		spread()

		// The compaction comes first, so that no other member can resume the watches.
		follower.Freeze()
		kit.Put(t, c, "other", "")
		_, err := c.Admin().Compact(kit.Bounded(t), kit.Put(t, c, "other", ""))
		kit.Check(t, err)
		time.Sleep(2500 * time.Millisecond)
		follower.Thaw()
		kit.Put(t, c, "key", "first")
		expectAllWithin(t, kit.Patience, watches, "first")
		kit.Eventually(t, oneWatchStream(c))
		kit.Put(t, c, "key", "second")
		expectAllWithin(t, kit.Patience, watches, "second")
	})
}

func TestRunningWatchesHearWhileANewOneWaitsForAToken(t *testing.T) {
	kit.SkipBehindProxy(t, "watches with the token that its own stream opened with")
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true, JWT: true})
	cfg := c.ClientConfig()
	var first sync.Once
	held, release := make(chan struct{}), make(chan struct{})
	streams := kit.CountCalls(&cfg)
	kit.TapStreams(&cfg, pb.Watch_Watch_FullMethodName, func(s grpc.ClientStream, m any) error {
		err := s.RecvMsg(m)
		if m.(*pb.WatchResponse).Created && streams.Of(pb.Watch_Watch_FullMethodName) > 1 {
			first.Do(func() { close(held) })
			select {
			case <-release:
			case <-t.Context().Done():
			}
		}
		return err
	})
	cli := subject.Start(t, cfg)
	running := watchTogether(t, cli, 200, "key")
	c.AddUser("new", "password", "x", cluster.Read)

	opened := make(chan clientv3.WatchChan, 1)
	go func() { opened <- cli.Watch(t.Context(), "key") }()
	kit.Next(t, held)
	kit.Put(t, c, "key", "during")
	expectAllWithin(t, kit.Patience, running, "during")
	close(release)
	added, _ := kit.Next(t, opened)
	kit.ExpectEvent(t, added, "during") // it was its confirmation that was held up
	kit.Put(t, c, "key", "after")
	expectAllWithin(t, kit.Patience, append(running, added), "after")
}

func TestAWatchWhoseFixedTokenIsStaleOutlivesAPause(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true, JWT: true})
	cfg := c.ClientConfig()
	login, err := c.Admin().Authenticate(kit.Bounded(t), cfg.Username, cfg.Password)
	kit.Check(t, err)
	cfg.Username, cfg.Password, cfg.Token = "", "", login.Token
	follower := c.Followers()[0]
	cli, spread := kit.StartOn(t, c, follower, cfg)
	watch := cli.Watch(t.Context(), "key")
	spread()
	c.AddUser("new", "password", "x", cluster.Read)

	follower.Freeze()
	kit.Put(t, c, "key", "value")
	time.Sleep(5 * time.Second)
	follower.Thaw()
	kit.ExpectEvent(t, watch, "value")
}

func TestResumingThroughGRPCProxyAsksForNoCompactedRevision(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		front, cfg := c.StartGRPCProxy(), c.ClientConfig()
		cfg.Endpoints = []string{front.Endpoint()}
		watches := watchTogether(t, subject.Start(t, cfg), 2, "key")
		kit.Put(t, c, "key", "first")
		expectAllWithin(t, kit.Patience, watches, "first")
		_, err := c.Admin().Compact(kit.Bounded(t), kit.Put(t, c, "other", ""))
		kit.Check(t, err)

		front.Proxy.Reset()
		for _, value := range []string{"second", "third"} {
			kit.Put(t, c, "key", value)
			expectAllWithin(t, kit.Patience, watches, value)
		}
	})
}

func TestAnOversizedCatchUpEndsNoWatch(t *testing.T) {
	kit.SkipBehindProxy(t, "sends no fragments")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cfg := c.ClientConfig()
		cfg.MaxCallRecvMsgSize = 4 << 20
		cli := subject.Start(t, cfg)
		busy, quiet := cli.Watch(t.Context(), "busy"), cli.Watch(t.Context(), "quiet")
		kit.EachFront(c, (*proxy.Proxy).Pause)
		kit.EachFront(c, (*proxy.Proxy).Reset)
		var want []int64
		for range 50 {
			want = append(want, kit.Put(t, c, "busy", strings.Repeat("x", 100_000)))
		}
		kit.EachFront(c, (*proxy.Proxy).Resume)

		for len(want) > 0 {
			resp, ok := kit.Next(t, busy)
			if !ok || resp.Err() != nil {
				t.Fatalf("the watch ended with %v", resp.Err())
			}
			for _, ev := range resp.Events {
				if len(want) == 0 || ev.Kv.ModRevision != want[0] {
					t.Fatalf("got revision %d, want %v", ev.Kv.ModRevision, want)
				}
				want = want[1:]
			}
		}
		kit.Put(t, c, "quiet", "value")
		kit.ExpectEvent(t, quiet, "value")
	})
}

func TestRequestProgressWaitsForAConnection(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		cli.Watch(t.Context(), "key")
		kit.EachFront(c, (*proxy.Proxy).Refuse)
		kit.EachFront(c, (*proxy.Proxy).Reset)
		// Until the client has seen the reset, a request counts as sent.
		kit.Eventually(t, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			if err := cli.RequestProgress(ctx); !errors.Is(err, context.DeadlineExceeded) {
				return errors.Join(errors.New("RequestProgress did not wait"), err)
			}
			return nil
		})
		kit.EachFront(c, func(p *proxy.Proxy) { kit.Check(t, p.Accept()) })
		kit.Check(t, cli.RequestProgress(kit.Bounded(t)))
	})
}

func TestForbiddenWatchesCostNoLoginAndNoStream(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	if !c.AtLeast(3, 5, 8) {
		t.Skip("this server may say the same of a stale token")
	}
	cfg := c.AddUser("user", "password", "key", cluster.Read)
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg)
	cli.Watch(t.Context(), "key")
	logins := calls.Of(pb.Auth_Authenticate_FullMethodName)
	for range 10 {
		if err := kit.ExpectEnd(t, cli.Watch(t.Context(), "secret")); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Fatalf("got %v", err)
		}
	}
	if more, streams := calls.Of(pb.Auth_Authenticate_FullMethodName)-logins, calls.Of(pb.Watch_Watch_FullMethodName); more > 0 || streams > 1 {
		t.Errorf("they took %d logins and %d streams", more, streams)
	}
}
