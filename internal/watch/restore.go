package watch

import (
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// maxHold is how long a new stream's watches wait for the check for a restore. It
// goes on after that, so that a call which hangs costs them no more.
const maxHold = 250 * time.Millisecond

// A mark is a point in the cluster's history: at the raft entry index, the store's
// revision was at most revision.
//
// No entry raises the revision by more than one, so from there on the index grows at
// least as fast. A snapshot restore keeps the revision and starts the index afresh,
// which shows even after the store has overtaken the watches.
type mark struct {
	cluster, index uint64
	revision       int64
}

type lineage int

const (
	// unproven is for a member that has not got to the mark, and may only be lagging.
	unproven lineage = iota
	continued
	restored
)

// compare says whether the member that gave s continues m's history.
func (m *mark) compare(s *pb.StatusResponse) lineage {
	written := s.GetHeader().GetRevision() - m.revision
	switch index := max(s.RaftIndex, s.RaftAppliedIndex); {
	case s.GetHeader().GetClusterId() != m.cluster:
		return unproven
	case index >= m.index+uint64(max(written, 0)):
		return continued
	case written > 0:
		return restored
	default:
		return unproven
	}
}

// mark returns the group's mark. It runs without the lock.
func (f *feed) mark() (m *mark) {
	f.stream.Update(func() { m = f.group.mark })
	return m
}

// checkRestore ends the watches if the cluster has been restored since the group's mark,
// and then releases f's session. It runs without the lock, and fails if the status
// cannot be had.
func (f *feed) checkRestore() error {
	g := f.group
	release := func() { f.stream.Update(f.session.resume) }
	defer release()
	defer time.AfterFunc(maxHold, release).Stop()

	m := f.mark()
	if m == nil {
		return nil
	}
	// A store that stays below the mark proves nothing, until quorum reads show the
	// rollback and the group gives the mark up.
	status, err := f.askStatus(0, func(s *pb.StatusResponse) bool { return m.compare(s) != unproven || f.mark() != m })
	if err != nil || m.compare(status) != restored {
		return err
	}

	// After --mark-compacted, the server itself ends every watch.
	var key []byte
	var newest int64
	f.stream.Update(func() {
		for w := range g.set.watches {
			if w.begun && w.next > newest {
				key, newest = w.request.Key, w.next
			}
		}
	})
	compacted := newest > 0 && f.isCompacted(key, newest)
	f.stream.Update(func() {
		if g.mark != m {
			return // the restore has been dealt with
		}
		g.mark = nil
		if newest > 0 && !compacted {
			why := fmt.Sprintf("it was restored from a snapshot (the raft index is %d at revision %d, and was %d at revision %d)",
				status.RaftIndex, status.Header.Revision, m.index, m.revision)
			g.rolledBack(func(w *watch) bool { return w.begun }, why)
		}
	})
	return nil
}
