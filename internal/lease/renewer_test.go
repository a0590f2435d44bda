package lease

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestALeaseIsRenewedAtOnceAndThenBeforeAThirdOfItsTTL(t *testing.T) {
	scriptLeases(t, promptly(30), func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(35 * time.Second)
		s.expectHeld(h)
		seen := s.renewalsSeen()
		if len(seen) != 4 || seen[0].at != 0 {
			s.t.Fatalf("got the renewals %v", seen)
		}
		for i := 1; i < len(seen); i++ {
			if gap := seen[i].at - seen[i-1].at; gap != 9500*time.Millisecond || seen[i].stream != 0 {
				s.t.Errorf("got the renewals %v", seen)
			}
		}
	})
}

func TestTheTTLCountsFromWhenTheRenewalWasSent(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{after: 800 * time.Millisecond, ttl: 5}, scriptedAnswer{after: never}), func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), 4800*time.Millisecond, 5*time.Second-1, ErrUncertain)
	})
}

func TestAFirstAnswerThatComesAfterTheTTLClosesTheChannel(t *testing.T) {
	const late = 2100 * time.Millisecond
	scriptLeases(t, firstThen(scriptedAnswer{after: late, ttl: 2}, scriptedAnswer{after: never}), func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), late, late, ErrUncertain)
	})
}

// Someone may revoke a lease, and grant its ID again.
func TestAShorterTTLReplacesALongerOne(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.at == 0:
			return scriptedAnswer{ttl: 60}
		case r.at < 21*time.Second:
			return scriptedAnswer{ttl: 3}
		}
		return scriptedAnswer{after: never}
	}, func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), 21*time.Second, 24*time.Second, ErrUncertain)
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
				s.expectClosed(h, 4900*time.Millisecond, 5*time.Second, rpctypes.ErrPermissionDenied)
			default:
				s.expectHeld(h)
			}
		}
	})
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

func TestOneRefusalIsNotTakenForAClusterWithNoLeader(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.id == 2 {
			return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}
		}
		return scriptedAnswer{ttl: 60}
	}, func(s *leaseScript) {
		s.beforeOpen = func(context.Context) error {
			time.Sleep(50 * time.Millisecond)
			return nil
		}
		strict := s.hold(clientv3.WithRequireLeader(s.t.Context()), 1)
		s.runFor(5 * time.Second)
		// The lease that was refused leaves before the next stream is open.
		brief := s.hold(s.t.Context(), 2)
		s.runFor(30 * time.Millisecond)
		brief.cancel()
		s.runFor(10 * time.Second)
		s.expectHeld(strict)
	})
}

func TestEachListenerHasItsOwnChannelAndContext(t *testing.T) {
	scriptLeases(t, promptly(3), func(s *leaseScript) {
		unreadCtx, stopUnread := context.WithCancel(s.t.Context())
		unread, _ := s.KeepAlive(unreadCtx, 1)
		first, second := s.hold(s.t.Context(), 1), s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		first.cancel()
		s.expectClosed(first, time.Minute, time.Minute)
		stopUnread()
		s.runFor(time.Minute)
		s.expectHeld(second)
		if len(unread) != cap(unread) || len(s.reported()) != 0 {
			s.t.Errorf("the unread channel holds %d responses, and the log %v", len(unread), s.reported())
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
		if len(s.active()) != 0 {
			s.t.Error("the client still refers to a renewer that has nothing to do")
		}
	})
}

func TestCloseWaitsOnlyBrieflyForAnUnresponsiveMember(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(2 * time.Second)
		_ = s.Close()
		s.expectClosed(h, 2*time.Second, 2*time.Second, errHalted)
		if took := s.now() - 2*time.Second; took != closeWait {
			s.t.Errorf("Close took %v", took)
		}
		ch, err := s.KeepAlive(s.t.Context(), 1)
		if _, open := <-ch; open || !errors.Is(err, errHalted) {
			s.t.Errorf("afterwards, got %v and a channel that is open: %t", err, open)
		}
	})
}

func TestShortLivedLeasesInARowShareOneStream(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		for id := range clientv3.LeaseID(10) {
			h := s.hold(s.t.Context(), id+1)
			s.runFor(100 * time.Millisecond)
			h.cancel()
			s.runFor(idleAfter / 2)
		}
		if n := len(s.endings()); n != 1 {
			s.t.Errorf("it took %d streams", n)
		}
	})
}

func TestAStreamThatIsStillOpeningEndsCleanlyToo(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		s.beforeOpen = func(context.Context) error {
			time.Sleep(50 * time.Millisecond)
			return nil
		}
		h := s.hold(s.t.Context(), 1)
		s.runFor(10 * time.Millisecond)
		h.cancel()
		s.runFor(time.Second)
		if endings := s.endings(); len(endings) != 1 || !errors.Is(endings[0], io.EOF) {
			s.t.Errorf("the streams ended so: %v, want one that was read to its end", endings)
		}
	})
}
