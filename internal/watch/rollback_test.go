package watch

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

func (s *script) expectRolledBack(ch clientv3.WatchChan) {
	s.t.Helper()
	err := s.expectEnd(ch)
	if !errors.Is(err, errclass.ErrClusterChanged) || errclass.Of(err) != errclass.ClusterChanged ||
		!strings.Contains(err.Error(), "rolled back") || !strings.Contains(err.Error(), "list again") {
		s.t.Errorf("got %v, want ErrClusterChanged for a rollback", err)
	}
}

func (s *script) restore(revision, compacted int64) {
	s.reset()
	s.change(func() { s.history, s.committed, s.compacted = nil, revision, compacted })
}

func TestARollbackEndsTheWatchesThatWerePastIt(t *testing.T) {
	play(t, func(s *script) {
		s.readQuorum(true)
		s.change(func() { s.committed = 100 })
		busy, listed, future := s.watch("key"), s.watch("quiet", clientv3.WithRev(101)), s.watch("quiet", clientv3.WithRev(200))
		s.expect(busy, s.put("key"))
		s.restore(50, 0)
		after := s.watch("key")
		s.wait(10 * time.Second)

		s.expectRolledBack(busy)
		s.expectRolledBack(listed)
		s.expect(future)
		s.expect(after, s.put("key"))
		s.expectReports(event.StreamInterrupted, event.ClusterChanged, event.StreamResumed)
	})
}

func TestARollbackIsNoticedThoughReadsFailAtFirst(t *testing.T) {
	play(t, func(s *script) {
		s.committed = 100
		ch := s.watch("key")
		s.change(func() { s.readErrs = []error{rpctypes.ErrGRPCNoLeader, errors.New("unknown")} })
		s.restore(50, 0)
		s.wait(10 * time.Second)
		s.expectRolledBack(ch)
	})
}

func TestARollbackBehindAProxyIsNoticedWithNoStatus(t *testing.T) {
	for _, err := range []error{rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCTimeout} {
		play(t, func(s *script) {
			s.committed, s.usual.proxy, s.statusErr = 100, true, err
			s.readQuorum(true)
			ch := s.watch("key")
			s.wait(time.Minute)
			s.change(func() { s.committed = 50 })
			s.wait(2 * statusInterval)
			s.expectRolledBack(ch)
		})
	}
}

func TestNoEventOfARestoredStoreComesBeforeAPromptCheck(t *testing.T) {
	play(t, func(s *script) {
		s.committed = 100
		ch := s.watch("key")
		s.wait(time.Second)
		s.change(func() { s.lead, s.readTime = -90, maxHold/2 })
		s.restore(100, 0)
		s.put("key")
		s.wait(time.Second)
		s.expectRolledBack(ch)
	})
}

func TestAMemberThatLagsIsNoRollback(t *testing.T) {
	play(t, func(s *script) {
		s.readQuorum(true)
		ch := s.watch("key")
		s.expect(ch, s.put("key"), s.put("key"))
		s.change(func() { s.usual.stuckAt = 1 })
		s.reset()
		s.wait(time.Minute)
		s.change(func() {
			for _, open := range s.streams {
				open.stuckAt = 0
			}
		})
		s.expect(ch, s.put("key"))
	})
}

func TestARestoreWithABumpedRevisionIsACompaction(t *testing.T) {
	play(t, func(s *script) {
		s.readQuorum(true)
		ch := s.watch("key")
		s.wait(time.Second)
		s.change(func() { s.lead = -990 })
		s.restore(1000, 1000)
		s.wait(time.Minute)
		if err := s.expectEnd(ch); !errors.Is(err, rpctypes.ErrCompacted) {
			s.t.Errorf("got %v, want ErrCompacted", err)
		}
	})
}

func TestOnlyAWatchThatNeverBeganGoesOnInAnotherCluster(t *testing.T) {
	play(t, func(s *script) {
		running := s.watch("key")
		s.change(func() { s.streams[0].frozen = true })
		time.AfterFunc(time.Second, func() { s.stream(0).Break(errclass.ErrClusterChanged) })
		waiting := s.watch("key")
		if err := s.expectEnd(running); !errors.Is(err, errclass.ErrClusterChanged) {
			s.t.Errorf("got %v, want ErrClusterChanged", err)
		}
		s.expect(waiting, s.put("key"))
		s.expectOpen(1)
	})
}

func TestAReadThatReachesAnotherClusterShowsNoRollback(t *testing.T) {
	for _, knownToHealth := range []uint64{1, 0} {
		play(t, func(s *script) {
			s.opener.SetCluster(stream.Reading{ID: knownToHealth})
			ch := s.watch("key")
			s.wait(time.Second)
			s.change(func() { s.readsFrom, s.readErrs = 2, []error{rpctypes.ErrGRPCFutureRev} })
			s.reset()
			s.wait(time.Second)
			s.expect(ch, s.put("key"))
		})
	}
}

func TestProbesShowARollbackIfEveryReadFails(t *testing.T) {
	play(t, func(s *script) {
		s.committed = 100
		s.readQuorum(true)
		ch := s.watch("key")
		s.change(func() { s.readErrs = slices.Repeat([]error{context.DeadlineExceeded}, 100) })
		s.restore(50, 0)
		s.wait(10 * time.Second)
		s.expectRolledBack(ch)
	})
}

// The restore has also taken back the permission for the one key that the check reads.
func TestProbesShowARollbackIfTheReadIsDenied(t *testing.T) {
	play(t, func(s *script) {
		s.committed = 100
		s.readQuorum(true)
		ch := s.watch("key")
		s.wait(time.Second)
		s.change(func() { s.readErrs = []error{rpctypes.ErrGRPCPermissionDenied} })
		s.restore(50, 0)
		s.wait(10 * time.Second)
		s.expectRolledBack(ch)
	})
}

func TestARollbackBehindAProxyIsNoticedAfterACheckWasDenied(t *testing.T) {
	play(t, func(s *script) {
		s.committed, s.usual.proxy = 100, true
		s.readQuorum(true)
		ch := s.watch("key")
		s.wait(time.Second)
		s.change(func() { s.statusErr = rpctypes.ErrGRPCPermissionDenied })
		s.put("other")
		s.wait(time.Minute)
		s.expect(ch)
		s.change(func() { s.committed = 50 })
		s.wait(2 * statusInterval)
		s.expectRolledBack(ch)
	})
}
