package lease

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestTheFirstRenewalIsAwaitedNoLongerThanTheGrantLasts(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		s.granted(1, 3)
		s.granted(2, 60)
		s.runFor(time.Second)
		short, long, foreign := s.hold(s.t.Context(), 1), s.hold(s.t.Context(), 2), s.hold(s.t.Context(), 3)
		s.expectClosed(short, 2800*time.Millisecond, 3*time.Second-1, ErrUncertain)
		for _, h := range []*heldLease{long, foreign} {
			s.expectClosed(h, 6*time.Second, 6*time.Second, ErrUncertain)
		}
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
			ch, err := s.listen(s.t.Context(), id, 1)
			select {
			case _, renewed := <-ch:
				if took := time.Since(began); err != nil || renewed != (id == 1) || took > expiredWait {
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
		"after there was no leader": func(s *leaseScript) {
			s.expectClosed(s.hold(clientv3.WithRequireLeader(s.t.Context()), 1), 0, 4*time.Second, rpctypes.ErrNoLeader)
		},
		"after another lease client was closed": func(s *leaseScript) {
			s.holdElsewhere(1).halt()
		},
		"while another lease client holds it": func(s *leaseScript) {
			s.t.Cleanup(s.holdElsewhere(1).halt)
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

// holdElsewhere has a second renewer of the same client hold a lease for a second.
func (s *leaseScript) holdElsewhere(id clientv3.LeaseID) *renewer {
	other := newRenewer(context.Background(), s.Config)
	if _, err := other.listen(context.Background(), id, 1); err != nil {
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

// Renewals on different streams can be answered in any order.
func TestAnOlderRenewalDoesNotShortenWhatTheRegistryKnows(t *testing.T) {
	var registry Registry
	now := time.Now()
	newer := expiry(now, 60)
	registry.record(1, 1, now, 60, now)
	registry.record(1, 1, now.Add(-time.Second), 60, now)
	if got, _ := registry.lookup(1); !got.Equal(newer) {
		t.Errorf("the deadline moved by %v", got.Sub(newer))
	}
}

func TestTheRegistryForgetsLeasesThatHaveRunOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var registry Registry
		for id := range clientv3.LeaseID(10000) {
			registry.record(id, 1, time.Now(), 5, time.Now())
			time.Sleep(time.Second)
		}
		newest, _ := registry.lookup(9999)
		if n := len(registry.known); n > 200 || newest.IsZero() {
			t.Errorf("the registry has %d entries for 65 live or recent leases, or lost the newest", n)
		}
	})
}

func TestTheRegistryForgetsALeaseThatTheServerDoesNotKnow(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 3600}, scriptedAnswer{ttl: 0}), func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), 20*time.Minute, 21*time.Minute, rpctypes.ErrLeaseNotFound)
		if known, _ := s.Registry.lookup(1); !known.IsZero() {
			s.t.Error("the lease is still in the registry")
		}
	})
}

func TestTheRegistryFollowsAShorterTTL(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 3}, scriptedAnswer{after: never}), func(s *leaseScript) {
		s.granted(1, 60)
		first := s.hold(s.t.Context(), 1)
		s.runFor(500 * time.Millisecond)
		first.cancel()
		s.runFor(0)
		s.expectClosed(s.hold(s.t.Context(), 1), 2800*time.Millisecond, 3*time.Second-1, ErrUncertain)
	})
}
