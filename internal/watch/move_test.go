package watch

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

func refusing(key string, err error) member { return member{refuse: map[string]error{key: err}} }

func TestDuringAMoveEachEventComesAtOnceAndOnce(t *testing.T) {
	for name, to := range map[string]member{"member": {}, "no progress": {ignoresProgress: true}, "proxy": {proxy: true}} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				all := s.watchMany(3, "key")
				s.change(func() { s.usual = to })
				s.notify(0, stream.ErrMove)
				for range 50 {
					revision := s.put("key")
					for _, ch := range all {
						s.expect(ch, revision)
					}
					s.wait(s.roundTrip / 2)
				}
				if name != "member" { // nothing proves that the watches have caught up
					s.wait(catchUpTicks * tickInterval)
				}
				s.expectOpen(1)
				s.expect(all[0], s.put("key"))
				s.expectReports(event.StreamMoved)
			})
		})
	}
}

func TestTheOldStreamStaysIfItsReplacementFails(t *testing.T) {
	for name, to := range map[string]member{
		"no connection":  {dialErr: errReset},
		"no leader":      {dialErr: rpctypes.ErrGRPCNoLeader},
		"wrong password": {dialErr: rpctypes.ErrGRPCAuthFailed},
		"no permission":  refusing("*", rpctypes.ErrGRPCPermissionDenied),
		"stale token":    refusing("*", rpctypes.ErrGRPCInvalidAuthToken),
		"frozen":         {frozen: true},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.readQuorum(true)
				ch := s.Watch(clientv3.WithRequireLeader(s.t.Context()), "key")
				s.change(func() { s.usual = to })
				s.notify(0, stream.ErrMove)
				for range 60 {
					s.wait(time.Second)
					s.expect(ch, s.put("key"))
				}
				s.expect(s.Watch(clientv3.WithRequireLeader(s.t.Context()), "new"))
				if n := s.dialed(); n < 2 || to.dialErr == nil && n > 12 || s.stream(0).ctx.Err() != nil {
					s.t.Errorf("%d streams were dialed, and the first has ended with %v", n, s.stream(0).ctx.Err())
				}
				s.expectReports()
			})
		})
	}
}

func TestAReplacementThatHangsGetsAnotherBesideIt(t *testing.T) {
	play(t, func(s *script) {
		ch := s.watch("key")
		s.change(func() { s.streams[0].frozen, s.next = true, []member{{frozen: true}} })
		s.notify(0, stream.ErrMove)
		missed := s.put("key")
		s.wait(firstHedge - time.Millisecond)
		s.expectOpen(0, 1)
		s.wait(500 * time.Millisecond)
		s.expect(ch, missed)
		s.expectOpen(2)
	})
}

func TestAMoveGetsThroughOnASlowLink(t *testing.T) {
	play(t, func(s *script) {
		s.roundTrip = 10 * time.Second
		ch := s.watch("key")
		s.change(func() { s.streams[0].frozen = true })
		s.notify(0, stream.ErrMove)
		missed := s.put("key")
		s.wait(s.roundTrip)
		s.expect(ch, missed)
	})
}

func TestACompactionThatOnlyTheReplacementSuffersEndsNoWatch(t *testing.T) {
	play(t, func(s *script) {
		s.readQuorum(true)
		quiet := s.watchMany(1000, "quiet")
		s.change(func() { s.streams[0].frozen = true })
		s.compactPast()
		recent := s.Watch(s.t.Context(), "recent", clientv3.WithRev(3)) // it takes a move to confirm this one
		s.wait(5 * time.Second)
		s.expectOpen(0, 1)
		s.expect(recent, s.put("recent"))

		s.change(func() { s.streams[0].frozen = false })
		s.wait(5 * time.Second)
		s.expectOpen(1)
		revision := s.put("quiet")
		for _, ch := range quiet {
			s.expect(ch, revision)
		}
	})
}

func TestAWatchThatCannotLeaveADeadStreamSaysWhyInTheEnd(t *testing.T) {
	for want, to := range map[error]member{
		rpctypes.ErrCompacted:        {},
		rpctypes.ErrPermissionDenied: refusing("*", rpctypes.ErrGRPCPermissionDenied),
	} {
		play(t, func(s *script) {
			s.readQuorum(true)
			ch := s.watch("key")
			s.change(func() { s.streams[0].frozen, s.usual = true, to })
			s.compactPast()
			s.notify(0, stream.ErrMove)
			s.wait(25 * time.Second)
			s.expect(ch)
			s.wait(15 * time.Second)
			if err := s.expectEnd(ch); !errors.Is(err, want) {
				s.t.Errorf("got %v, want %v", err, want)
			}
		})
	}
}

func TestAStreamThatFallsBehindTheClusterMovesUntold(t *testing.T) {
	for name, bad := range map[string]member{"frozen": {frozen: true}, "isolated": {stuckAt: 1}} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.readQuorum(false)
				ch := s.watch("key")
				for round := range 5 { // moves that help never slow the next
					s.wait(time.Minute)
					if bad.stuckAt > 0 {
						bad.stuckAt = s.put("other")
					}
					s.change(func() { s.streams[2*round].member, s.next = bad, []member{bad} })
					missed := s.put("key")
					s.wait(10 * time.Second)
					s.expect(ch, missed)
					s.expectOpen(2*round + 2)
				}
			})
		})
	}
}

func TestStreamsThatAreNotBehindStayOrMoveEverMoreSeldom(t *testing.T) {
	for name, tc := range map[string]struct {
		member
		start      int64
		idle       bool
		maxStreams int
	}{
		"healthy":                {maxStreams: 1},
		"proxy":                  {member: member{proxy: true}, maxStreams: 1},
		"next revision, if idle": {start: 2, idle: true, maxStreams: 1},
		"future revision":        {start: 1 << 40, maxStreams: 10},
		"no progress":            {member: member{ignoresProgress: true}, maxStreams: 10},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.usual = tc.member
				s.readQuorum(true)
				ch := s.watch("key", clientv3.WithRev(tc.start))
				for range 600 {
					if s.wait(time.Second); !tc.idle {
						s.put("other")
					}
				}
				s.expect(ch)
				if n := s.dialed(); n > tc.maxStreams {
					s.t.Errorf("%d streams in ten minutes, want at most %d", n, tc.maxStreams)
				}
				s.expectOpen(s.dialed() - 1)
			})
		})
	}
}

// receivingOpener's connections are all busy with a large message.
type receivingOpener struct{ stream.Opener }

type receivingAttempt struct{ stream.Attempt }

func (o receivingOpener) NewAttempt(prev stream.Attempt, req stream.Request) stream.Attempt {
	return receivingAttempt{o.Opener.NewAttempt(prev, req)}
}

func (receivingAttempt) Receiving() bool { return true }

func TestAStreamWhoseConnectionCarriesDataIsNotBehind(t *testing.T) {
	play(t, func(s *script) {
		s.Watcher.(*watcher).cfg.Opener = receivingOpener{s.opener}
		s.readQuorum(true)
		s.watch("key")
		s.change(func() { s.streams[0].frozen = true })
		s.put("key")
		s.wait(time.Minute)
		s.expectOpen(0)
	})
}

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
