package lease

import (
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/stream"
)

// readsUntil answers reads at once until end, and then with later.
func readsUntil(end time.Duration, later scriptedAnswer) func(time.Duration) scriptedAnswer {
	return func(at time.Duration) scriptedAnswer {
		if at < end {
			return scriptedAnswer{}
		}
		return later
	}
}

func TestOnlyALeaderThatIsKnownToCheckItsDiskEarnsTime(t *testing.T) {
	for version, earns := range map[string]bool{"3.7.4": true, "3.5.13": true, "3.5.12": false, "3.4.42": false, "": false} {
		t.Run(version, func(t *testing.T) {
			scriptLeases(t, promptly(5), func(s *leaseScript) {
				s.version, s.read = version, readsUntil(10*time.Second, scriptedAnswer{after: never})
				held := s.holdMany(20)
				s.runFor(15 * time.Second)
				if !earns {
					s.expectEnded(held[0])
					return
				}
				before := len(s.renewalsSeen())
				s.runFor(time.Minute)
				s.expectHeld(held...)
				// Each lease has its own 50, and all share four a second.
				if n := len(s.renewalsSeen()) - before; n > 20*51+4*60 {
					s.t.Errorf("a minute took %d renewals", n)
				}
			})
		})
	}
}

func TestTimeIsEarnedOnASlowLink(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 5}, scriptedAnswer{ttl: 5, roundTrip: 700 * time.Millisecond}), func(s *leaseScript) {
		s.version, s.read = "3.7.4", readsUntil(time.Second, scriptedAnswer{after: never})
		h := s.hold(s.t.Context(), 1)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

func TestNoTimeIsEarnedOnceAReadHasFailedUnlessForItsToken(t *testing.T) {
	for err, earns := range map[error]bool{rpctypes.ErrGRPCTimeout: false, rpctypes.ErrGRPCAuthOldRevision: true} {
		scriptLeases(t, promptly(5), func(s *leaseScript) {
			s.version, s.read = "3.7.4", readsUntil(10*time.Second, scriptedAnswer{err: err})
			h := s.hold(s.t.Context(), 1)
			s.runFor(15 * time.Second)
			if earns {
				s.expectHeld(h)
			} else {
				s.expectEnded(h)
			}
		})
	}
}

func TestOneRefusedReadStopsNoEarning(t *testing.T) {
	scriptLeases(t, promptly(5), func(s *leaseScript) {
		s.version = "3.7.4"
		s.read = func(time.Duration) scriptedAnswer {
			if s.quorumReads() == 1 {
				return scriptedAnswer{err: stream.ErrReadRefused}
			}
			return scriptedAnswer{after: never}
		}
		s.grant(5)
		h := s.hold(s.t.Context(), 5)
		s.runFor(time.Minute)
		s.expectHeld(h)
	})
}

// The leader is paused and cut off. It wakes, answers all that has queued up, and steps
// down two seconds later. That is all that it may earn.
func TestAPausedLeaderEarnsOnlyTheTimeForWhichItRuns(t *testing.T) {
	eachPause(t, func(t *testing.T, ttl int64, from, to time.Duration) {
		const runs = 2 * time.Second
		if to-from <= maxEarningGap || ttl > 5 {
			return
		}
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			switch {
			case r.at < from:
				return scriptedAnswer{ttl: ttl}
			case r.at < to+runs:
				return scriptedAnswer{ttl: ttl, roundTrip: to - r.at}
			}
			return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader}
		}, func(s *leaseScript) {
			s.version, s.read = "3.7.4", readsUntil(from, scriptedAnswer{after: never})
			s.expectClosed(s.hold(s.t.Context(), 1), 0, from+runs+seconds(ttl), ErrUncertain)
		})
	})
}
