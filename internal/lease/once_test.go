package lease

import (
	"context"
	"errors"
	"io"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
)

// renewOnce makes n calls at once, and requires each to end with want.
func (s *leaseScript) renewOnce(ctx context.Context, n clientv3.LeaseID, want error) {
	var wg sync.WaitGroup
	for id := range n {
		wg.Go(func() {
			if resp, err := s.lessor.KeepAliveOnce(ctx, 1000+id); !errors.Is(err, want) || err == nil && resp.ID != 1000+id {
				s.t.Errorf("got %v, %v, want %v", resp, err, want)
			}
		})
	}
	wg.Wait()
	s.runFor(0)
}

func TestManyCallsOnAPausedMemberTakeFewHedges(t *testing.T) {
	const wakes = 6 * time.Second
	for timeout, want := range map[time.Duration]error{time.Minute: nil, 5 * time.Second: context.DeadlineExceeded} {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return scriptedAnswer{ttl: 60, roundTrip: wakes - r.at} }, func(s *leaseScript) {
			ctx, cancel := context.WithTimeout(s.t.Context(), timeout)
			defer cancel()
			s.renewOnce(ctx, 200, want)
			if n, open := len(s.endings()), s.openStreams(); n <= 200 || n > 216 || open > 0 {
				s.t.Errorf("200 calls took %d streams, and left %d open", n, open)
			}
		})
	}
}

func TestKeepAliveOnceLeavesKeepAliveItsHedges(t *testing.T) {
	// The leader freezes at 30 s, and what is sent in the next 2.7 s hangs.
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.id >= 1000 || r.at >= 30*time.Second && r.at < 32700*time.Millisecond {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 5}
	}, func(s *leaseScript) {
		h := s.hold(s.t.Context(), 1)
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
		defer cancel()
		var wg sync.WaitGroup
		for _, caller := range []string{"a", "b", "c", "d"} {
			wg.Go(func() {
				_, _ = s.lessor.KeepAliveOnce(metadata.AppendToOutgoingContext(ctx, "caller", caller), 1000)
			})
		}
		time.Sleep(29 * time.Second)
		left := 0
		for ; left < 3 && s.opener.AllowHedge(); left++ {
		}
		wg.Wait()
		s.expectHeld(h)
		if left < 3 {
			s.t.Errorf("the calls left %d hedges in the budget", left)
		}
	})
}

func TestACallLeavesAStreamThatIsStuck(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{after: never}, scriptedAnswer{ttl: 60}), func(s *leaseScript) {
		s.renewOnce(metadata.AppendToOutgoingContext(s.t.Context(), "token", "ann"), 1, nil)
		took := s.now()
		s.runFor(5 * time.Second) // in which the first stream is given the chance to end cleanly
		md, _ := metadata.FromOutgoingContext(s.streams[1].ctx)
		if endings := s.endings(); took != minPatience || !errors.Is(endings[1], io.EOF) || s.openStreams() > 0 || md["token"][0] != "ann" {
			s.t.Errorf("after %v the streams had ended so: %v; the second had the metadata %v", took, endings, md)
		}
	})
}

func TestACallThatRequiresALeaderHearsThatThereIsNone(t *testing.T) {
	scriptLeases(t, func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{err: rpctypes.ErrGRPCNoLeader} }, func(s *leaseScript) {
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
		defer cancel()
		s.renewOnce(clientv3.WithRequireLeader(ctx), 1, rpctypes.ErrNoLeader)
		s.renewOnce(ctx, 1, context.DeadlineExceeded)
	})
}

func TestACallExtendsNoDeadline(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.stream == 0 {
			return scriptedAnswer{ttl: 60}
		}
		return scriptedAnswer{after: never}
	}, func(s *leaseScript) {
		s.granted(1000, 60)
		s.runFor(20 * time.Second)
		s.renewOnce(s.t.Context(), 1, nil)
		s.expectClosed(s.hold(s.t.Context(), 1000), 59*time.Second, time.Minute-1, ErrUncertain)
	})
}
