package lease

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/event"
)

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
		scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{roundTrip: roundTrip, ttl: 5} }, func(s *leaseScript) {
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
			ch, _ := s.KeepAlive(context.Background(), id+1)
			channels = append(channels, ch)
		}
		s.runFor(9 * time.Second)
		if i := slices.IndexFunc(channels, func(ch <-chan *clientv3.LeaseKeepAliveResponse) bool { return len(ch) < 2 }); i >= 0 {
			s.t.Errorf("lease %d was renewed %d times, want at least 2", i, len(channels[i]))
		}
		if n := len(s.endings()); n != 1 {
			s.t.Errorf("they took %d streams", n)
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
		if streams, logins := len(s.endings()), s.server.Count(compat.MethodAuthenticate); streams != 2 || logins != 2 {
			s.t.Errorf("it took %d streams and %d logins, want 2 of each", streams, logins)
		}
	})
}

func TestRetryingBacksOffAndNeverOutlastsTheLease(t *testing.T) {
	for _, failure := range []error{rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCAuthFailed, status.Error(codes.Unavailable, "reset")} {
		scriptLeases(t, firstThen(scriptedAnswer{ttl: 15}, scriptedAnswer{err: failure}), func(s *leaseScript) {
			s.expectClosed(s.hold(s.t.Context(), 1), 14*time.Second, 15*time.Second-1, ErrUncertain, rpctypes.Error(failure))
			s.runFor(time.Minute)
			if n := len(s.endings()); n < 5 || n > 80 {
				s.t.Errorf("10 s of %v took %d streams", failure, n)
			}
			if n := len(s.reported()); n == 0 || n > 2 {
				s.t.Errorf("%d lines were logged, want at most one for the trouble and one for the loss", n)
			}
		})
	}
}

func TestStreamsThatEndAfterOneAnswerAreNotReopenedInATightLoop(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer {
		return scriptedAnswer{after: time.Millisecond, ttl: 60, last: true}
	}, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(10 * time.Second)
		s.expectHeld(h)
		if n := len(s.endings()); n > 80 {
			s.t.Errorf("10 s took %d streams", n)
		}
	})
}

func TestLeasesThatAreLostTogetherAreReportedTogether(t *testing.T) {
	for cause, answer := range map[error]scriptedAnswer{
		rpctypes.ErrLeaseNotFound: {after: time.Millisecond},
		ErrUncertain:              {after: never},
	} {
		scriptLeases(t, firstThen(scriptedAnswer{ttl: 5}, answer), func(s *leaseScript) {
			s.holdMany(50)
			s.runFor(10 * time.Second)
			events, lost := s.reported(), 0
			for _, e := range events {
				if e.Kind == event.LeaseLost && errors.Is(e.Err, cause) {
					lost += len(e.Leases)
				}
			}
			if lost != 50 || len(events) > 2 {
				s.t.Errorf("for %v, got %v", cause, events)
			}
		})
	}
}

// A countingError counts how often it is classified.
type countingError struct {
	error
	inspected *atomic.Int64
}

func (e countingError) GRPCStatus() *status.Status {
	e.inspected.Add(1)
	return status.New(codes.Unavailable, e.Error())
}

// Classifying an error can take 10 µs, so 5,000 leases would use up the margin.
func TestLeasesThatRunOutTogetherDoNotEachClassifyTheCause(t *testing.T) {
	const leases = 200
	for _, failing := range []string{"streams", "reads"} {
		scriptLeases(t, promptly(6), func(s *leaseScript) {
			cause := countingError{io.ErrUnexpectedEOF, new(atomic.Int64)}
			if failing == "streams" {
				s.beforeOpen = func(context.Context) error { return cause }
			}
			s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{err: cause} }
			for id := range clientv3.LeaseID(leases) {
				s.granted(id+1, 6)
			}
			held, closes := s.holdMany(leases), 6*time.Second-expiryMargin
			s.runFor(closes - 1)
			cause.inspected.Store(0)
			s.runFor(1)
			if n := cause.inspected.Load(); n >= leases {
				s.t.Errorf("the failure of the %s was classified %d times", failing, n)
			}
			s.expectClosed(held[0], closes, closes, cause)
		})
	}
}

// Each token serves one renewal.
func TestRefusalsThatEachLoginMendsCostNoBackoff(t *testing.T) {
	opened := make(map[int]time.Duration)
	var mu sync.Mutex
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		mu.Lock()
		defer mu.Unlock()
		if _, seen := opened[r.stream]; !seen {
			opened[r.stream] = r.at
		}
		if r.at > opened[r.stream] {
			return scriptedAnswer{err: rpctypes.ErrGRPCInvalidAuthToken}
		}
		return scriptedAnswer{ttl: 3}
	}, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		s.runFor(20 * time.Second)
		s.expectHeld(h)
		seen := s.renewalsSeen()
		for i, r := range seen[1:] {
			if wait := r.at - seen[i].at; r.stream != seen[i].stream && wait > 20*time.Millisecond {
				s.t.Fatalf("stream %d came %v after the refusal", r.stream, wait)
			}
		}
	})
}
