package watches

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestAStaleTokenIsRenewedUnseen(t *testing.T) {
	kit.SkipBehindProxy(t, "watches with the token that its own stream opened with")
	t.Parallel()
	for name, stale := range kit.StaleTokens {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, stale.Config)
			cfg := c.ClientConfig()
			calls := kit.CountCalls(&cfg)
			cli := subject.Start(t, cfg)
			var watches []clientv3.WatchChan
			for i := range 200 {
				if i == 100 {
					stale.Spoil(t, c)
				}
				watches = append(watches, cli.Watch(t.Context(), "key"))
			}

			kit.Put(t, c, "key", "value")
			for _, watch := range watches {
				kit.ExpectEvent(t, watch, "value")
			}
			if n := calls.Of(pb.Auth_Authenticate_FullMethodName); n > 10 {
				t.Errorf("200 watches took %d logins", n)
			}
			kit.Eventually(t, oneWatchStream(c))
		})
	}
}

func oneWatchStream(c *cluster.Fixture) func() error {
	return func() error {
		if n := c.MetricSum("etcd_debugging_mvcc_watch_stream_total"); n != 1 {
			return fmt.Errorf("the servers have %v watch streams, want 1", n)
		}
		return nil
	}
}

func TestAStaleTokenNeverCostsARunningWatch(t *testing.T) {
	kit.SkipBehindProxy(t, "watches with the token that its own stream opened with")
	t.Parallel()
	ownStream := grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		return streamer(ctx, desc, cc, method, opts...)
	})
	ownUnary := grpc.WithUnaryInterceptor(kit.PassThrough)
	for name, tc := range map[string]struct {
		fixedToken, renewable bool
		opts                  []grpc.DialOption
	}{
		"fixed token":            {fixedToken: true},
		"own stream interceptor": {renewable: true, opts: []grpc.DialOption{ownStream}},
		"own unary interceptor":  {renewable: true, opts: []grpc.DialOption{ownUnary}},
		"both":                   {renewable: true, opts: []grpc.DialOption{ownStream, ownUnary}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Auth: true, JWT: true})
			cfg := c.AddUser("user", "password", "key", cluster.Read)
			cfg.DialOptions = append(cfg.DialOptions, tc.opts...)
			if tc.fixedToken {
				login, err := c.Admin().Authenticate(kit.Bounded(t), cfg.Username, cfg.Password)
				kit.Check(t, err)
				cfg.Username, cfg.Password, cfg.Token = "", "", login.Token
			}
			cli := subject.Start(t, cfg)
			running := cli.Watch(t.Context(), "key")
			c.AddUser("new", "password", "x", cluster.Read)

			second := cli.Watch(t.Context(), "key")
			kit.Put(t, c, "key", "value")
			kit.ExpectEvent(t, running, "value")
			if tc.renewable {
				kit.ExpectEvent(t, second, "value")
			} else if err := kit.ExpectEnd(t, second); etcdx.Classify(err) != etcdx.ClassStaleToken && c.AtLeast(3, 5, 0) {
				t.Errorf("the second watch ended with %v", err)
			}
		})
	}
}

func TestAFailedLoginEndsOnlyTheWatchThatNeededIt(t *testing.T) {
	kit.SkipBehindProxy(t, "watches with the token that its own stream opened with")
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	cli := subject.Start(t, c.AddUser("user", "old", "key", cluster.Read))
	running := cli.Watch(t.Context(), "key")
	_, err := c.Admin().UserChangePassword(kit.Bounded(t), "user", "new")
	kit.Check(t, err)

	if err := kit.ExpectEnd(t, cli.Watch(t.Context(), "key")); !errors.Is(err, rpctypes.ErrAuthFailed) {
		t.Errorf("the new watch ended with %v, want ErrAuthFailed", err)
	}
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, running, "value")

	kit.EachFront(c, (*proxy.Proxy).Reset)
	if err := kit.ExpectEnd(t, running); !errors.Is(err, rpctypes.ErrAuthFailed) {
		t.Errorf("on reconnecting, the old watch ended with %v, want ErrAuthFailed", err)
	}
}

func TestRealFailuresEndAWatchAndNoOther(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	cfg := c.AddUser("user", "password", "key", cluster.Read)
	cfg.MaxCallRecvMsgSize = 1 << 10
	cli := subject.Start(t, cfg)
	old := kit.Put(t, c, "key", "old")
	_, err := c.Admin().Compact(kit.Bounded(t), kit.Put(t, c, "key", "new"))
	kit.Check(t, err)
	bystander := cli.Watch(t.Context(), "key")

	if err := kit.ExpectEnd(t, cli.Watch(t.Context(), "secret")); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("a forbidden watch ended with %v", err)
	}
	compacted, _ := kit.Next(t, cli.Watch(t.Context(), "key", clientv3.WithRev(old)))
	if !errors.Is(compacted.Err(), rpctypes.ErrCompacted) || compacted.CompactRevision != old+1 {
		t.Errorf("a compacted watch got %+v", compacted)
	}
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, bystander, "value")

	kit.Put(t, c, "key", strings.Repeat("x", 2<<10))
	if err := kit.ExpectEnd(t, bystander); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("an event above MaxCallRecvMsgSize gave %v, want gRPC's own error", err)
	}
}

func TestAQuietWatchSurvivesCompaction(t *testing.T) {
	cluster.Long(t)
	kit.SkipBehindProxy(t, "ignores progress requests")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cfg := c.ClientConfig()
		if cfg.Username != "" {
			cfg = c.AddUser("user", "password", "quiet", cluster.Read) // it needs no more than that
		}
		watch := subject.Start(t, cfg).Watch(t.Context(), "quiet")
		kit.Put(t, c, "busy", "1")
		kit.Put(t, c, "busy", "2")
		rev := kit.Put(t, c, "busy", "3")
		time.Sleep(10 * time.Second) // the lag that is promised
		_, err := c.Admin().Compact(kit.Bounded(t), kit.Put(t, c, "busy", "4"))
		kit.Check(t, err)

		kit.EachFront(c, (*proxy.Proxy).Reset)
		kit.Put(t, c, "quiet", "value")
		if !c.AtLeast(3, 4, 25) {
			// This server's progress replies can overtake events.
			if err := kit.ExpectEnd(t, watch); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Errorf("got %v, want ErrCompacted", err)
			}
			return
		}
		if got := kit.ExpectEvent(t, watch, "value").Events[0].Kv.ModRevision; got != rev+2 {
			t.Errorf("got revision %d, want %d", got, rev+2)
		}
	})
}

func TestReadersSeeTheResponsesThatTheyAskedFor(t *testing.T) {
	kit.SkipBehindProxy(t, "ignores progress requests")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		watch := cli.Watch(t.Context(), "key", clientv3.WithCreatedNotify())
		if resp, _ := kit.Next(t, watch); !resp.Created {
			t.Fatalf("got %+v, want the created response", resp)
		}
		expectProgress := func(rev int64) {
			t.Helper()
			kit.Check(t, cli.RequestProgress(t.Context()))
			if resp, _ := kit.Next(t, watch); !resp.IsProgressNotify() || resp.Header.Revision != rev {
				t.Fatalf("got %+v, want progress at revision %d", resp, rev)
			}
		}
		expectProgress(kit.Put(t, c, "other", ""))
		rev := kit.Put(t, c, "key", "first")
		kit.ExpectEvent(t, watch, "first")

		// The watch resumes in a store that stands still.
		kit.EachFront(c, (*proxy.Proxy).Reset)
		expectProgress(rev)
		expectProgress(rev)
		kit.Put(t, c, "key", "second")
		kit.ExpectEvent(t, watch, "second")
	})
}

func TestAReconnectReplaysNothing(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		kit.Put(t, c, "key", "before the watch")
		watch := subject.Start(t, c.ClientConfig()).Watch(t.Context(), "key")
		kit.EachFront(c, (*proxy.Proxy).Reset)
		kit.Put(t, c, "key", "after")
		kit.ExpectEvent(t, watch, "after")
	})
}

func TestABusyReaderGetsEveryEventAndTheFinalError(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cfg := c.ClientConfig()
		kit.TapStreams(&cfg, pb.Watch_Watch_FullMethodName, func(s grpc.ClientStream, m any) error {
			err := s.RecvMsg(m)
			if events := m.(*pb.WatchResponse).Events; len(events) > 0 && string(events[0].Kv.Value) == "fatal" {
				return rpctypes.ErrGRPCCorrupt
			}
			return err
		})
		cli := subject.Start(t, cfg)
		busy, prompt := cli.Watch(t.Context(), "key"), cli.Watch(t.Context(), "key")
		for i := range 20 {
			kit.Put(t, c, "key", strconv.Itoa(i))
			kit.ExpectEvent(t, prompt, strconv.Itoa(i))
		}
		kit.Put(t, c, "key", "fatal")
		kit.Next(t, prompt)
		time.Sleep(time.Second) // the reader is busy for longer than clientv3 waits

		for i := range 20 {
			kit.ExpectEvent(t, busy, strconv.Itoa(i))
		}
		if err := kit.ExpectEnd(t, busy); !errors.Is(err, rpctypes.ErrCorrupt) {
			t.Errorf("got %v, want ErrCorrupt", err)
		}
	})
}

// On a busy stream the server sends a confirmation ahead of a progress reply
// that was queued before it. The tap makes that order certain.
func TestAnEarlyProgressReplySkipsNoEvent(t *testing.T) {
	kit.SkipBehindProxy(t, "ignores progress requests")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		const (
			holdReply = iota
			awaitCreated
			releaseReply
			breakStream
			done
		)
		var step atomic.Int32
		var reply *pb.WatchResponse
		held := make(chan struct{})
		cfg := c.ClientConfig()
		kit.TapStreams(&cfg, pb.Watch_Watch_FullMethodName, func(s grpc.ClientStream, m any) error {
			resp := m.(*pb.WatchResponse)
			switch {
			case step.CompareAndSwap(releaseReply, breakStream):
				proto.Merge(resp, reply)
				return nil
			case step.CompareAndSwap(breakStream, done):
				time.Sleep(200 * time.Millisecond) // for the reply to sink in
				return status.Error(codes.Unavailable, "the connection broke")
			}
			err := s.RecvMsg(resp)
			if resp.WatchId == clientv3.InvalidWatchID && !resp.Created && step.CompareAndSwap(holdReply, awaitCreated) {
				reply = proto.CloneOf(resp)
				close(held)
				err = s.RecvMsg(resp)
			}
			if resp.Created {
				step.CompareAndSwap(awaitCreated, releaseReply)
			}
			return err
		})
		cli := subject.Start(t, cfg)
		old := kit.Put(t, c, "key", "history")
		kit.Put(t, c, "other", "")
		cli.Watch(t.Context(), "other")
		kit.Check(t, cli.RequestProgress(t.Context()))
		kit.Next(t, held)

		watch := cli.Watch(t.Context(), "key", clientv3.WithRev(old))
		kit.ExpectEvent(t, watch, "history")
		if step.Load() != done {
			t.Error("the stream never broke")
		}
	})
}

func TestAWatchWhoseContextHasEndedIsClosed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cli := subject.Start(t, c.ClientConfig())
	ctx, cancel := context.WithCancel(t.Context())
	bystander, running := cli.Watch(t.Context(), "key"), cli.Watch(ctx, "key")
	cancel()

	select {
	case resp, ok := <-cli.Watch(ctx, "key"):
		if ok {
			t.Errorf("got %+v", resp)
		}
	default:
		t.Error("the channel is open")
	}
	if resp, ok := kit.Next(t, running); ok {
		t.Errorf("the running watch got %+v", resp)
	}
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, bystander, "value")
	if c.GRPCProxy == nil {
		kit.Eventually(t, func() error {
			if n := c.MetricSum("etcd_debugging_mvcc_watcher_total"); n != 1 {
				return fmt.Errorf("the server has %v watchers, want 1", n)
			}
			return nil
		})
	}
}

// A member that has not applied a login yet refuses its token.
func TestANewTokenThatIsRefusedOnceEndsNoWatch(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	var refusals atomic.Int32
	cfg := c.ClientConfig()
	kit.TapStreams(&cfg, pb.Watch_Watch_FullMethodName, func(s grpc.ClientStream, m any) error {
		err := s.RecvMsg(m)
		if resp := m.(*pb.WatchResponse); resp.Created && refusals.Add(-1) >= 0 {
			resp.WatchId, resp.Canceled, resp.CancelReason = clientv3.InvalidWatchID, true, rpctypes.ErrGRPCInvalidAuthToken.Error()
		}
		return err
	})
	cli := subject.Start(t, cfg)
	theirs := clientv3.NewWatcher(cli)
	defer func() { _ = theirs.Close() }()

	refusals.Store(1000)
	if err := kit.ExpectEnd(t, theirs.Watch(t.Context(), "key")); etcdx.Classify(err) != etcdx.ClassStaleToken {
		t.Errorf("a refusal that lasts gave %v", err)
	}
	for i, watcher := range []clientv3.Watcher{cli, theirs} {
		refusals.Store(1)
		key := strconv.Itoa(i)
		// Its own metadata gives the watch a new stream.
		watch := watcher.Watch(metadata.AppendToOutgoingContext(t.Context(), "watch", key), key)
		kit.Put(t, c, key, "value")
		kit.ExpectEvent(t, watch, "value")
	}
}

func TestARefusalThatKeepsComingBackIsNoTightLoop(t *testing.T) {
	t.Parallel()
	for name, refusal := range map[string]error{
		"stale token": rpctypes.ErrGRPCInvalidAuthToken,
		"overloaded":  rpctypes.ErrGRPCRequestTooManyRequests,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Auth: true})
			cfg := c.ClientConfig()
			calls := kit.CountCalls(&cfg)
			kit.TapStreams(&cfg, pb.Watch_Watch_FullMethodName, func(s grpc.ClientStream, m any) error {
				err := s.RecvMsg(m)
				if resp := m.(*pb.WatchResponse); resp.Created {
					resp.WatchId, resp.Canceled, resp.CancelReason = clientv3.InvalidWatchID, true, refusal.Error()
				}
				return err
			})
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			defer cancel()
			subject.Start(t, cfg).Watch(ctx, "key")
			if n := calls.Of(pb.Watch_Watch_FullMethodName); n < 2 || n > 15 {
				t.Errorf("%d streams were opened in 3 s, want a few", n)
			}
		})
	}
}
