package lease

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/stream"
)

// eachPause runs test for pauses that start all through a lease's renewal cycle,
// and last for up to nine tenths of its TTL.
func eachPause(t *testing.T, test func(t *testing.T, ttl int64, from, to time.Duration)) {
	for _, ttl := range []int64{5, 60} {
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
			s.expectClosed(s.hold(s.t.Context(), 1), 0, from+seconds(ttl), ErrUncertain)
		})
	})
}

// Between two renewals, the client's member wins an election, is paused at once,
// and is replaced.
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
		s.expectClosed(s.hold(s.t.Context(), 60), 59*time.Second, time.Minute, ErrUncertain)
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
		s.expectClosed(s.hold(s.t.Context(), 1), 20*time.Second, 21*time.Second, ErrUncertain)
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

func TestWhereReadsAreRefusedAnAcknowledgementCountsInFull(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.at > 45*time.Second {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 60}
	}, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: stream.ErrReadRefused} }
		s.expectClosed(s.hold(s.t.Context(), 1), 98*time.Second, 99*time.Second, ErrUncertain)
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
		if n := s.quorumReads(); n > 51 {
			s.t.Errorf("a minute took %d reads", n)
		}
	})
}

func TestLeasesThatAreSpreadOutTakeFewReads(t *testing.T) {
	scriptLeases(t, promptly(60), func(s *leaseScript) {
		for id := range clientv3.LeaseID(100) {
			s.hold(s.t.Context(), id+1)
			s.runFor(200 * time.Millisecond)
		}
		before := s.quorumReads()
		s.runFor(time.Minute)
		if n := s.quorumReads() - before; n > 13 {
			s.t.Errorf("a minute took %d reads", n)
		}
	})
}

func TestAReadThatFailsOrHangsIsRepeated(t *testing.T) {
	reset := status.Error(codes.Unavailable, "reset")
	for _, bad := range []scriptedAnswer{{after: never}, {err: reset}} {
		for until, kept := range map[time.Duration]bool{57 * time.Second: true, never: false} {
			scriptLeases(t, promptly(60), func(s *leaseScript) {
				s.read = func(at time.Duration) scriptedAnswer {
					if at < until {
						return bad
					}
					return scriptedAnswer{}
				}
				s.grant(60)
				h := s.hold(s.t.Context(), 60)
				s.runFor(61 * time.Second)
				if kept {
					s.expectHeld(h)
				} else {
					s.expectClosed(h, 59*time.Second, time.Minute, cmp.Or(bad.err, ErrUncertain))
				}
				if n := s.quorumReads(); n > 45 {
					s.t.Errorf("it took %d reads", n)
				}
			})
		}
	}
}

func TestNoReadIsRepeatedWhileNothingIsAcknowledged(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 60}, scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}), func(s *leaseScript) {
		s.grant(60)
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader} }
		s.expectClosed(s.hold(s.t.Context(), 60), 59*time.Second, time.Minute, rpctypes.ErrNoLeader)
		if n := s.quorumReads(); n > 9 {
			s.t.Errorf("40 s with no leader took %d reads", n)
		}
	})
}

func TestAFirstResponseWaitsForItsRead(t *testing.T) {
	scriptLeases(t, promptly(60), func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{roundTrip: 2 * time.Second} }
		ch, _ := s.KeepAlive(s.t.Context(), 1)
		if _, renewed := <-ch; !renewed || s.now() != 2*time.Second {
			s.t.Errorf("at %v, renewed: %t", s.now(), renewed)
		}
	})
}

// The first stream stays with a deposed leader, which goes on acknowledging.
func TestANewTermHasLeasesRenewedAtOnceAndByTheNewLeader(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		return scriptedAnswer{ttl: int64(r.id), term: uint64(min(r.stream, 1) + 1)}
	}, func(s *leaseScript) {
		s.read = func(at time.Duration) scriptedAnswer { return scriptedAnswer{term: min(uint64(at)+1, 2)} }
		short := s.hold(s.t.Context(), 5)
		s.hold(s.t.Context(), 600)
		s.runFor(20 * time.Second)
		s.expectHeld(short)
		if !slices.ContainsFunc(s.renewalsSeen(), func(r scriptedRenewal) bool { return r.id == 600 && r.stream > 0 }) {
			s.t.Error("the long lease was not renewed in the new term")
		}
	})
}

// One renewal is acknowledged, and then nothing works.
func TestAnOutageTakesFewReadsWhateverTheTTL(t *testing.T) {
	for _, ttl := range []int64{5, 60, 600} {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			if r.at > seconds(ttl)/3 {
				return scriptedAnswer{after: never}
			}
			return scriptedAnswer{ttl: ttl}
		}, func(s *leaseScript) {
			s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: rpctypes.ErrGRPCTimeout} }
			s.grant(ttl)
			s.expectClosed(s.hold(s.t.Context(), clientv3.LeaseID(ttl)), seconds(ttl-1), seconds(ttl), ErrUncertain)
			if n := s.quorumReads(); n > 30 {
				s.t.Errorf("a lease of %d s took %d reads", ttl, n)
			}
		})
	}
}

func TestNoReadIsRepeatedForALeaseThatHasGone(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return scriptedAnswer{ttl: int64(r.id)} }, func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: rpctypes.ErrGRPCTimeout} }
		s.grant(600)
		s.grant(5)
		s.hold(s.t.Context(), 600)
		s.expectClosed(s.hold(s.t.Context(), 5), 4*time.Second, 5*time.Second, ErrUncertain)
		before := s.quorumReads()
		s.runFor(3 * time.Minute)
		if n := s.quorumReads() - before; n > 0 {
			s.t.Errorf("%d more reads were made", n)
		}
	})
}

// The snapshot is from before the Grant, and the restore keeps the cluster's ID.
func TestALeaseThatARestoreHasLostEndsAtItsNextRenewal(t *testing.T) {
	cluster := func(at time.Duration) scriptedAnswer {
		if at < 10*time.Second {
			return scriptedAnswer{ttl: 600, term: 9}
		}
		return scriptedAnswer{ttl: 0, term: 2, roundTrip: time.Millisecond}
	}
	for _, readTakes := range []time.Duration{0, 10 * time.Millisecond} {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return cluster(r.at) }, func(s *leaseScript) {
			s.read = func(at time.Duration) scriptedAnswer {
				return scriptedAnswer{term: cluster(at).term, roundTrip: readTakes}
			}
			s.expectClosed(s.hold(s.t.Context(), 1), 199*time.Second, 201*time.Second, rpctypes.ErrLeaseNotFound)
		})
	}
}

func TestAGrantServesAsItsFirstRenewalsRead(t *testing.T) {
	scriptLeases(t, promptly(60), func(s *leaseScript) {
		for _, ttl := range []int64{60, 61} {
			s.grant(ttl)
			s.hold(s.t.Context(), clientv3.LeaseID(ttl))
			s.runFor(9 * time.Second)
		}
		if n := s.quorumReads(); n != 0 {
			s.t.Errorf("it took %d reads", n)
		}
	})
}

func TestAFirstResponseIsNotHeldUpLongByAReadThatFailed(t *testing.T) {
	scriptLeases(t, promptly(60), func(s *leaseScript) {
		s.dialTimeout = time.Minute
		s.read = func(at time.Duration) scriptedAnswer {
			if at == 0 {
				return scriptedAnswer{err: rpctypes.ErrGRPCLeaderChanged}
			}
			return scriptedAnswer{}
		}
		ch, _ := s.KeepAlive(s.t.Context(), 1)
		if _, renewed := <-ch; !renewed || s.now() != minReadGap {
			s.t.Errorf("at %v, renewed: %t", s.now(), renewed)
		}
	})
}

// The leader is deposed at 5 s, and goes on acknowledging. Other reads hang.
func TestARefusalThatDoesNotLastConfirmsNothing(t *testing.T) {
	for name, refuses := range map[string]func(nth int) bool{
		"once":        func(nth int) bool { return nth == 4 },
		"twice":       func(nth int) bool { return nth == 4 || nth == 5 },
		"every other": func(nth int) bool { return nth%2 == 0 },
	} {
		t.Run(name, func(t *testing.T) {
			scriptLeases(t, promptly(15), func(s *leaseScript) {
				s.read = func(at time.Duration) scriptedAnswer {
					switch {
					case at < 5*time.Second:
						return scriptedAnswer{}
					case refuses(s.quorumReads()):
						return scriptedAnswer{err: stream.ErrReadRefused}
					}
					return scriptedAnswer{after: never}
				}
				h := s.hold(s.t.Context(), 1)
				s.runFor(20 * time.Second)
				s.expectEnded(h)
			})
		})
	}
}

func TestEvenTheShortestLeaseIsKeptWhereReadsAreRefused(t *testing.T) {
	scriptLeases(t, promptly(2), func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: stream.ErrReadRefused} }
		s.grant(2)
		h := s.hold(s.t.Context(), 2)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

// probesUntil gives the client a reading every 2 s.
func (s *leaseScript) probesUntil(end time.Duration, provesTerm bool) {
	s.probed = func(at time.Duration) stream.Reading {
		sent := s.start.Add(min(at, end).Truncate(2 * time.Second))
		return stream.Reading{Term: 1, ReadAt: sent, Linearizable: true, ProvesTerm: provesTerm}
	}
}

func TestAtRestALeaseNeedsNoReadsBesideTheProbes(t *testing.T) {
	for _, ttl := range []int64{10, 15, 60} {
		scriptLeases(t, promptly(ttl), func(s *leaseScript) {
			s.probesUntil(never, true)
			s.grant(ttl)
			h := s.hold(s.t.Context(), clientv3.LeaseID(ttl))
			s.runFor(3 * time.Minute)
			s.expectHeld(h)
			if n := s.quorumReads(); n != 0 {
				s.t.Errorf("a lease of %d s took %d reads", ttl, n)
			}
		})
	}
}

func TestALeaseMakesItsOwnReadsOnceProbesStop(t *testing.T) {
	scriptLeases(t, promptly(10), func(s *leaseScript) {
		s.probesUntil(10*time.Second, true)
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestAProbeThatDoesNotProveItsTermConfirmsNothing(t *testing.T) {
	scriptLeases(t, promptly(10), func(s *leaseScript) {
		s.probesUntil(never, false)
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{after: never} }
		s.grant(10)
		h := s.hold(s.t.Context(), 10)
		s.runFor(10 * time.Second)
		s.expectEnded(h)
	})
}

func TestAFirstResponseDoesNotWaitForItsReadOnceASecondIsConfirmed(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{after: never} }
		s.grant(60)
		s.runFor(3 * time.Second)
		ch, _ := s.KeepAlive(s.t.Context(), 1)
		if _, renewed := <-ch; !renewed || s.now() != 3*time.Second {
			s.t.Errorf("at %v, renewed: %t", s.now(), renewed)
		}
	})
}

func TestABurstOfRefusalsConfirmsNothing(t *testing.T) {
	scriptLeases(t, promptly(2), func(s *leaseScript) {
		s.read = func(at time.Duration) scriptedAnswer {
			if at > 900*time.Millisecond && at < 1800*time.Millisecond {
				return scriptedAnswer{err: stream.ErrReadRefused}
			}
			return scriptedAnswer{after: never}
		}
		s.grant(2)
		h := s.hold(s.t.Context(), 2)
		s.runFor(2 * time.Second)
		s.expectEnded(h)
	})
}

func TestARefusalThatHasLastedCountsAtOnceAfterAnOutage(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		s.read = func(at time.Duration) scriptedAnswer {
			if at > 10*time.Second && at < 13700*time.Millisecond {
				return scriptedAnswer{after: never}
			}
			return scriptedAnswer{err: stream.ErrReadRefused}
		}
		s.grant(5)
		h := s.hold(s.t.Context(), 5)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestAFirstResponseWithUnderASecondConfirmedWaitsForItsRead(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{roundTrip: time.Second} }
		s.grant(60)
		s.runFor(4500 * time.Millisecond)
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}
