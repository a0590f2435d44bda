package lease

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// The first stream fails after the renewal is late, and the second hangs while it opens.
func TestAHedgeOpensBesideAnOpenThatHangs(t *testing.T) {
	scriptLeases(t, promptly(30), func(s *leaseScript) {
		var hung atomic.Bool
		s.beforeOpen = func(ctx context.Context) error {
			if s.now() < 1500*time.Millisecond {
				return rpctypes.ErrGRPCTimeout
			}
			if !hung.Swap(true) {
				<-ctx.Done()
			}
			return ctx.Err()
		}
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

// Stream 0 is on a deposed leader for 2 s. All else is in term 2.
func TestAFirstAnswerFromAnOldTermIsNotTheLastTry(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.stream == 0 && r.at < 2*time.Second {
			return scriptedAnswer{ttl: 60, term: 1, roundTrip: time.Millisecond}
		}
		return scriptedAnswer{ttl: 60, term: 2}
	}, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{term: 2, roundTrip: 5 * time.Millisecond} }
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

// KeepAlive begins with 15 s of 60 left, on a stream that hangs. Any other would work.
func TestALeaseWithLittleTimeLeftGetsAHedge(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.stream == 0 {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 60}
	}, func(s *leaseScript) {
		s.granted(1, 60)
		s.runFor(45 * time.Second)
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

// The stream is on a deposed leader, which has never heard of a lease granted in term 2.
func TestADeposedLeaderCannotDenyANewerLease(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.stream == 0 && r.at < 2*time.Second {
			return scriptedAnswer{ttl: 0, term: 1}
		}
		return scriptedAnswer{ttl: 10, term: 2}
	}, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{term: 2} }
		s.ledger.granted(1, ack{sent: s.start, cluster: 1, term: 2, ttl: seconds(10)})
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

// A long lease's answer is the last before the stream hangs.
func TestALongLeasesAnswerDoesNotPutOffTheDoubt(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.id == 2:
			return scriptedAnswer{ttl: 3600, roundTrip: 50 * time.Millisecond}
		case r.stream == 0 && r.at > 0:
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 4}
	}, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(780 * time.Millisecond)
		s.hold(s.t.Context(), 2)
		s.runFor(10 * time.Second)
		s.expectHeld(h)
	})
}

// With member health off, nothing keeps a hedge away from a member of another cluster.
func TestAStrayHedgeEndsNoLease(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.stream > 0:
			return scriptedAnswer{cluster: 2}
		case r.at > 0 && r.at < 7*time.Second:
			return scriptedAnswer{ttl: 10, roundTrip: 7*time.Second - r.at}
		}
		return scriptedAnswer{ttl: 10}
	}, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}
