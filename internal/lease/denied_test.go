package lease

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

var denied = scriptedAnswer{err: rpctypes.ErrGRPCPermissionDenied}

func TestLeasesThatAreDeniedForAWhileAreKept(t *testing.T) {
	for from := 5 * time.Second; from < 7*time.Second; from += 300 * time.Millisecond {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			answer := scriptedAnswer{ttl: 5}
			if r.at > from && r.at < from+2500*time.Millisecond {
				answer = denied
			}
			answer.roundTrip = 20 * time.Millisecond
			return answer
		}, func(s *leaseScript) {
			held := s.holdMany(100)
			s.runFor(20 * time.Second)
			s.expectHeld(held...)
		})
	}
}

func TestADeniedLeaseIsTriedOnAStreamOfItsOwn(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.id == 1 && r.at > 0 {
			return denied
		}
		return scriptedAnswer{ttl: 60}
	}, func(s *leaseScript) {
		held := s.holdMany(5)
		s.expectClosed(held[0], 59*time.Second, time.Minute, rpctypes.ErrPermissionDenied)
		s.expectHeld(held[1:]...)
		for _, r := range s.renewalsSeen() {
			if r.id != 1 && r.stream > 2 {
				s.t.Fatalf("lease %d had to move to stream %d", r.id, r.stream)
			}
		}
		if n := len(s.endings()); n > 25 {
			s.t.Errorf("it took %d streams", n)
		}
	})
}

func TestADeniedLeaseThatIsRevokedEndsAsNotFound(t *testing.T) {
	scriptLeases(t, firstThen(denied, scriptedAnswer{ttl: 0}), func(s *leaseScript) {
		s.grant(60)
		s.expectClosed(s.hold(s.t.Context(), 60), 0, 20*time.Second, rpctypes.ErrLeaseNotFound)
	})
}

func TestAContextThatGetsNoRenewalSaysThatItWasDenied(t *testing.T) {
	scriptLeases(t, firstThen(denied, denied), func(s *leaseScript) {
		s.grant(60)
		if _, _, err := Context(s.t.Context(), s.client, s.lessor, 60); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			s.t.Errorf("got %v", err)
		}
	})
}

func TestADenialPutsNoStreamInDoubt(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 60}, denied), func(s *leaseScript) {
		s.hold(s.t.Context(), 1)
		s.runFor(55 * time.Second)
		if n := s.openStreams(); n > 1 {
			s.t.Errorf("%d streams are open", n)
		}
	})
}
