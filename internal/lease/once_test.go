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

	"github.com/etcdx/etcdx/internal/stream"
)

// renewOnce makes n calls at once, and requires each to end with want.
func (s *leaseScript) renewOnce(ctx context.Context, n clientv3.LeaseID, want error) {
	var wg sync.WaitGroup
	for id := range n {
		wg.Go(func() {
			if resp, err := s.KeepAliveOnce(ctx, 1000+id); !errors.Is(err, want) || err == nil && resp.ID != 1000+id {
				s.t.Errorf("got %v, %v, want %v", resp, err, want)
			}
		})
	}
	wg.Wait()
	s.runFor(0)
}

func TestManyCallsOnAPausedMemberTakeOneStreamEach(t *testing.T) {
	const wakes = 6 * time.Second
	for timeout, want := range map[time.Duration]error{time.Minute: nil, 5 * time.Second: context.DeadlineExceeded} {
		scriptLeases(t, func(r scriptedRenewal) scriptedAnswer { return scriptedAnswer{ttl: 60, roundTrip: wakes - r.at} }, func(s *leaseScript) {
			ctx, cancel := context.WithTimeout(s.t.Context(), timeout)
			defer cancel()
			s.renewOnce(ctx, 200, want)
			if n, open := len(s.endings()), s.openStreams(); n != 200 || open > 0 {
				s.t.Errorf("200 calls took %d streams, and left %d open", n, open)
			}
		})
	}
}

func TestACallLeavesABadMember(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{after: never}, scriptedAnswer{ttl: 60}), func(s *leaseScript) {
		time.AfterFunc(time.Second, func() { s.notify(0, stream.ErrMove) })
		s.renewOnce(metadata.AppendToOutgoingContext(s.t.Context(), "tenant", "ann"), 1, nil)
		took := s.now()
		s.runFor(5 * time.Second) // in which the first stream is given the chance to end cleanly
		md := s.streams[1].metadata
		if endings := s.endings(); took != time.Second || !errors.Is(endings[1], io.EOF) || s.openStreams() > 0 || md["tenant"][0] != "ann" {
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
