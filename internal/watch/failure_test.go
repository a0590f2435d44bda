package watch

import (
	"context"
	"errors"
	"slices"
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
				s.wait(time.Second)
				s.expectOpen(0)
			}
		})
	}
}

func TestWatchesStartHoweverOftenALoginIsNeeded(t *testing.T) {
	play(t, func(s *script) {
		for i := range 30 {
			s.change(func() {
				for _, open := range s.streams {
					open.member = refusing("*", rpctypes.ErrGRPCAuthOldRevision)
				}
			})
			began := time.Now()
			s.expect(s.watch("key"))
			if took := time.Since(began); took > 10*s.roundTrip {
				s.t.Fatalf("watch %d took %v", i, took)
			}
		}
	})
}

func TestRolesThatKeepChangingAfterEachLoginEndNoWatch(t *testing.T) {
	play(t, func(s *script) {
		s.opener.LogsIn = true
		s.change(func() { s.next = slices.Repeat([]member{refusing("*", rpctypes.ErrGRPCAuthOldRevision)}, 20) })
		s.expect(s.watch("key"), s.put("key"))
	})
}

func TestAStaleTokenOfTheProgramsOwnIsTriedOnANewStream(t *testing.T) {
	stale := refusing("*", rpctypes.ErrGRPCInvalidAuthToken)
	play(t, func(s *script) {
		s.opener.NoPassword = true
		running := s.watch("key")
		s.change(func() { s.streams[0].member = stale })
		s.expect(s.watch("new"), s.put("new"))

		s.change(func() { s.streams[1].member, s.usual = stale, stale })
		if err := s.expectEnd(s.watch("new")); !errors.Is(err, rpctypes.ErrInvalidAuthToken) || s.dialed() != 3 {
			s.t.Errorf("with no newer token, got %v after %d streams", err, s.dialed())
		}
		s.expect(running, s.put("key"))
	})
}

func TestAWatchThatNeededALoginGoesFirstOnTheNewStream(t *testing.T) {
	play(t, func(s *script) {
		s.watchMany(100, "key")
		s.wait(time.Second)
		s.change(func() { s.streams[0].member, s.readTime = refusing("*", rpctypes.ErrGRPCInvalidAuthToken), time.Second })
		began := time.Now()
		s.expect(s.watch("new"))
		s.do(func() {
			if first, took := s.streams[1].requests[0].GetCreateRequest().Key, time.Since(began); string(first) != "new" || took >= maxHold {
				s.t.Errorf("the first create was for %q, and the watch took %v", first, took)
			}
		})
	})
}

func TestBehindAProxyAStaleTokenEndsANewWatchThatWouldGetNoAnswer(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		running := s.watch("key")
		s.wait(time.Second)
		s.change(func() { s.streams[0].refuse = map[string]error{"new": rpctypes.ErrGRPCInvalidAuthToken} })
		if err := s.expectEnd(s.watch("new")); !errors.Is(err, rpctypes.ErrInvalidAuthToken) {
			s.t.Errorf("got %v", err)
		}
		s.expect(running, s.put("key"))
	})
}
