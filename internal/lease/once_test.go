package lease

import (
	"context"
	"errors"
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
			if n, open := len(s.endings()), s.openStreams(); n <= 200 || n > 206 || open > 0 {
				s.t.Errorf("200 calls took %d streams, and left %d open", n, open)
			}
		})
	}
}

func TestOneHedgeCarriesAllWaitingCalls(t *testing.T) {
	stuck := func(r scriptedRenewal) scriptedAnswer {
		if r.stream < 200 {
			return scriptedAnswer{after: never}
		}
		return scriptedAnswer{ttl: 60}
	}
	for name, tc := range map[string]struct {
		move bool
		want time.Duration
	}{"when they are late": {false, hedgeAfter}, "when their member is bad": {true, 100 * time.Millisecond}} {
		t.Run(name, func(t *testing.T) {
			scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
				answer := stuck(r)
				answer.roundTrip = time.Millisecond
				return answer
			}, func(s *leaseScript) {
				if tc.move {
					time.AfterFunc(tc.want, func() {
						for i := range 200 {
							s.notify(i, stream.ErrMove)
						}
					})
				}
				s.renewOnce(s.t.Context(), 200, nil)
				if n, open := len(s.endings()), s.openStreams(); n > 202 || open > 0 || s.now() > tc.want+10*time.Millisecond {
					s.t.Errorf("200 calls took %v and %d streams, and left %d open", s.now(), n, open)
				}
			})
		})
	}
}

func TestCallsWithOtherMetadataShareNoHedge(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{after: never}, scriptedAnswer{ttl: 60}), func(s *leaseScript) {
		var wg sync.WaitGroup
		for id, user := range []string{"ann", "bob"} {
			wg.Go(func() {
				if _, err := s.lessor.KeepAliveOnce(metadata.AppendToOutgoingContext(s.t.Context(), "token", user), clientv3.LeaseID(id)); err != nil {
					s.t.Error(err)
				}
			})
		}
		wg.Wait()
		for _, r := range s.renewalsSeen() {
			if md, _ := metadata.FromOutgoingContext(s.streams[r.stream].ctx); md["token"][0] != []string{"ann", "bob"}[r.id] {
				s.t.Errorf("lease %d was renewed with the metadata %v", r.id, md)
			}
		}
	})
}

func TestACallIsNotAnsweredByARenewalFromBeforeIt(t *testing.T) {
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		switch {
		case r.stream == 1 && r.at == hedgeAfter:
			return scriptedAnswer{ttl: 60, roundTrip: 3 * time.Second}
		case r.stream == 1:
			return scriptedAnswer{} // it has been revoked since
		}
		return scriptedAnswer{after: never}
	}, func(s *leaseScript) {
		var wg sync.WaitGroup
		wg.Go(func() { s.renewOnce(s.t.Context(), 1, nil) })
		time.Sleep(2100 * time.Millisecond)
		if _, err := s.lessor.KeepAliveOnce(s.t.Context(), 1000); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			s.t.Errorf("the later call got %v", err)
		}
		wg.Wait()
	})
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
