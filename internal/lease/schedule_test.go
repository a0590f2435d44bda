package lease

import (
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestLeasesOutlastARoundTripOfOverHalfTheirTTL(t *testing.T) {
	for ttl, roundTrip := range map[int64]time.Duration{5: 2750 * time.Millisecond, 3: 1700 * time.Millisecond, 21: 13 * time.Second} {
		link := func(at time.Duration) scriptedAnswer {
			if at < 10*time.Second {
				return scriptedAnswer{ttl: ttl}
			}
			return scriptedAnswer{ttl: ttl, roundTrip: roundTrip}
		}
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return link(r.at) }, func(s *leaseScript) {
			s.read = link
			var held []*heldLease
			for id := range clientv3.LeaseID(20) {
				held = append(held, s.hold(s.t.Context(), id+1))
				s.runFor(370 * time.Millisecond)
			}
			s.runFor(2 * time.Minute)
			s.expectHeld(held...)
			if n := s.openStreams(); n != 1 {
				s.t.Errorf("with a TTL of %d s, %d streams are open", ttl, n)
			}
		})
	}
}

func TestANewLeaseOutlastsARoundTripOfOverHalfItsTTL(t *testing.T) {
	for _, ttl := range []int64{2, 3, 5, 7} {
		for _, percent := range []time.Duration{48, 50, 55, 66} {
			link := scriptedAnswer{ttl: ttl, roundTrip: seconds(ttl) * percent / 100}
			t.Run(fmt.Sprintf("ttl=%d/%v", ttl, link.roundTrip), func(t *testing.T) {
				scriptLeases(t, firstThen(link, link), func(s *leaseScript) {
					s.read, s.grantRoundTrip = func(time.Duration) scriptedAnswer { return link }, link.roundTrip
					s.grant(ttl)
					h := s.hold(s.t.Context(), clientv3.LeaseID(ttl))
					s.runFor(10 * seconds(ttl))
					s.expectHeld(h)
				})
			})
		}
	}
}

func TestANewLeaseOnASlowLinkGetsNoOpenChannelUnlessItIsRenewed(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		s.grantRoundTrip = 3 * time.Second
		s.grant(5)
		h := s.hold(s.t.Context(), 5)
		s.expectClosed(h, 0, min(s.now(), s.grantRoundTrip+s.firstTimeout()), ErrUncertain)
	})
}

func TestALeaseOutlastsARoundTripThatGrowsToNearItsTTL(t *testing.T) {
	link := func(at time.Duration) scriptedAnswer {
		return scriptedAnswer{ttl: 5, roundTrip: min(at/10, 4200*time.Millisecond)}
	}
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return link(r.at) }, func(s *leaseScript) {
		s.read = link
		h := s.hold(s.t.Context(), 1)
		s.runFor(2 * time.Minute)
		s.expectHeld(h)
	})
}

// A follower forwards renewals one at a time. It takes 2 s over these, which is
// more than a third of the TTL.
func TestASlowServerIsNotSentMoreThanItCanAnswer(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: 20 * time.Millisecond, ttl: 5} }, func(s *leaseScript) {
		held := s.holdMany(100)
		s.runFor(5 * time.Minute)
		s.expectHeld(held...)
	})
}

func TestRenewalsDoNotPileUpOnAStuckStream(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		s.DialTimeout = 10 * time.Minute
		s.holdMany(10)
		s.runFor(5 * time.Minute)
		n := 0
		for _, r := range s.renewalsSeen() {
			if r.stream == 0 {
				n++
			}
		}
		if open := s.openStreams(); n <= 10 || n > 10*maxInFlight || open > maxHedges+5 {
			s.t.Errorf("the stream got %d renewals of 10 leases, and %d streams are open", n, open)
		}
	})
}

// grpc-proxy answers a renewal with its own next one. It sends that on the first
// tick of a 500 ms clock that is a third of the TTL after the last.
func TestRenewalsKeepInStepWithGRPCProxy(t *testing.T) {
	for _, ttl := range []int64{2, 3, 4, 5, 6, 10, 11, 12, 20, 60} {
		for leases, maxStreams := range map[clientv3.LeaseID]int{1: 1, 2 * batchLeases: 1 + maxHedges} {
			t.Run(fmt.Sprintf("ttl=%d/leases=%d", ttl, leases), func(t *testing.T) {
				const tick, roundTrip = 500 * time.Millisecond, time.Millisecond
				period := (seconds(ttl)/3 + roundTrip).Truncate(tick) + tick
				scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
					return scriptedAnswer{ttl: ttl, roundTrip: (period-r.at%period)%period + roundTrip}
				}, func(s *leaseScript) {
					held := s.holdMany(leases)
					s.runFor(10 * seconds(ttl))
					s.expectHeld(held...)
					if n := len(s.endings()); n > maxStreams {
						s.t.Errorf("it took %d streams", n)
					}
				})
			})
		}
	}
}
