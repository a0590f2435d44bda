package watch

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

func TestAStaleTokenHoldsUpOnlyTheNewWatches(t *testing.T) {
	play(t, func(s *script) {
		running := s.watch("key")
		s.change(func() { s.streams[0].member = refusing("*", rpctypes.ErrGRPCInvalidAuthToken) })
		opened := make(chan []clientv3.WatchChan, 1)
		go func() { opened <- s.watchMany(50, "new") }()
		for range 50 {
			s.wait(s.roundTrip / 2)
			s.expect(running, s.put("key"))
		}
		revision := s.put("new")
		for _, ch := range <-opened {
			s.expect(ch, revision)
		}
		s.expectOpen(1)
		s.expectReports()
		if n := s.opener.Logins(); n != 1 {
			s.t.Errorf("it took %d logins", n)
		}
	})
}

func TestALoginThatDoesNotHelpEndsOnlyTheNewWatch(t *testing.T) {
	for want, to := range map[error]member{
		rpctypes.ErrAuthFailed:       {dialErr: rpctypes.ErrGRPCAuthFailed},
		rpctypes.ErrInvalidAuthToken: refusing("*", rpctypes.ErrGRPCInvalidAuthToken),
	} {
		play(t, func(s *script) {
			running := s.watchMany(20, "key")
			s.change(func() { s.streams[0].member, s.usual = refusing("*", rpctypes.ErrGRPCInvalidAuthToken), to })
			for i := range 2 {
				ctx, cancel := context.WithTimeout(s.t.Context(), 15*time.Second)
				if err := s.expectEnd(s.Watch(ctx, "new")); !errors.Is(err, want) {
					s.t.Errorf("got %v, want %v", err, want)
				}
				cancel()
				s.expect(running[i], s.put("key"))
				read(running[i+1])
				s.expectOpen(0)
			}
		})
	}
}

func TestOnlyAnOldServersPermissionDeniedCallsForALogin(t *testing.T) {
	for _, old := range []bool{true, false} {
		play(t, func(s *script) {
			s.opener.OldServer, s.usual = old, refusing("secret", rpctypes.ErrGRPCPermissionDenied)
			running, want := s.watch("key"), 0
			for range 3 {
				if err := s.expectEnd(s.watch("secret")); !errors.Is(err, rpctypes.ErrPermissionDenied) {
					s.t.Errorf("got %v", err)
				}
				s.wait(time.Minute)
			}
			if old {
				want = 4
				s.change(func() { s.streams[3].member = refusing("*", rpctypes.ErrGRPCPermissionDenied) })
				allowed := s.watch("allowed")
				s.expect(allowed, s.put("allowed"))
			}
			s.expect(running, s.put("key"))
			if s.opener.Logins() != want || s.dialed() != want+1 {
				s.t.Errorf("old=%t: %d logins and %d streams", old, s.opener.Logins(), s.dialed())
			}
		})
	}
}

type versionlessAttempt struct{ stream.Attempt }

func (versionlessAttempt) OrdersProgress(context.Context, uint64) (orders, known bool) {
	return false, false
}

type slowVersionAttempt struct{ stream.Attempt }

func (slowVersionAttempt) OrdersProgress(ctx context.Context, _ uint64) (orders, known bool) {
	<-ctx.Done()
	return false, false
}

func TestADeniedWatchThatWaitsForTheVersionHoldsUpNoOther(t *testing.T) {
	play(t, func(s *script) {
		s.wrapAttempts(func(a stream.Attempt) stream.Attempt { return slowVersionAttempt{a} })
		s.usual = refusing("secret", rpctypes.ErrGRPCPermissionDenied)
		go s.Watch(s.t.Context(), "secret")
		s.wait(time.Second)
		began := time.Now()
		s.watch("key")
		if took := time.Since(began); took > s.roundTrip {
			s.t.Errorf("opening took %v", took)
		}
	})
}

func TestAServerOfUnknownVersionSeldomCallsForALogin(t *testing.T) {
	play(t, func(s *script) {
		s.wrapAttempts(func(a stream.Attempt) stream.Attempt { return versionlessAttempt{a} })
		s.usual = refusing("secret", rpctypes.ErrGRPCPermissionDenied)
		for range 90 {
			if err := s.expectEnd(s.watch("secret")); !errors.Is(err, rpctypes.ErrPermissionDenied) {
				s.t.Fatalf("got %v", err)
			}
			s.wait(time.Second)
		}
		if n := s.opener.Logins(); n != 2 {
			s.t.Errorf("90 s of forbidden watches took %d logins, want 2", n)
		}
	})
}
