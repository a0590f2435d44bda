package etcdx

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A leaseScript plays the server for a keeper, on synctest's clock.
type leaseScript struct {
	*keeper
	t     *testing.T
	start time.Time
	logs  *observer.ObservedLogs
	// answer decides on each renewal. Streams are numbered from 0, and answer in
	// order, so a delay holds up what follows.
	answer func(r scriptedRenewal) scriptedAnswer

	mu        sync.Mutex
	streams   []*scriptedStream
	seen      []scriptedRenewal
	forgotten int
}

type scriptedRenewal struct {
	stream int
	id     clientv3.LeaseID
	at     time.Duration // since the start
}

type scriptedAnswer struct {
	after time.Duration
	ttl   int64
	err   error
}

const never = time.Hour

func scriptLeases(t *testing.T, answer func(scriptedRenewal) scriptedAnswer, test func(*leaseScript)) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.DebugLevel)
		s := &leaseScript{t: t, start: time.Now(), logs: logs, answer: answer}
		s.keeper = newKeeper(context.Background(), &keeperEnv{
			open:       s.openScripted,
			needsLogin: func(err error) bool { return Classify(err) == ClassStaleToken },
			forgetToken: func(time.Time) {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.forgotten++
			},
			logger:    func() *zap.Logger { return zap.New(core) },
			book:      new(leaseBook),
			firstWait: 5 * time.Second,
		}, false)
		defer s.book.awaitStreams(closeWait)
		defer s.halt()
		test(s)
	})
}

type scriptedStream struct {
	grpc.ClientStream
	ctx      context.Context
	script   *leaseScript
	number   int
	requests chan scriptedRenewal
	ended    error // guarded by script.mu
}

func (s *leaseScript) openScripted(ctx context.Context) (pb.Lease_LeaseKeepAliveClient, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := &scriptedStream{ctx: ctx, script: s, number: len(s.streams), requests: make(chan scriptedRenewal, 1<<14)}
	s.streams = append(s.streams, stream)
	return stream, nil
}

func (s *scriptedStream) Send(req *pb.LeaseKeepAliveRequest) error {
	r := scriptedRenewal{stream: s.number, id: clientv3.LeaseID(req.ID), at: time.Since(s.script.start)}
	s.script.mu.Lock()
	s.script.seen = append(s.script.seen, r)
	s.script.mu.Unlock()
	s.requests <- r
	return nil
}

func (s *scriptedStream) CloseSend() error {
	close(s.requests)
	return nil
}

func (s *scriptedStream) Recv() (resp *pb.LeaseKeepAliveResponse, err error) {
	defer func() {
		s.script.mu.Lock()
		defer s.script.mu.Unlock()
		s.ended = err
	}()
	select {
	case r, ok := <-s.requests:
		if !ok {
			return nil, io.EOF
		}
		answer := s.script.answer(r)
		if sleep(s.ctx, answer.after) {
			return &pb.LeaseKeepAliveResponse{ID: int64(r.id), TTL: answer.ttl}, answer.err
		}
	case <-s.ctx.Done():
	}
	return nil, status.FromContextError(s.ctx.Err()).Err()
}

// A heldLease is a listener that reads its channel to the end.
type heldLease struct {
	slot   *causeSlot
	cancel context.CancelFunc
	closed chan time.Duration
}

func (s *leaseScript) hold(ctx context.Context, id clientv3.LeaseID) *heldLease {
	h := &heldLease{closed: make(chan time.Duration, 1)}
	ctx, h.cancel = context.WithCancel(ctx)
	ctx, h.slot = withCauseSlot(ctx)
	ch, err := s.listen(ctx, id, 16)
	if err != nil {
		s.t.Fatal(err)
	}
	go func() {
		for range ch {
		}
		h.closed <- time.Since(s.start)
	}()
	return h
}

func (s *leaseScript) runFor(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (s *leaseScript) expectHeld(leases ...*heldLease) {
	s.t.Helper()
	for i, h := range leases {
		if len(h.closed) > 0 {
			s.t.Fatalf("lease %d was closed at %v: %v", i, <-h.closed, h.slot.get())
		}
	}
}

func (s *leaseScript) expectClosed(h *heldLease, from, to time.Duration, causes ...error) {
	s.t.Helper()
	if at := <-h.closed; at < from || at > to {
		s.t.Errorf("the channel closed at %v, want from %v to %v", at, from, to)
	}
	for _, want := range causes {
		if !errors.Is(h.slot.get(), want) {
			s.t.Errorf("the cause is %v, want %v", h.slot.get(), want)
		}
	}
}

func (s *leaseScript) renewalsSeen() []scriptedRenewal {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.seen)
}

// endings returns how each stream ended, with nil for those that are open.
func (s *leaseScript) endings() (errs []error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, stream := range s.streams {
		errs = append(errs, stream.ended)
	}
	return errs
}

func promptly(ttl int64) func(scriptedRenewal) scriptedAnswer {
	return func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{ttl: ttl} }
}

func TestALeaseIsRenewedAtOnceAndThenAtAThirdOfItsTTL(t *testing.T) {
	scriptLeases(t, promptly(30), func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(35 * time.Second)
		s.expectHeld(h)
		seen := s.renewalsSeen()
		if len(seen) != 4 || seen[0].at != 0 {
			s.t.Fatalf("got the renewals %v", seen)
		}
		for i := 1; i < len(seen); i++ {
			if gap := seen[i].at - seen[i-1].at; gap < 10*time.Second || gap > 11*time.Second || seen[i].stream != 0 {
				s.t.Errorf("got the renewals %v", seen)
			}
		}
	})
}

func TestTheTTLCountsFromWhenTheRenewalWasSent(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.at > 0 {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{after: 800 * time.Millisecond, ttl: 5}
	}, func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), 4800*time.Millisecond, 5*time.Second-1, ErrLeaseUncertain)
	})
}

func TestTheFirstRenewalIsAwaitedNoLongerThanTheGrantLasts(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: never} }, func(s *leaseScript) {
		s.book.note(1, expiry(s.start, 3))
		s.book.note(2, expiry(s.start, 60))
		s.runFor(time.Second)
		short, long, foreign := s.hold(s.t.Context(), 1), s.hold(s.t.Context(), 2), s.hold(s.t.Context(), 3)
		s.expectClosed(short, 2800*time.Millisecond, 3*time.Second-1, ErrLeaseUncertain)
		for _, h := range []*heldLease{long, foreign} {
			s.expectClosed(h, 6*time.Second, 6*time.Second, ErrLeaseUncertain)
		}
	})
}

func TestALapsedLeaseGetsNoOpenChannelUnlessItIsRenewed(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.id == 1 {
			return scriptedAnswer{after: 800 * time.Millisecond, ttl: 60}
		}
		return scriptedAnswer{after: never}
	}, func(s *leaseScript) {
		s.book.note(1, expiry(s.start, 3))
		s.book.note(2, expiry(s.start, 3))
		s.runFor(time.Minute)
		for id := range clientv3.LeaseID(200) { // enough for a sweep
			s.book.note(100+id, time.Now())
		}
		// The loss of lease 2 is remembered too.
		for _, id := range []clientv3.LeaseID{1, 2, 2} {
			began := time.Now()
			ch, err := s.listen(s.t.Context(), id, 1)
			select {
			case _, renewed := <-ch:
				if took := time.Since(began); err != nil || renewed != (id == 1) || took > lapsedWait {
					s.t.Errorf("lease %d: got %v after %v, renewed: %t", id, err, took, renewed)
				}
			default:
				s.t.Errorf("lease %d has an open channel and no renewal", id)
			}
		}
	})
}

func TestALeaseThatIsTakenUpAgainKeepsItsDeadline(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.at > 0 {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 3}
	}, func(s *leaseScript) {
		first := s.hold(s.t.Context(), 1)
		s.runFor(500 * time.Millisecond)
		first.cancel()
		s.runFor(time.Second)
		s.expectClosed(s.hold(s.t.Context(), 1), 2800*time.Millisecond, 3*time.Second-1, ErrLeaseUncertain)
	})
}

func TestAnAbandonedFirstWaitDoesNotShortenALease(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: 800 * time.Millisecond, ttl: 60} }, func(s *leaseScript) {
		s.book.note(1, expiry(s.start, 60))
		s.hold(s.t.Context(), 1).cancel()
		s.runFor(4500 * time.Millisecond)
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestBackingOffDoesNotSleepThroughALeasesLastChance(t *testing.T) {
	for range 50 { // the pauses are random
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			if r.at > 0 && r.at < 4300*time.Millisecond {
				return scriptedAnswer{err: status.Error(codes.Unavailable, "no healthy upstream")}
			}
			return scriptedAnswer{ttl: 5}
		}, func(s *leaseScript) {
			h := s.hold(s.t.Context(), 1)
			s.runFor(10 * time.Second)
			s.expectHeld(h)
		})
	}
}

func TestAStreamOpenedAfterTheElectionTakesOver(t *testing.T) {
	// The leader freezes at each point of the cycle in turn. What is sent before
	// the next one is elected, 2.5 s later, hangs.
	for frozen := 100 * time.Millisecond; frozen < 4*time.Second; frozen += 100 * time.Millisecond {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			if r.at >= frozen && r.at < frozen+2500*time.Millisecond {
				return scriptedAnswer{after: 7 * time.Second, err: rpctypes.ErrGRPCTimeout}
			}
			return scriptedAnswer{ttl: 5}
		}, func(s *leaseScript) {
			a, b := s.hold(s.t.Context(), 1), s.hold(s.t.Context(), 2)
			s.runFor(30 * time.Second)
			s.expectHeld(a, b)
			if open := slices.DeleteFunc(s.endings(), func(err error) bool { return err != nil }); len(open) != 1 {
				s.t.Errorf("%d streams are open, want 1", len(open))
			}
		})
	}
}

func TestASlowStreamIsNeverGivenUp(t *testing.T) {
	for roundTrip, maxStreams := range map[time.Duration]int{800 * time.Millisecond: 1, 2 * time.Second: 12} {
		scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: roundTrip, ttl: 5} }, func(s *leaseScript) {
			h := s.hold(s.t.Context(), 1)
			s.runFor(time.Minute)
			s.expectHeld(h)
			if endings := s.endings(); endings[0] != nil || len(endings) > maxStreams {
				s.t.Errorf("with a round trip of %v, the streams ended so: %v", roundTrip, endings)
			}
		})
	}
}

func TestABurstOfRenewalsIsNotTakenForAStuckStream(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: 300 * time.Microsecond, ttl: 15} }, func(s *leaseScript) {
		var channels []<-chan *clientv3.LeaseKeepAliveResponse
		for id := range clientv3.LeaseID(10000) {
			ch, _ := s.listen(context.Background(), id+1, 16)
			channels = append(channels, ch)
		}
		s.runFor(9 * time.Second)
		if i := slices.IndexFunc(channels, func(ch <-chan *clientv3.LeaseKeepAliveResponse) bool { return len(ch) != 2 }); i >= 0 {
			s.t.Errorf("lease %d was renewed %d times, want 2", i, len(channels[i]))
		}
		if n := len(s.endings()); n != 1 {
			s.t.Errorf("they took %d streams", n)
		}
	})
}

func TestOneLeaseEndsAlone(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.at > 0 && r.id == 2:
			return scriptedAnswer{ttl: 0}
		case r.at > 0 && r.id%2 == 0:
			return scriptedAnswer{err: rpctypes.ErrGRPCPermissionDenied}
		}
		return scriptedAnswer{ttl: 5}
	}, func(s *leaseScript) {
		var held []*heldLease
		for id := range clientv3.LeaseID(100) {
			held = append(held, s.hold(s.t.Context(), id+1))
		}
		s.runFor(20 * time.Second)
		for i, h := range held {
			switch id := i + 1; {
			case id == 2:
				s.expectClosed(h, 0, 2*time.Second, rpctypes.ErrLeaseNotFound)
			case id%2 == 0:
				s.expectClosed(h, 0, 2*time.Second, rpctypes.ErrPermissionDenied)
			default:
				s.expectHeld(h)
			}
		}
	})
}

func TestAStaleTokenCallsForALoginAndANewStream(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.stream == 0 && r.at > 0 {
			return scriptedAnswer{err: rpctypes.ErrGRPCInvalidAuthToken}
		}
		return scriptedAnswer{ttl: 5}
	}, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(20 * time.Second)
		s.expectHeld(h)
		if streams := len(s.endings()); streams != 2 || s.forgotten != 1 {
			s.t.Errorf("it took %d streams and %d logins, want 2 and 1", streams, s.forgotten)
		}
	})
}

func TestRetryingBacksOffAndNeverOutlastsTheLease(t *testing.T) {
	for _, failure := range []error{rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCAuthFailed, status.Error(codes.Unavailable, "reset")} {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			if r.at > 0 {
				return scriptedAnswer{err: failure}
			}
			return scriptedAnswer{ttl: 15}
		}, func(s *leaseScript) {
			s.expectClosed(s.hold(s.t.Context(), 1), 14*time.Second, 15*time.Second-1, ErrLeaseUncertain, rpctypes.Error(failure))
			s.runFor(time.Minute)
			if n := len(s.endings()); n < 5 || n > 80 {
				s.t.Errorf("10 s of %v took %d streams", failure, n)
			}
			if n := s.logs.Len(); n != 2 {
				s.t.Errorf("%d lines were logged, want one for the trouble and one for the loss", n)
			}
		})
	}
}

func TestOnlyListenersThatRequireALeaderEndWithoutOne(t *testing.T) {
	leaderless := func(from, to time.Duration) func(scriptedRenewal) scriptedAnswer {
		return func(r scriptedRenewal) scriptedAnswer {
			if r.at >= from && r.at < to {
				return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}
			}
			return scriptedAnswer{ttl: 60}
		}
	}
	strict := clientv3.WithRequireLeader(t.Context())

	t.Run("an election is ridden out", func(t *testing.T) {
		scriptLeases(t, leaderless(0, 2500*time.Millisecond), func(s *leaseScript) {
			h := s.hold(context.WithoutCancel(strict), 1)
			s.runFor(time.Minute)
			s.expectHeld(h)
		})
	})
	t.Run("on opening it takes 3 s", func(t *testing.T) {
		scriptLeases(t, leaderless(0, 4*time.Second), func(s *leaseScript) {
			alone, shared := s.hold(context.WithoutCancel(strict), 1), s.hold(context.WithoutCancel(strict), 2)
			lenient := s.hold(s.t.Context(), 2)
			s.expectClosed(alone, 3*time.Second, 3*time.Second, rpctypes.ErrNoLeader)
			s.expectClosed(shared, 3*time.Second, 3*time.Second, rpctypes.ErrNoLeader)
			s.runFor(time.Minute)
			s.expectHeld(lenient)
			if slices.ContainsFunc(s.renewalsSeen(), func(r scriptedRenewal) bool { return r.id == 1 && r.at > 3*time.Second }) {
				s.t.Error("a lease with no listener was renewed")
			}
		})
	})
	t.Run("the server's own wait counts", func(t *testing.T) {
		scriptLeases(t, leaderless(time.Second, never), func(s *leaseScript) {
			s.expectClosed(s.hold(context.WithoutCancel(strict), 1), 20*time.Second, 21500*time.Millisecond, rpctypes.ErrNoLeader)
		})
	})
}

func TestEachListenerHasItsOwnChannelAndContext(t *testing.T) {
	scriptLeases(t, promptly(3), func(s *leaseScript) {
		unreadCtx, stopUnread := context.WithCancel(s.t.Context())
		unread, _ := s.listen(unreadCtx, 1, 16)
		first, second := s.hold(s.t.Context(), 1), s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		first.cancel()
		s.expectClosed(first, time.Minute, time.Minute)
		stopUnread()
		s.runFor(time.Minute)
		s.expectHeld(second)
		if len(unread) != cap(unread) || s.logs.Len() != 0 {
			s.t.Errorf("the unread channel holds %d responses, and the log %v", len(unread), s.logs.All())
		}

		second.cancel()
		s.runFor(0)
		renewals := len(s.renewalsSeen())
		s.runFor(time.Minute)
		if n := len(s.renewalsSeen()) - renewals; n != 0 {
			s.t.Errorf("%d renewals were sent after the last listener had gone", n)
		}
		if endings := s.endings(); len(endings) != 1 || !errors.Is(endings[0], io.EOF) {
			s.t.Errorf("the streams ended so: %v, want one that was read to its end", endings)
		}
		if len(s.book.enrolled()) != 0 {
			s.t.Error("the client still refers to a keeper that has nothing to do")
		}
	})
}

func TestHaltingWaitsOnlyBrieflyForASilentMember(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: never} }, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(2 * time.Second)
		s.halt()
		s.expectClosed(h, 2*time.Second, 2*time.Second, errHalted)
		s.book.awaitStreams(closeWait)
		synctest.Wait()
		if took := time.Since(s.start) - 2*time.Second; took >= time.Second || slices.Contains(s.endings(), nil) {
			s.t.Errorf("after %v the streams had ended so: %v", took, s.endings())
		}
		ch, err := s.listen(s.t.Context(), 1, 1)
		if _, open := <-ch; open || !errors.Is(err, errHalted) {
			s.t.Errorf("afterwards, got %v and a channel that is open: %t", err, open)
		}
	})
}

func TestTheBookForgetsLeasesThatHaveRunOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var book leaseBook
		for id := range clientv3.LeaseID(10000) {
			book.note(id, expiry(time.Now(), 5))
			time.Sleep(time.Second)
		}
		if n := len(book.deadlines); n > 200 || book.take(9999).IsZero() {
			t.Errorf("the book has %d entries for 65 live or recent leases, or lost the newest", n)
		}
	})
}
