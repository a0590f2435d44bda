package watch

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

func TestAWatchResumesAfterFailuresThatAreReportedOnce(t *testing.T) {
	play(t, func(s *script) {
		ch := s.watch("key")
		first := s.put("key")
		s.change(func() { s.next = []member{{dialErr: errReset}, {dialErr: rpctypes.ErrGRPCNoLeader}} })
		s.reset()
		missed := s.put("key")
		s.wait(time.Second)
		s.expect(ch, first, missed, s.put("key"))
		s.expectOpen(3)
		s.expectReports(event.StreamInterrupted, event.StreamResumed)
	})
}

func TestASlowReaderGetsEveryEventAndThenTheError(t *testing.T) {
	play(t, func(s *script) {
		slow, prompt := s.watch("key"), s.watch("key")
		for range 10 {
			s.expect(prompt, s.put("key"))
		}
		s.stream(0).Break(rpctypes.ErrGRPCCorrupt)
		s.wait(time.Minute)

		all, open := read(slow)
		if open || len(all) != 11 || !errors.Is(all[10].Err(), rpctypes.ErrCorrupt) {
			s.t.Fatalf("got %+v (open: %t), want 10 events and ErrCorrupt", all, open)
		}
		for i, resp := range all[:10] {
			if got := resp.Events[0].Kv.ModRevision; got != int64(i+2) {
				s.t.Errorf("response %d has revision %d", i, got)
			}
		}
	})
}

func TestAnUnreadWatchEndsWithItsContextItsWatcherOrItsClient(t *testing.T) {
	for _, how := range []string{"context", "watcher", "client"} {
		t.Run(how, func(t *testing.T) {
			play(t, func(s *script) {
				ctx, cancel := context.WithCancel(s.t.Context())
				defer cancel()
				ch := s.Watch(ctx, "key")
				for range 3 {
					s.put("key")
				}
				map[string]func(){"context": cancel, "watcher": func() { _ = s.Close() }, "client": s.closeClient}[how]()
				if all, open := read(ch); open || len(all) != 1 {
					s.t.Errorf("got %+v (open: %t), want only what the channel held", all, open)
				}
				s.expectOpen()
			})
		})
	}
}

func TestAQuietWatchResumesOnlyFromProgressThatIsTrusted(t *testing.T) {
	for _, old := range []bool{false, true} {
		play(t, func(s *script) {
			s.usual.old = old
			ch := s.watch("key")
			s.compactPast()
			s.wait(5 * time.Second)
			// Even the revision just past the reply may be the oldest one left.
			last := s.put("other")
			s.change(func() { s.compacted = last })
			s.reset()
			s.wait(time.Second)
			if !old {
				s.expect(ch, s.put("key"))
			} else if err := s.expectEnd(ch); !errors.Is(err, rpctypes.ErrCompacted) {
				s.t.Errorf("got %v, want ErrCompacted", err)
			}
		})
	}
}

func TestCreatesDoNotWaitForEachOther(t *testing.T) {
	play(t, func(s *script) {
		began := time.Now()
		all := s.watchMany(2500, "key")
		if took := time.Since(began); took > 5*s.roundTrip {
			s.t.Errorf("opening took %v", took)
		}
		s.reset()
		missed := s.put("key")
		s.wait(6 * s.roundTrip)
		for _, ch := range all {
			s.expect(ch, missed)
		}
	})
}

func TestBehindAProxyThatKeepsBreakingEveryWatchGetsItsTurn(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		all := s.watchMany(100, "key")
		s.wait(3 * time.Second)
		s.change(func() { s.roundTrip = 100 * time.Millisecond })
		s.reset()
		missed := s.put("key")
		var late clientv3.WatchChan
		var opened sync.WaitGroup
		opened.Go(func() { late = s.Watch(s.t.Context(), "key", clientv3.WithRev(missed)) })
		for range 100 { // after which the chance that one has never had its turn is below 1 in 10⁸
			s.wait(2500 * time.Millisecond) // over 20 creates
			s.reset()
		}
		for _, ch := range all {
			s.expect(ch, missed)
		}
		opened.Wait()
		s.expect(late, missed)
	})
}

func TestAProxyIsAskedForNoRevisionThatTheWatchDoesNotNeed(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		s.watchMany(2, "key")
		last := s.put("key")
		s.reset()
		s.wait(time.Minute)
		s.change(func() {
			requests := s.streams[1].requests[1:] // after the ping
			if len(requests) != 2 {
				s.t.Errorf("got %v, want two creates", requests)
			}
			for _, req := range requests {
				if req.GetCreateRequest().GetStartRevision() != last+1 {
					s.t.Errorf("got %v, want a create at %d", req, last+1)
				}
			}
		})
	})
}

func TestAServerThatNamesNoMemberIsSentNoWatchID(t *testing.T) {
	play(t, func(s *script) {
		s.usual.kine = true
		first, second := s.watch("first"), s.watch("second")
		s.reset()
		missed := s.put("first")
		s.wait(10 * time.Second)
		s.expect(first, missed)
		s.expect(second, s.put("second"))
	})
}

func TestAWatchFromNowTakesItsStartFromProgressIfTheServerGaveNone(t *testing.T) {
	play(t, func(s *script) {
		s.usual = member{kine: true, hidesStart: true}
		ch := s.watch("key")
		_ = s.RequestProgress(s.t.Context())
		s.wait(time.Second)
		read(ch)
		s.reset()
		missed := s.put("key")
		s.wait(time.Second)
		s.expect(ch, missed)
	})
}

func TestRequestProgressWaitsForAStreamAndIsAnsweredOnce(t *testing.T) {
	play(t, func(s *script) {
		all := s.watchMany(2, "key")
		s.change(func() { s.usual.dialErr = errReset })
		s.reset()
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Second)
		defer cancel()
		if err := s.RequestProgress(ctx); !errors.Is(err, context.DeadlineExceeded) {
			s.t.Errorf("with no stream, got %v", err)
		}

		s.change(func() { s.usual.dialErr = nil })
		if err := s.RequestProgress(s.t.Context()); err != nil {
			s.t.Error(err)
		}
		for _, d := range []time.Duration{2 * tickInterval, time.Minute} {
			s.wait(d)
			for _, ch := range all {
				got, _ := read(ch)
				if d < time.Minute && (len(got) != 1 || !got[0].IsProgressNotify()) || d == time.Minute && len(got) > 0 {
					s.t.Errorf("after %v, got %+v", d, got)
				}
			}
		}

		_ = s.Close()
		if err := s.RequestProgress(s.t.Context()); !errors.Is(err, errclass.ErrWatcherClosed) {
			s.t.Errorf("after Close, got %v", err)
		}
	})
}

func TestAProgressRequestThatTheServerIgnoresIsRepeated(t *testing.T) {
	play(t, func(s *script) {
		ch := s.watch("key")
		s.change(func() { s.streams[0].ignoresProgress = true })
		_ = s.RequestProgress(s.t.Context())
		s.wait(time.Second)
		s.change(func() { s.streams[0].ignoresProgress = false })
		s.wait(tickInterval)
		if got, _ := read(ch); len(got) != 1 || !got[0].IsProgressNotify() {
			s.t.Errorf("got %+v, want one progress response", got)
		}
	})
}

func TestWatchesThatTimeOutOnASilentStreamAreNotKept(t *testing.T) {
	play(t, func(s *script) {
		ch := s.watch("key")
		s.change(func() { s.streams[0].frozen = true })
		for range 3 * maxCreates {
			ctx, cancel := context.WithTimeout(s.t.Context(), time.Millisecond)
			s.Watch(ctx, "other")
			cancel()
		}
		g := s.Watcher.(*watcher).groupFor(s.t.Context())
		g.Update(func() {
			if session := g.primary().session; len(session.queue) > 10 || len(session.creating) > maxCreates {
				s.t.Errorf("%d are queued and %d sent", len(session.queue), len(session.creating))
			}
		})

		s.change(func() { s.streams[0].frozen = false })
		s.wait(time.Second)
		s.expect(ch, s.put("key"))
		s.change(func() {
			if n := len(s.streams[0].watchers); n != 1 {
				s.t.Errorf("the server has %d watchers, want 1", n)
			}
		})
	})
}

func TestAnOversizedCatchUpComesInFragments(t *testing.T) {
	for _, proxy := range []bool{false, true} {
		play(t, func(s *script) {
			s.usual = member{maxEvents: 2, proxy: proxy}
			busy, quiet := s.watch("busy"), s.watch("quiet")
			s.reset()
			missed := []int64{s.put("busy"), s.put("busy"), s.put("busy"), s.put("busy"), s.put("busy")}
			s.wait(5 * time.Second)
			if !proxy {
				s.expect(busy, missed...)
				s.expect(quiet, s.put("quiet"))
			} else if err := s.expectEnd(busy); status.Code(err) != codes.ResourceExhausted {
				s.t.Errorf("where there are no fragments, got %v", err)
			}
		})
	}
}

// A server takes minutes to cut one large delete into fragments.
func TestFragmentsAreAskedForOnlyAfterAResponseWasTooLarge(t *testing.T) {
	play(t, func(s *script) {
		expectFragments := func(want bool) {
			s.t.Helper()
			s.wait(time.Minute)
			s.do(func() {
				if got := s.streams[len(s.streams)-1].watchers[0].req.Fragment; got != want {
					s.t.Errorf("stream %d asks for fragments: %t", len(s.streams)-1, got)
				}
			})
		}
		s.watch("key")
		expectFragments(false)
		s.stream(0).Break(errOversized)
		expectFragments(true)
		s.reset()
		expectFragments(false)

		s.stream(2).Break(status.Error(codes.ResourceExhausted, "a gateway's quota"))
		expectFragments(false)
	})
}

func TestAWatchThatRequiresALeaderEndsOnlyIfNoneComes(t *testing.T) {
	for _, elected := range []bool{true, false} {
		play(t, func(s *script) {
			ch := s.Watch(clientv3.WithRequireLeader(s.t.Context()), "key")
			s.change(func() { s.usual.dialErr = rpctypes.ErrGRPCNoLeader })
			s.reset()
			s.wait(2 * time.Second)
			s.expect(ch)
			if elected {
				s.change(func() { s.usual.dialErr = nil })
			}
			s.wait(2 * time.Second)
			if elected {
				s.expect(ch, s.put("key"))
			} else if err := s.expectEnd(ch); !errors.Is(err, rpctypes.ErrNoLeader) {
				s.t.Errorf("got %v, want ErrNoLeader", err)
			}
		})
	}
}

func TestAWatchThatRequiresALeaderIsLeftToItsServer(t *testing.T) {
	play(t, func(s *script) {
		ch := s.Watch(clientv3.WithRequireLeader(s.t.Context()), "key")
		s.change(func() { s.usual.dialErr = rpctypes.ErrGRPCNoLeader })
		s.notify(0, stream.ErrMove)
		s.wait(time.Minute)
		s.expect(ch)

		s.stream(0).Break(rpctypes.ErrGRPCNoLeader)
		s.wait(time.Second)
		if err := s.expectEnd(ch); !errors.Is(err, rpctypes.ErrNoLeader) {
			s.t.Errorf("got %v, want ErrNoLeader", err)
		}
	})
}

func TestAWatchThatRequiresALeaderOutlivesAShortSilence(t *testing.T) {
	play(t, func(s *script) {
		ch := s.Watch(clientv3.WithRequireLeader(s.t.Context()), "key")
		s.change(func() { s.usual.dialErr = rpctypes.ErrGRPCNoLeader })
		s.notify(0, stream.ErrSilent)
		s.wait(time.Second)
		s.expect(ch, s.put("key"))
		s.wait(time.Minute)
		s.expect(ch, s.put("key"))
	})
}

func TestRequestsThatWereIgnoredLongAgoDoNotHoldUpAReadersProgress(t *testing.T) {
	play(t, func(s *script) {
		ch := s.watch("key")
		s.change(func() { s.streams[0].ignoresProgress = true })
		s.wait(time.Hour)
		s.change(func() { s.streams[0].ignoresProgress = false })
		_ = s.RequestProgress(s.t.Context())
		s.wait(10 * s.roundTrip)
		if got, _ := read(ch); len(got) != 1 || !got[0].IsProgressNotify() {
			s.t.Errorf("got %+v, want one progress response", got)
		}
	})
}
