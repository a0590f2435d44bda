package watch

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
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
		s.wait(tickInterval)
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
