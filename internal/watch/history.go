package watch

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/retry"
)

// maxHold is how long a new stream's watches wait for checkHistory. That
// goes on after that, so that a call which hangs costs them no more.
const maxHold = 250 * time.Millisecond

// A milestone is a point in the cluster's history: at the raft entry index, the store's
// revision was at most revision.
//
// No entry raises the revision by more than one, so from there on the index grows at
// least as fast. A snapshot restore keeps the revision and starts the index afresh,
// which shows even after the store has overtaken the watches.
type milestone struct {
	cluster, index uint64
	revision       int64
}

type lineage int

const (
	// unproven is for a member that has not got to the milestone, and may only be lagging.
	unproven lineage = iota
	continued
	restored
)

// compare says whether the member that gave s continues m's history.
func (m *milestone) compare(s *pb.StatusResponse) lineage {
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

// milestone returns the group's milestone. It runs without the lock.
func (f *feed) milestone() (m *milestone) {
	f.stream.Update(func() { m = f.group.milestone })
	return m
}

// A past is what a group had seen of the cluster's history at one moment.
type past struct {
	watches   []*watch   // those that had begun
	revision  int64      // the newest that one of them had reached, or zero
	key       []byte     // that watch's, which the user may read
	milestone *milestone // or nil
	cluster   uint64     // the watches', or zero if that is unknown
	at        time.Time
}

func (g *group) past() past {
	p := past{milestone: g.milestone, cluster: g.owner.cfg.Opener.Cluster().ID, at: time.Now()}
	if p.cluster == 0 && p.milestone != nil { // member health is off
		p.cluster = p.milestone.cluster
	}
	for w := range g.set.watches {
		if !w.begun {
			continue
		}
		p.watches = append(p.watches, w)
		if w.next-1 > p.revision {
			p.key, p.revision = w.request.Key, w.next-1
		}
	}
	return p
}

// isAbove reports whether a watch had got past revision, which is zero if it is unknown.
func (p past) isAbove(revision int64) bool { return revision > 0 && revision < p.revision }

// checkHistory ends p's watches if the cluster has been rolled back or restored since p,
// and then releases f's session. It runs without the lock, and reports whether asking
// again is of any use.
func (f *feed) checkHistory(p past) (mayAsk bool) {
	release := func() { f.stream.Update(f.session.resume) }
	defer release()
	defer time.AfterFunc(maxHold, release).Stop()

	var below bool
	var err error
	f.persist(func() bool {
		below, err = f.storeIsBelow(p)
		return err == nil || refusedForGood(err)
	})
	if below {
		f.fellBelow(p)
		return true
	}
	if err != nil {
		f.group.owner.running.Go(func() { f.checkByProbes(p) })
	}
	if p.milestone == nil {
		return err == nil
	}
	// A store that stays below the milestone proves nothing.
	status, err := f.askStatus(0, func(s *pb.StatusResponse) bool {
		return p.milestone.compare(s) != unproven || f.milestone() != p.milestone
	})
	if err != nil || p.milestone.compare(status) != restored {
		return err == nil
	}
	if p.revision > 0 && f.isCompacted(p.key, p.revision+1) {
		p.watches = nil // after --mark-compacted, the server itself ends every watch
	}
	f.rolledBack(p, fmt.Sprintf("it was restored from a snapshot (the raft index is %d at revision %d, and was %d at revision %d)",
		status.RaftIndex, status.Header.Revision, p.milestone.index, p.milestone.revision))
	return true
}

// storeIsBelow reports whether the store lacks p's revision. A lagging member shows old
// revisions too, but not to a linearizable read.
func (f *feed) storeIsBelow(p past) (bool, error) {
	if p.revision == 0 {
		return false, nil
	}
	_, err := f.readAt(p.key, p.revision)
	if err == nil || errclass.Is(err, rpctypes.ErrCompacted) {
		return false, nil
	}
	if errclass.Is(err, rpctypes.ErrFutureRev) { // which does not say from which cluster it is
		header, err := f.readAt(p.key, 0)
		return err == nil && (p.cluster == 0 || header.GetClusterId() == p.cluster), err
	}
	// A token from before a restore hangs the read, but the probes need none.
	if below, known := f.probesAreBelow(p); known {
		return below, nil
	}
	return false, err
}

// probesAreBelow is storeIsBelow by the latest reading, if that was sent since p.
func (f *feed) probesAreBelow(p past) (below, known bool) {
	c := f.group.owner.cfg.Opener.Cluster()
	known = c.Linearizable && c.ID == p.cluster && c.ReadAt.After(p.at)
	return known && c.Revision < p.revision, known
}

// checkByProbes stands in for a check that is refused, since probes need no permission.
// It waits a while for their next reading, and runs without the lock.
func (f *feed) checkByProbes(p past) {
	ctx, cancel := context.WithTimeout(f.stream.Context(), statusInterval)
	defer cancel()
	for retry.Sleep(ctx, minStatusInterval) {
		below, known := f.probesAreBelow(p)
		if below {
			f.fellBelow(p)
		}
		if known {
			return
		}
	}
}

func (f *feed) fellBelow(p past) {
	f.rolledBack(p, fmt.Sprintf("the store has not got to revision %d, which a watch had reached", p.revision))
}

// rolledBack ends p's watches. Later ones go on in the new history.
func (f *feed) rolledBack(p past, why string) {
	err := fmt.Errorf("%w: its history was rolled back: %s; list again and start a new watch", errclass.ErrClusterChanged, why)
	g, last := f.group, failure(err)
	g.Update(func() {
		if g.milestone == p.milestone {
			g.milestone = nil
		}
		if slices.ContainsFunc(p.watches, g.set.has) { // or else another stream has found it first
			g.owner.cfg.Opener.Report(nil, event.ClusterChanged, err)
		}
		for _, w := range p.watches {
			g.set.end(w, last)
		}
	})
}
