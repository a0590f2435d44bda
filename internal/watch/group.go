package watch

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// maxBackoff is the longest wait after a stream has failed.
	maxBackoff = 1500 * time.Millisecond
	// A replacement that does not answer gets another beside it after firstHedge.
	// The wait doubles, so that one gets through on a link that is merely slow.
	firstHedge = time.Second
	maxHedge   = 30 * time.Second
	// maxCandidates is low because each of them carries a copy of every event.
	maxCandidates = 3
)

// A group serves the watches whose contexts have the same metadata, and ends with
// the last of them. It is a stream.Engine, and its supervisor's lock guards it.
//
// Each candidate is given every watch, and the first to confirm one is promoted. A
// retired stream loses each watch once that has caught up on the primary, and is
// dropped when it has none. So no stream is cut while a watch depends on it.
type group struct {
	*stream.Supervisor
	owner       *watcher
	key         string
	unhook      func() bool // stops listening for the client's end
	needsLeader bool

	set   set
	feeds []*feed // oldest first
	// refused is the latest watch that has to wait for another stream, until it is served; or nil.
	refused *watch
	// progressSent is closed once a reader's progress request is being sent, or g has ended.
	progressSent chan struct{}

	schedule  schedule
	milestone *milestone // nil until a member's status has given one
}

func newGroup(ctx context.Context, owner *watcher, key string) *group {
	g := &group{
		owner: owner, key: key, needsLeader: stream.RequiresLeader(ctx),
		set: newSet(), schedule: schedule{tickAt: time.Now().Add(tickInterval), lagLimit: lagTicks},
	}
	g.Supervisor = stream.NewSupervisor(context.WithoutCancel(ctx), stream.Config{
		Opener:        owner.cfg.Opener,
		Method:        compat.MethodWatch,
		MaxBackoff:    maxBackoff,
		HedgeGap:      func(elapsed time.Duration) time.Duration { return min(firstHedge+elapsed, maxHedge) },
		MaxCandidates: maxCandidates,
		Go:            owner.running.Go,
	}, g)
	return g
}

// add starts w, which ends at once if the client has been closed.
func (g *group) add(w *watch) {
	g.set.add(w)
	closed := g.owner.cfg.Closed
	if g.unhook == nil {
		g.unhook = context.AfterFunc(closed, func() { g.Update(func() { g.endAll(errclass.ErrConnClosing) }) })
	}
	if closed.Err() != nil {
		g.endAll(errclass.ErrConnClosing)
	}
}

// endAll ends g and its watches, and tells the readers of err if that is not nil.
func (g *group) endAll(err error) {
	g.Stop() // first, to spare a cancel request for each watch
	g.set.endIf(func(*watch) bool { return true }, err)
	if g.unhook != nil {
		g.unhook()
	}
	g.releaseRequesters()
	g.owner.forget(g)
}

// requestProgress returns progressSent.
func (g *group) requestProgress() chan struct{} {
	if g.progressSent == nil {
		g.progressSent = make(chan struct{})
	}
	g.set.requestProgress()
	return g.progressSent
}

func (g *group) releaseRequesters() {
	if g.progressSent != nil {
		close(g.progressSent)
		g.progressSent = nil
	}
}

// NewHandler implements stream.Engine.
func (g *group) NewHandler(s *stream.Stream) stream.Handler[pb.WatchRequest, pb.WatchResponse] {
	// A restore ends all streams, so there has been none if one has just refused a watch.
	unbroken := g.refused != nil && len(g.feeds) > 0
	mayBeRestored := g.milestone != nil && !unbroken
	f := &feed{stream: s, group: g, session: g.set.open(mayBeRestored), answered: make(chan struct{})}
	if g.Moving() {
		f.minRevision = g.owner.cfg.Opener.Cluster().Revision
	}
	g.feeds = append(g.feeds, f)
	before := g.past()
	g.owner.running.Go(func() { f.inquire(before) })
	return f
}

// Step implements stream.Engine.
func (g *group) Step(now time.Time) time.Time {
	if g.needsLeader && g.Leaderless(now) {
		g.endAll(rpctypes.ErrNoLeader)
		return time.Time{}
	}
	if !now.Before(g.schedule.tickAt) {
		g.tick(now)
	}
	if len(g.set.watches) == 0 {
		g.endAll(nil)
		return time.Time{}
	}
	if i := slices.IndexFunc(g.feeds, (*feed).works); i >= 0 {
		g.feeds[i].stream.Promote()
	}
	switch w := g.refused; {
	case w == nil:
	case w.served():
		g.LoginHelped()
		g.refused = nil
	case !g.set.has(w):
		g.refused = nil
	}
	for _, f := range slices.Clone(g.feeds) {
		f.dropIfUseless()
	}
	for _, f := range g.feeds {
		f.readIfNeeded()
		if len(f.session.outbox) > 0 {
			f.stream.Flush()
		}
	}
	if g.set.unplaced {
		g.set.unplaced = false
		g.Want()
	}
	return g.schedule.tickAt
}

// Failed implements stream.Engine.
func (g *group) Failed(err error) {
	switch {
	case errors.Is(err, errclass.ErrClusterChanged):
		// The watches that no server has confirmed start over in the new cluster.
		g.set.endIf(func(w *watch) bool { return w.confirmed }, err)
		g.set.namesCluster, g.milestone = false, nil
		g.Want()
	case errclass.Of(err) == errclass.Closed:
		g.endAll(err)
	default:
		g.set.endIf(func(w *watch) bool { return len(w.subs) == 0 }, err)
		g.set.unplaced = false
	}
}

// primary returns the feed of the stream in use, or nil.
func (g *group) primary() *feed {
	for _, f := range g.feeds {
		if f.stream.Primary() {
			return f
		}
	}
	return nil
}

// handOver moves the watches that have caught up to the primary.
func (g *group) handOver() {
	if f := g.primary(); f != nil && !f.stream.Doubted() {
		g.set.handOver(f.session)
	}
}
