package watch

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/later"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// A replacement that does not answer gets another beside it after firstHedge.
	// The wait doubles, so that one gets through on a link that is merely slow.
	firstHedge = time.Second
	maxHedge   = 30 * time.Second
	// maxCandidates is how many replacements may be under way at once.
	maxCandidates = 3
)

// A group serves the watches whose contexts have the same metadata, and ends with
// the last of them.
//
// Each of its streams starts as a candidate, which is given every watch. The first
// to confirm one becomes the primary, and retires the others. A retired stream
// loses each watch once that has caught up on the primary, and is closed when it
// has none. So no stream is cut while a watch depends on it.
type group struct {
	owner       *watcher
	key         string
	ctx         context.Context // has the first watch's values, but not its end
	stop        context.CancelFunc
	unhook      func() bool // stops listening for the client's end
	needsLeader bool
	began       time.Time

	mu       later.Mutex
	set      set
	attempts []*attempt // oldest first
	primary  *attempt   // nil while there is none
	// progressSent is closed once a reader's progress request has been sent.
	progressSent chan struct{}

	// wanted is set from when a new stream is needed until one is the primary.
	wanted    bool
	prev      stream.Attempt // what the next attempt follows
	notBefore time.Time      // the end of the backoff
	hedgeAt   time.Time
	hedgeWait time.Duration

	lastErr     error // why the watches are waiting for a stream, or nil
	interrupted bool  // event.StreamInterrupted has been reported
	moveReason  error // why the stream in use is being left, or nil
	leader      stream.LeaderWait
	// staleStreams and oversized count the streams in a row that failed for their
	// token, and for the size of a response.
	staleStreams, oversized int

	timer    *time.Timer
	timerAt  time.Time
	schedule schedule

	lastReading time.Time // of the latest quorum read that checkHistory has used
}

func newGroup(ctx context.Context, owner *watcher, key string) *group {
	now := time.Now()
	g := &group{
		owner: owner, key: key, needsLeader: stream.RequiresLeader(ctx), began: now,
		set: newSet(), hedgeWait: firstHedge, schedule: newSchedule(now),
	}
	g.ctx, g.stop = context.WithCancel(context.WithoutCancel(ctx))
	g.mu.Lock()
	defer g.mu.Unlock()
	g.timer = time.AfterFunc(tickInterval, func() { g.update(g.onTimer) })
	g.unhook = context.AfterFunc(owner.cfg.Closed, func() { g.update(func() { g.endAll(errclass.ErrConnClosing) }) })
	return g
}

func (g *group) opener() stream.Opener { return g.owner.cfg.Opener }

// update runs f under the lock and acts on what it has changed. It reports false
// if the group has ended. The other methods need the lock, unless they take it.
func (g *group) update(f func()) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ctx.Err() != nil {
		return false
	}
	f()
	g.reconcile()
	return true
}

// endAll ends every watch, and tells the readers of err if that is not nil.
func (g *group) endAll(err error) {
	for len(g.attempts) > 0 {
		g.drop(g.attempts[0]) // first, to spare a cancel request for each watch
	}
	g.set.endIf(func(*watch) bool { return true }, err)
}

func (g *group) report(a *attempt, kind event.Kind, err error) {
	var about stream.Attempt
	if a != nil {
		about = a.Attempt
	}
	g.mu.Defer(func() { g.opener().Report(about, event.Event{Kind: kind, Err: err}) })
}

// reconcile opens, promotes and closes streams as the watches need.
func (g *group) reconcile() {
	if len(g.set.watches) == 0 {
		g.stop()
		g.timer.Stop()
		g.unhook()
		g.mu.Defer(func() { g.owner.forget(g) })
		return
	}
	if i := slices.IndexFunc(g.attempts, g.canPromote); i >= 0 {
		g.promote(g.attempts[i])
	}
	for i := len(g.attempts) - 1; i >= 0; i-- {
		switch a := g.attempts[i]; {
		case a.session == nil || len(a.denied) > 0: // too early to tell
		case a.session.retired && len(a.session.live) == 0:
			g.drop(a)
		case g.isCandidate(a) && a.session.idle(): // it has refused every watch
			g.drop(a)
			g.giveUp()
		}
	}
	for _, a := range g.attempts {
		if a.session != nil && len(a.session.outbox) > 0 {
			stream.Signal(a.wake)
		}
	}
	if g.set.unplaced {
		g.set.unplaced, g.wanted = false, true
	}
	now := time.Now()
	g.setTimer(now, g.openIfDue(now), g.leader.Deadline(), g.schedule.remindAt, g.schedule.tickAt)
}

// setTimer has onTimer run at the earliest of the times that are not zero.
func (g *group) setTimer(now time.Time, times ...time.Time) {
	at := slices.MinFunc(slices.DeleteFunc(times, time.Time.IsZero), time.Time.Compare)
	if !at.Equal(g.timerAt) {
		g.timerAt = at
		g.timer.Reset(at.Sub(now))
	}
}

func (g *group) onTimer() {
	now := time.Now()
	g.timerAt = time.Time{}
	if g.leader.Over(now) {
		g.endAll(rpctypes.ErrNoLeader)
		return
	}
	g.runSchedule(now)
}

func (g *group) isCandidate(a *attempt) bool {
	return a != g.primary && (a.session == nil || !a.session.retired)
}

// isHopeful reports whether a is a candidate with nothing against it.
func (g *group) isHopeful(a *attempt) bool { return g.isCandidate(a) && !a.suspect }

func (g *group) canPromote(a *attempt) bool {
	s := a.session
	return g.isHopeful(a) && s != nil && len(s.live) > 0 && (s.revision >= a.minRevision || s.kind == kindProxy)
}

func (g *group) promote(a *attempt) {
	g.primary, g.prev = a, a.Attempt
	for _, other := range slices.Clone(g.attempts) {
		switch {
		case other == a:
		case other.session == nil:
			g.drop(other)
		default:
			other.session.retire()
		}
	}
	if g.interrupted {
		g.report(a, event.StreamResumed, nil)
	} else if g.moveReason != nil {
		g.report(a, event.StreamMoved, g.moveReason)
	}
	g.wanted, g.hedgeWait = false, firstHedge
	g.lastErr, g.interrupted, g.moveReason = nil, false, nil
}

// giveUp calls off a move that cannot work, unless another candidate is trying.
// The streams that are open stay, until there is a new reason to leave them.
func (g *group) giveUp() {
	if slices.ContainsFunc(g.attempts, g.isHopeful) {
		return
	}
	for _, a := range g.attempts {
		a.suspect, a.unmovable = false, true
	}
	g.wanted, g.hedgeWait, g.staleStreams = false, firstHedge, 0
	g.lastErr, g.moveReason = nil, nil
}

// suspect asks for a stream beside a, which may have stopped working.
func (g *group) suspect(a *attempt, reason error) {
	if a.suspect || g.primary != nil && a.session != nil && a.session.retired {
		return
	}
	a.suspect = true
	if !g.wanted {
		g.wanted, g.prev = true, a.Attempt
	}
	if g.moveReason == nil {
		g.moveReason = reason
	}
}

func (g *group) moving() bool {
	return g.wanted && slices.ContainsFunc(g.attempts, func(a *attempt) bool { return a.suspect })
}

// openIfDue starts an attempt if one is due. It returns when the next may be, or
// zero.
func (g *group) openIfDue(now time.Time) time.Time {
	switch {
	case !g.wanted:
		return time.Time{}
	case now.Before(g.notBefore):
		return g.notBefore
	}
	moving := g.moving()
	switch {
	case !slices.ContainsFunc(g.attempts, g.isHopeful):
		g.open(now, moving)
	case moving && g.landedBadly() && g.opener().AllowHedge():
		// A gateway that takes turns sends the very next stream elsewhere. After a
		// wait, the probes in between could bring it round to the same member.
		g.open(now, moving)
		g.attempts[len(g.attempts)-1].immediate = true
	case !moving || now.Before(g.hedgeAt):
	case g.attempts[len(g.attempts)-1].Waiting() || !g.opener().AllowHedge():
		g.hedgeAt = now.Add(firstHedge)
	default:
		g.hedgeWait = min(2*g.hedgeWait, maxHedge)
		g.open(now, moving)
	}
	if moving {
		return g.hedgeAt
	}
	return time.Time{}
}

// landedBadly reports whether the newest replacement has answered from the very
// member that is to be left, and is not itself a second try.
func (g *group) landedBadly() bool {
	a := g.attempts[len(g.attempts)-1]
	same := func(other *attempt) bool { return other.suspect && other.memberID == a.memberID }
	return g.isHopeful(a) && !a.immediate && a.memberID != 0 && a.session.revision < a.minRevision && slices.ContainsFunc(g.attempts, same)
}

func (g *group) open(now time.Time, moving bool) {
	// The newest makes room, since on a slow link the oldest will answer first.
	candidates := slices.DeleteFunc(slices.Clone(g.attempts), func(a *attempt) bool { return !g.isCandidate(a) })
	if len(candidates) >= maxCandidates {
		g.drop(candidates[len(candidates)-1])
	}
	a := g.newAttempt()
	if moving {
		a.minRevision = g.opener().Cluster().Revision
	}
	g.attempts = append(g.attempts, a)
	g.prev, g.hedgeAt = a.Attempt, now.Add(g.hedgeWait)
	g.owner.running.Go(a.run)
}

// drop closes a's stream. Watches that had no other go to the remaining streams.
func (g *group) drop(a *attempt) {
	a.dropped = true
	a.cancel()
	g.attempts = slices.DeleteFunc(g.attempts, func(other *attempt) bool { return other == a })
	if a == g.primary {
		g.primary = nil
	}
	if a.session != nil {
		g.set.close(a.session)
	}
	for _, r := range a.denied {
		g.set.place(r.watch)
	}
}
