package lease

import (
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// eachPause runs test for pauses that start all through a lease's renewal cycle,
// and last for up to nine tenths of its TTL.
func eachPause(t *testing.T, test func(t *testing.T, ttl int64, from, to time.Duration)) {
	for _, ttl := range []int64{5, 21, 60} {
		t.Run(fmt.Sprintf("ttl=%d", ttl), func(t *testing.T) {
			tenth := seconds(ttl) / 10
			for from := seconds(ttl); from < seconds(ttl)+4*tenth; from += tenth / 2 {
				for to := from + tenth; to < from+seconds(ttl); to += tenth {
					test(t, ttl, from, to)
				}
			}
		})
	}
}

// The only member that the client reaches is the leader, which is paused and cut
// off from its peers. It acknowledges for two more seconds after it wakes.
func TestADeposedLeadersAcknowledgementsDoNotKeepTheChannelOpen(t *testing.T) {
	eachPause(t, func(t *testing.T, ttl int64, from, to time.Duration) {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			switch {
			case r.at < from:
				return scriptedAnswer{ttl: ttl}
			case r.at < to+2*time.Second:
				return scriptedAnswer{ttl: ttl, roundTrip: to - r.at}
			}
			return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}
		}, func(s *leaseScript) {
			s.read = func(at time.Duration) scriptedAnswer {
				if at < from {
					return scriptedAnswer{}
				}
				return scriptedAnswer{after: never}
			}
			// The successor is elected after a second, and adds another to the TTL.
			s.expectClosed(s.hold(s.t.Context(), 1), 0, from+2*time.Second+seconds(ttl), ErrUncertain)
		})
	})
}

// Between two renewals, the client's member wins an election, is paused at once,
// and is replaced. Its successor is elected after 2 s, and adds another to the TTL.
func TestALeaderThatWasElectedAndDeposedBetweenRenewalsIsNotTrusted(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.at == 0:
			return scriptedAnswer{ttl: 60}
		case r.at < 22*time.Second:
			return scriptedAnswer{ttl: 60, term: 2}
		}
		return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}
	}, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{after: never} }
		s.grant(60)
		s.expectClosed(s.hold(s.t.Context(), 60), 59*time.Second, 63*time.Second, ErrUncertain)
	})
}

func TestAReadInALaterTermConfirmsNothing(t *testing.T) {
	const wakes = 19 * time.Second
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.at == 0 {
			return scriptedAnswer{ttl: 21}
		}
		if r.at < wakes+time.Second {
			return scriptedAnswer{ttl: 21, roundTrip: wakes - r.at}
		}
		return scriptedAnswer{after: never}
	}, func(s *leaseScript) {
		s.read = func(at time.Duration) scriptedAnswer { return scriptedAnswer{term: min(uint64(at)+1, 2)} }
		s.expectClosed(s.hold(s.t.Context(), 1), 20*time.Second, 23*time.Second, ErrUncertain)
	})
}

func TestAPauseThatEndsBeforeTheDeadlineCostsNoLease(t *testing.T) {
	eachPause(t, func(t *testing.T, ttl int64, from, to time.Duration) {
		member := func(at time.Duration) scriptedAnswer {
			if at < from {
				return scriptedAnswer{ttl: ttl}
			}
			return scriptedAnswer{ttl: ttl, roundTrip: max(to-at, 0) + 5*time.Millisecond}
		}
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return member(r.at) }, func(s *leaseScript) {
			s.read = member
			h := s.hold(s.t.Context(), 1)
			s.runFor(from - 1)
			seen := s.renewalsSeen()
			if to < seen[len(seen)-1].at+seconds(ttl)-200*time.Millisecond {
				s.runFor(3 * seconds(ttl))
				s.expectHeld(h)
			}
		})
	})
}

func TestLeasesAreKeptWhateverBecomesOfQuorumReads(t *testing.T) {
	for name, read := range map[string]scriptedAnswer{
		"they hang":       {after: never},
		"they fail":       {err: status.Error(codes.Unavailable, "reset")},
		"they are barred": {err: status.Error(codes.PermissionDenied, "RBAC: access denied")},
	} {
		for _, ttl := range []int64{2, 5, 60} {
			t.Run(fmt.Sprintf("%s/ttl=%d", name, ttl), func(t *testing.T) {
				scriptLeases(t, promptly(ttl), func(s *leaseScript) {
					s.read = func(time.Duration) scriptedAnswer { return read }
					s.grant(ttl)
					h := s.hold(s.t.Context(), 1)
					s.runFor(5 * time.Minute)
					s.expectHeld(h)
					if renewals, reads := len(s.renewalsSeen()), s.quorumReads(); renewals > int(300*6/ttl)+15 || reads > 600 {
						s.t.Errorf("it took %d renewals and %d reads", renewals, reads)
					}
				})
			})
		}
	}
}

func TestWhereReadsAreRefusedAnAcknowledgementCountsInFull(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.at > 45*time.Second {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 60}
	}, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: status.Error(codes.Unimplemented, "")} }
		s.expectClosed(s.hold(s.t.Context(), 1), 100*time.Second, 101*time.Second, ErrUncertain)
	})
}

// Reads hang here, as they can on a client that still sends some to the old leader.
func TestANewLeaderKeepsALeaseWithoutAQuorumRead(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.at == 0:
			return scriptedAnswer{ttl: 5}
		case r.at < 4*time.Second:
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 5, term: 2}
	}, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{after: never} }
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestALeaseIsKeptWhenARestoreLowersTheTerm(t *testing.T) {
	cluster := func(at time.Duration) scriptedAnswer {
		if at < 10*time.Second {
			return scriptedAnswer{ttl: 5, term: 9}
		}
		return scriptedAnswer{ttl: 5, term: 2}
	}
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return cluster(r.at) }, func(s *leaseScript) {
		s.read = cluster
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestOneQuorumReadServesAllLeases(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		for ttl := range int64(10) {
			s.grant(5 + ttl)
		}
		s.holdMany(100)
		s.runFor(time.Second)
		if n := s.quorumReads(); n != 0 {
			s.t.Errorf("%d reads followed a Grant", n)
		}
		s.runFor(time.Minute)
		if n := s.quorumReads(); n > 30 {
			s.t.Errorf("a minute took %d reads", n)
		}
	})
}
