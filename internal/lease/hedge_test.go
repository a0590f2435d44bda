package lease

import (
	"errors"
	"io"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

func TestHedgesComeOutOfTheBudget(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		for s.client.AllowHedge() {
		}
		s.hold(s.t.Context(), 1)
		s.runFor(4500 * time.Millisecond)
		if n := len(s.endings()); n != 1+4 {
			s.t.Errorf("got %d streams, want the first and one for each second", n)
		}
	})
}

func TestAHedgeOnASlowLinkGetsTheTimeToTakeOver(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.at == 0:
			return scriptedAnswer{ttl: 9}
		case r.stream == 0:
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 9, roundTrip: 2500 * time.Millisecond}
	}, func(s *leaseScript) {
		held := s.holdMany(1)
		s.runFor(time.Minute)
		s.expectHeld(held...)
		if endings := s.endings(); endings[1] != nil {
			s.t.Errorf("the streams ended so: %v, want the first hedge to stay", endings)
		}
	})
}

func TestAMoveEndsTheOldStreamOnlyOnceTheNewOneHasAnswered(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		return scriptedAnswer{ttl: 3, roundTrip: time.Duration(r.stream) * 900 * time.Millisecond}
	}, func(s *leaseScript) {
		held := s.holdMany(3)
		s.runFor(500 * time.Millisecond)
		s.notify(0, stream.ErrMove)
		s.notify(0, stream.ErrMove)
		s.runFor(800 * time.Millisecond) // in which the old stream answers again
		if endings := s.endings(); len(endings) != 2 || s.openStreams() != 2 {
			s.t.Errorf("during the move, the streams had ended so: %v", endings)
		}
		s.runFor(time.Minute)
		s.expectHeld(held...)
		if endings := s.endings(); len(endings) != 2 || !errors.Is(endings[0], io.EOF) || endings[1] != nil {
			s.t.Errorf("the streams ended so: %v", endings)
		}
		if events := s.reported(); len(events) != 1 || events[0].Kind != event.StreamMoved {
			s.t.Errorf("got the events %v", events)
		}
	})
}

func TestTheOldStreamStaysIfItsReplacementDoesNotWork(t *testing.T) {
	for _, replacement := range []scriptedAnswer{{after: never}, {err: rpctypes.ErrGRPCNoLeader}} {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
			if r.stream > 0 {
				return replacement
			}
			return scriptedAnswer{ttl: 5}
		}, func(s *leaseScript) {
			h := s.hold(s.t.Context(), 1)
			s.runFor(time.Second)
			s.notify(0, stream.ErrMove)
			s.runFor(time.Minute)
			s.expectHeld(h)
			if endings := s.endings(); len(endings) < 2 || s.openStreams() > 1+maxHedges || endings[0] != nil || len(s.reported()) != 0 {
				s.t.Errorf("the streams ended so: %v, with the events %v", endings, s.reported())
			}
		})
	}
}

func TestStreamsDoNotPileUpOnAStuckMember(t *testing.T) {
	scriptLeases(t, silent, func(s *leaseScript) {
		s.dialTimeout = 10 * time.Minute
		s.holdMany(10)
		s.runFor(5 * time.Minute)
		if open := s.openStreams(); open < 2 || open > maxHedges {
			s.t.Errorf("%d streams are open", open)
		}
	})
}

func TestANewTermEndsTheWaitForASilentStream(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.stream == 0 && r.at > 0 {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 60, term: uint64(r.stream + 1)}
	}, func(s *leaseScript) {
		s.read = func(at time.Duration) scriptedAnswer { return scriptedAnswer{term: min(uint64(at)+1, 2)} }
		s.hold(s.t.Context(), 1)
		s.runFor(interval(time.Minute) + time.Second)
		if events := s.reported(); len(events) != 1 || events[0].Kind != event.StreamMoved {
			s.t.Errorf("got the events %v", events)
		}
	})
}

// The proxy's member pauses, and the hedge is answered just before the first stream. What
// is sent after that waits for the proxy's next renewal.
func TestBehindGRPCProxyAHedgeCostsNoAnswerThatIsOnItsWay(t *testing.T) {
	const wakes, nextRenewal = 9 * time.Second, 12500 * time.Millisecond
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.at < time.Second:
			return scriptedAnswer{ttl: 10}
		case r.at >= wakes:
			return scriptedAnswer{ttl: 10, roundTrip: nextRenewal - r.at}
		case r.stream == 0:
			return scriptedAnswer{ttl: 10, roundTrip: wakes + 10*time.Millisecond - r.at}
		}
		return scriptedAnswer{ttl: 10, roundTrip: wakes - r.at}
	}, func(s *leaseScript) {
		s.swapFirst, s.dropsAtEOF = true, true
		held := s.holdMany(5)
		s.runFor(time.Second)
		s.mu.Lock()
		s.swapFirst = false
		s.mu.Unlock()
		s.runFor(20 * time.Second)
		s.expectHeld(held...)
		if n := s.openStreams(); n != 1 {
			s.t.Errorf("%d streams are open", n)
		}
	})
}
