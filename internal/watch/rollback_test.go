package watch

import (
	"errors"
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
		s.expectReports(event.StreamInterrupted, event.StreamResumed, event.ClusterChanged)
	})
}

func TestOnlyTwoLinearizableReadsInARowProveARollback(t *testing.T) {
	for name, reading := range map[string]func(n int, began time.Time) stream.Cluster{
		"not linearizable": func(int, time.Time) stream.Cluster { return stream.Cluster{Revision: 50, ReadAt: time.Now()} },
		"sent too early": func(n int, began time.Time) stream.Cluster {
			return stream.Cluster{Revision: 50, ReadAt: began.Add(time.Duration(n)), Linearizable: true}
		},
		"the same one": func(_ int, began time.Time) stream.Cluster {
			return stream.Cluster{Revision: 50, ReadAt: began.Add(3 * time.Second), Linearizable: true}
		},
		"every other": func(n int, _ time.Time) stream.Cluster {
			return stream.Cluster{Revision: int64(50 + n%2*50), ReadAt: time.Now(), Linearizable: true}
		},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.committed = 100
				began := time.Now()
				ch := s.watch("key")
				for n := range 10 {
					s.wait(3 * time.Second)
					s.opener.SetCluster(reading(n, began))
				}
				s.expect(ch, s.put("key"))
			})
		})
	}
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
