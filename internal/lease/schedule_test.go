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
			for id := range clientv3.LeaseID(4 * backlog) {
				held = append(held, s.hold(s.t.Context(), id+1))
				s.runFor(37 * time.Millisecond)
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
		for _, percent := range []time.Duration{48, 50, 55, 60} {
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
		s.expectClosed(h, 0, min(s.now(), s.grantRoundTrip+firstTimeout(0)), ErrUncertain)
	})
}

func TestALeaseOutlastsARoundTripThatGrowsToOverTwoThirdsOfItsTTL(t *testing.T) {
	link := func(at time.Duration) scriptedAnswer {
		return scriptedAnswer{ttl: 5, roundTrip: min(at/10, 3500*time.Millisecond)}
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
	for _, n := range []clientv3.LeaseID{100, 400} {
		each := scriptedAnswer{after: 2 * time.Second / time.Duration(n), ttl: 5}
		scriptLeases(t, firstThen(each, each), func(s *leaseScript) {
			held := s.holdMany(n)
			s.runFor(time.Minute)
			s.expectHeld(held...)
		})
	}
}

// Before 3.7, each renewal waits for the member to apply what is committed.
func TestALeaseDoesNotQueueBehindItsOwnRenewals(t *testing.T) {
	for _, ttl := range []int64{5, 10, 60} {
		for _, percent := range []time.Duration{40, 60, 80, 95} {
			for _, slowReads := range []bool{false, true} {
				each := interval(seconds(ttl)) * percent / 100
				t.Run(fmt.Sprintf("ttl=%d/each=%v/slowReads=%t", ttl, each, slowReads), func(t *testing.T) {
					scriptLeases(t, firstThen(scriptedAnswer{ttl: ttl}, scriptedAnswer{ttl: ttl, after: each}), func(s *leaseScript) {
						s.version = "3.6.5"
						if slowReads {
							s.read = readsUntil(time.Second, scriptedAnswer{roundTrip: each})
						}
						h := s.hold(s.t.Context(), 1)
						s.runFor(30 * seconds(ttl))
						s.expectHeld(h)
					})
				})
			}
		}
	}
}

func TestAFewLeasesDoNotQueueBehindEachOthersRenewals(t *testing.T) {
	for _, each := range []time.Duration{time.Second, 1500 * time.Millisecond, 1800 * time.Millisecond} {
		scriptLeases(t, firstThen(scriptedAnswer{ttl: 60}, scriptedAnswer{ttl: 60, after: each}), func(s *leaseScript) {
			held := s.holdMany(10)
			s.runFor(10 * time.Minute)
			s.expectHeld(held...)
		})
	}
}

// grpc-proxy answers a renewal with its own next one. It sends that on the first
// tick of a 500 ms clock that is a third of the TTL after the last.
func TestRenewalsKeepInStepWithGRPCProxy(t *testing.T) {
	for _, ttl := range []int64{2, 3, 4, 5, 6, 10, 11, 12, 20, 60} {
		for _, leases := range []clientv3.LeaseID{1, 2 * backlog} {
			t.Run(fmt.Sprintf("ttl=%d/leases=%d", ttl, leases), func(t *testing.T) {
				const tick, roundTrip = 500 * time.Millisecond, time.Millisecond
				period := (seconds(ttl)/3 + roundTrip).Truncate(tick) + tick
				scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
					return scriptedAnswer{ttl: ttl, roundTrip: (period-r.at%period)%period + roundTrip}
				}, func(s *leaseScript) {
					s.swapFirst = leases > 1
					held := s.holdMany(leases)
					s.runFor(10 * seconds(ttl))
					s.expectHeld(held...)
					if n := len(s.endings()); n > 1 {
						s.t.Errorf("it took %d streams", n)
					}
				})
			})
		}
	}
}

func TestACrowdOfLeasesIsRenewedNoMoreOftenThanByClientv3(t *testing.T) {
	scriptLeases(t, promptly(12), func(s *leaseScript) {
		held := s.holdMany(crowd)
		s.runFor(23 * time.Second)
		s.expectHeld(held...)
		if n := len(s.renewalsSeen()); n != 6*crowd {
			s.t.Errorf("each lease took %d renewals, want one for each third of its TTL", n/crowd)
		}
	})
}

// The proxy renews every 3.5 s, and then answers all that it holds.
func TestBehindGRPCProxyALeaseOutlastsAPauseOfHalfItsTTL(t *testing.T) {
	const period, pause = 3500 * time.Millisecond, 5500 * time.Millisecond
	for from := 20 * time.Second; from < 35*time.Second; from += 300 * time.Millisecond {
		until := func(at, due time.Duration) scriptedAnswer {
			if due >= from && at < from+pause {
				due = max(due, from+pause)
			}
			return scriptedAnswer{ttl: 10, roundTrip: due - at}
		}
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			return until(r.at, (r.at + period - 1).Truncate(period))
		}, func(s *leaseScript) {
			s.read = func(at time.Duration) scriptedAnswer { return until(at, at) }
			h := s.hold(s.t.Context(), 1)
			s.runFor(from + pause + time.Millisecond)
			s.expectHeld(h)
		})
	}
}

func TestAStuckMemberIsNotSentEveryLeaseAgainAndAgain(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 9}, scriptedAnswer{after: never}), func(s *leaseScript) {
		s.read = readsUntil(time.Second, scriptedAnswer{after: never})
		s.holdMany(2 * backlog)
		s.runFor(4500 * time.Millisecond)
		if n := len(s.renewalsSeen()); n > 4*backlog {
			s.t.Errorf("%d leases took %d renewals", 2*backlog, n)
		}
	})
}

// So it is in a process that is short of CPU, where each step of a renewal waits its turn.
func TestASlowRoundTripLeavesALeaseTimeForASlowerOne(t *testing.T) {
	for from := 20 * time.Second; from < 22*time.Second; from += 100 * time.Millisecond {
		link := func(at time.Duration) scriptedAnswer {
			roundTrip := 800 * time.Millisecond
			if at >= from {
				roundTrip = max(roundTrip, from+4100*time.Millisecond-at)
			}
			return scriptedAnswer{ttl: 5, roundTrip: roundTrip}
		}
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return link(r.at) }, func(s *leaseScript) {
			s.read = link
			h := s.hold(s.t.Context(), 1)
			s.runFor(40 * time.Second)
			s.expectHeld(h)
		})
	}
}
