package lease

import (
	"context"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestTheFirstRenewalIsAwaitedForAsLongAsTheGrantLasts(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		s.granted(1, 3)
		s.granted(2, 60)
		s.runFor(time.Second)
		short, long, foreign := s.hold(s.t.Context(), 1), s.hold(s.t.Context(), 2), s.hold(s.t.Context(), 3)
		s.expectClosed(short, 2800*time.Millisecond, 3*time.Second-1, ErrUncertain)
		s.expectClosed(foreign, 6*time.Second, 6*time.Second, ErrUncertain)
		s.expectClosed(long, 59*time.Second, time.Minute-1, ErrUncertain)
	})
}

func TestAnExpiredLeaseGetsNoOpenChannelUnlessItIsRenewed(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.id == 1 {
			return scriptedAnswer{after: 800 * time.Millisecond, ttl: 60}
		}
		return scriptedAnswer{after: never}
	}, func(s *leaseScript) {
		s.granted(1, 3)
		s.granted(2, 3)
		s.runFor(time.Minute)
		for id := range clientv3.LeaseID(200) { // enough for a sweep
			s.granted(100+id, 60)
		}
		// The loss of lease 2 is remembered too.
		for _, id := range []clientv3.LeaseID{1, 2, 2} {
			began := time.Now()
			ch, err := s.KeepAlive(s.t.Context(), id)
			select {
			case _, renewed := <-ch:
				if took := time.Since(began); err != nil || renewed != (id == 1) || took > firstTimeout(0) {
					s.t.Errorf("lease %d: got %v after %v, renewed: %t", id, err, took, renewed)
				}
			default:
				s.t.Errorf("lease %d has an open channel and no renewal", id)
			}
		}
	})
}

func TestALeaseThatIsTakenUpAgainKeepsItsDeadline(t *testing.T) {
	for name, holdBriefly := range map[string]func(*leaseScript){
		"after its listener left": func(s *leaseScript) {
			h := s.hold(s.t.Context(), 1)
			s.runFor(time.Second)
			h.cancel()
		},
		"after another lease client was closed": func(s *leaseScript) {
			_ = s.holdElsewhere(1).Close()
		},
		"while another lease client holds it": func(s *leaseScript) {
			other := s.holdElsewhere(1)
			s.t.Cleanup(func() { _ = other.Close() })
		},
	} {
		t.Run(name, func(t *testing.T) {
			scriptLeases(t, firstThen(scriptedAnswer{ttl: 5}, scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}), func(s *leaseScript) {
				holdBriefly(s)
				s.expectClosed(s.hold(s.t.Context(), 1), 4800*time.Millisecond, 5*time.Second-1, ErrUncertain)
			})
		})
	}
}

// holdElsewhere has a second lease client hold a lease for a second.
func (s *leaseScript) holdElsewhere(id clientv3.LeaseID) clientv3.Lease {
	other := New(s.Service, s.client, s.Registry, false)
	if _, err := other.KeepAlive(context.Background(), id); err != nil {
		s.t.Fatal(err)
	}
	s.runFor(time.Second)
	return other
}

func TestALeaseInItsLastMomentIsStillTried(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		s.granted(1, 5)
		s.runFor(4910 * time.Millisecond)
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestAnAbandonedFirstWaitDoesNotShortenALease(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: 800 * time.Millisecond, ttl: 60} }, func(s *leaseScript) {
		s.granted(1, 60)
		s.hold(s.t.Context(), 1).cancel()
		s.runFor(4500 * time.Millisecond)
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestTheLedgerForgetsALeaseThatTheServerDoesNotKnow(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 3600}, scriptedAnswer{ttl: 0}), func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), 19*time.Minute, 20*time.Minute, rpctypes.ErrLeaseNotFound)
		if s.ledger.lookup(1).ttl != 0 {
			s.t.Error("the lease is still in the ledger")
		}
	})
}

func TestTheLedgerFollowsAShorterTTL(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 3}, scriptedAnswer{after: never}), func(s *leaseScript) {
		s.granted(1, 60)
		first := s.hold(s.t.Context(), 1)
		s.runFor(500 * time.Millisecond)
		first.cancel()
		s.runFor(0)
		s.expectClosed(s.hold(s.t.Context(), 1), 2800*time.Millisecond, 3*time.Second-1, ErrUncertain)
	})
}

// Only a deposed leader is in reach, from just after the Grant.
func TestAnUnconfirmedFirstAnswerExtendsNothing(t *testing.T) {
	for begins := time.Duration(0); begins < 70*time.Second; begins += 7 * time.Second {
		scriptLeases(t, promptly(60), func(s *leaseScript) {
			s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{after: never} }
			s.grant(60)
			s.runFor(begins)
			h := s.hold(s.t.Context(), 60)
			s.expectClosed(h, 59*time.Second, max(s.now(), time.Minute), ErrUncertain, errUnconfirmed)
		})
	}
}

func TestOnlyTheLatestGrantsAreRemembered(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		const last = 10 * recentGrants
		for id := range clientv3.LeaseID(last) {
			s.granted(id+1, 3600)
		}
		if s.ledger.lookup(last-2*recentGrants).ttl != 0 {
			s.t.Error("an old Grant is remembered")
		}
		forgotten := s.hold(s.t.Context(), 1)
		if s.now() != 0 {
			s.t.Errorf("KeepAlive took %v", s.now())
		}
		recent := s.hold(s.t.Context(), last-recentGrants+1)
		for id := range clientv3.LeaseID(last) {
			s.granted(last+id+1, 3600)
		}
		s.expectClosed(forgotten, firstTimeout(0), firstTimeout(0), ErrUncertain)
		s.runFor(time.Minute)
		s.expectHeld(recent)
	})
}

func TestAForgottenGrantGetsNoChannelThatOutlastsIt(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		for id := range clientv3.LeaseID(3 * recentGrants) {
			s.granted(id+1, 3)
		}
		h := s.hold(s.t.Context(), 1)
		s.runFor(0)
		s.expectEnded(h)
	})
}
