package watch

import (
	"errors"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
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
				s.wait(tickInterval)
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
				if n := s.dialed(); n < 2 || to.dialErr == nil && n > 12 || s.stream(0).Err() != nil {
					s.t.Errorf("%d streams were dialed, and the first has ended with %v", n, s.stream(0).Err())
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
		s.wait(tickInterval)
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
		s.wait(2 * s.roundTrip) // one for the server's kind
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

func TestOnlyTheFirstReplacementsThatAreBehindTooAreFollowedAtOnce(t *testing.T) {
	play(t, func(s *script) {
		s.watch("key")
		s.change(func() { s.streams[0].stuckAt, s.usual.stuckAt = 1, 1 })
		s.opener.SetCluster(stream.Reading{Revision: s.put("key")})
		s.notify(0, stream.ErrMove)
		s.wait(firstHedge / 2)
		s.expectOpen(0, 1, 2, 3)
		s.wait(time.Minute)
		if n := s.dialed(); n > 15 {
			s.t.Errorf("a minute took %d streams", n)
		}
	})
}

func TestStreamsThatAreNotBehindStay(t *testing.T) {
	for name, tc := range map[string]struct {
		member
		start int64
		idle  bool
	}{
		"healthy":                {},
		"proxy":                  {member: member{proxy: true}},
		"kine":                   {member: member{kine: true}},
		"next revision, if idle": {start: 2, idle: true},
		"future revision":        {start: 1 << 40},
		"no progress":            {member: member{ignoresProgress: true}},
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
				s.expectOpen(0)
			})
		})
	}
}

func TestAQuietWatchOutlivesAServerThatStopsAnsweringProgressRequests(t *testing.T) {
	for name, server := range map[string]member{"member": {}, "kine": {kine: true}} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.usual = server
				s.readQuorum(true)
				ch := s.watch("key")
				_ = s.RequestProgress(s.t.Context())
				s.wait(time.Second)
				read(ch)
				s.change(func() { s.streams[0].ignoresProgress = true })
				s.compactPast()
				s.wait(time.Minute)
				s.expect(ch, s.put("key"))
			})
		})
	}
}

func TestMovesThatDoNotHelpBecomeRare(t *testing.T) {
	play(t, func(s *script) {
		s.roundTrip = 2 * lagTicks * tickInterval
		s.readQuorum(true)
		ch := s.watch("key")
		for range 600 {
			s.wait(time.Second)
			s.put("other")
		}
		s.expect(ch, s.put("key"))
		if n := len(s.opener.Events()); n < 2 || n > 10 {
			s.t.Errorf("%d moves in ten minutes, want 2 to 10", n)
		}
	})
}

func TestAStreamWhoseConnectionCarriesDataIsNotBehind(t *testing.T) {
	play(t, func(s *script) {
		s.opener.Receiving = true
		s.readQuorum(true)
		s.watch("key")
		s.change(func() { s.streams[0].frozen = true })
		s.put("key")
		s.wait(time.Minute)
		s.expectOpen(0)
	})
}

func TestAWatchThatIsLeftBehindDelaysNoReconnect(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		s.watch("quiet")
		busy := s.watch("busy")
		s.compactPast()
		s.expect(busy, s.put("busy"))
		s.notify(0, stream.ErrMove)
		s.wait(time.Minute)
		s.expectOpen(0, 1)

		s.change(func() { s.next = []member{{dialErr: errReset}, {dialErr: errReset}} })
		s.stream(1).Break(errReset)
		s.wait(500 * time.Millisecond)
		s.expect(busy, s.put("busy"))
	})
}

func TestAReplacementFollowsSoonAfterOthersHaveLongFailed(t *testing.T) {
	play(t, func(s *script) {
		s.readQuorum(true)
		ch := s.watch("key")
		s.change(func() { s.streams[0].frozen, s.usual.dialErr = true, errReset })
		missed := s.put("key")
		s.wait(45 * time.Second)
		s.change(func() { s.usual.dialErr = nil })
		s.wait(2 * maxBackoff)
		s.expect(ch, missed)
	})
}

func TestAStreamThatDeliversEventsLateIsNotBehind(t *testing.T) {
	play(t, func(s *script) {
		s.readQuorum(true)
		ch := s.watch("key")
		s.change(func() { s.streams[0].frozen, s.committed = true, 1000 })
		for revision := int64(2); revision < 30; revision++ {
			s.stream(0).Respond(&pb.WatchResponse{
				Header:  &pb.ResponseHeader{Revision: revision},
				WatchId: s.stream(0).watchers[0].id,
				Events:  []*mvccpb.Event{{Kv: &mvccpb.KeyValue{ModRevision: revision}}},
			})
			s.expect(ch, revision)
			s.wait(time.Second)
		}
		s.expectOpen(0)
	})
}
