package watch

import (
	"errors"
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/stream"
)

// Periodic work is counted in ticks, so a process that was paused blames no stream.
const (
	tickInterval = 1500 * time.Millisecond
	// progressTicks keeps a quiet watch's resume point within 10 s of the store,
	// even if one request is ignored.
	progressTicks = 3
	// lagTicks is how long a stream has to reach a revision that the cluster has
	// shown. It doubles up to maxLagTicks while moving does not help.
	lagTicks    = 2
	maxLagTicks = 200
	// stuckTicks is when a lagging stream is closed although some watch cannot
	// leave it. The watch then learns why, instead of staying silent for good.
	stuckTicks = 20

	// A server ignores a progress request while a watch catches up, which a resumed
	// one does for about 100 ms. So a request that is waited for is repeated.
	reminderInterval = 250 * time.Millisecond
	maxReminders     = 8 // in progressTicks
)

var errLagging = errors.New("etcdx: the watch stream has fallen behind the cluster")

// A schedule is the state of a group's periodic work.
type schedule struct {
	tickAt    time.Time
	ticks     int
	remindAt  time.Time // zero if no reminder is due
	reminders int
	lagLimit  int
}

func newSchedule(now time.Time) schedule {
	return schedule{tickAt: now.Add(tickInterval), lagLimit: lagTicks}
}

// lag follows a stream that is behind the cluster.
type lag struct {
	revision int64 // what the stream has to reach, or zero if it is not behind
	ticks    int   // for how long it has not
	answered int   // progressLog.answered at the last tick
}

func (g *group) runSchedule(now time.Time) {
	c := &g.schedule
	if !c.remindAt.IsZero() && !now.Before(c.remindAt) {
		c.remindAt = time.Time{}
		g.remind()
	}
	if !now.Before(c.tickAt) {
		c.tickAt = now.Add(tickInterval)
		g.tick(now)
	}
}

func (g *group) remindSoon() {
	if c := &g.schedule; c.remindAt.IsZero() && c.reminders < maxReminders {
		c.remindAt = time.Now().Add(reminderInterval)
	}
}

func (g *group) remind() {
	for _, s := range g.set.sessions {
		if s.awaitsProgress() {
			s.askProgress()
			g.schedule.reminders++
			g.remindSoon()
		}
	}
}

func (g *group) handOver() {
	if g.primary != nil && !g.primary.suspect {
		g.set.handOver(g.primary.session)
	}
}

func (g *group) tick(now time.Time) {
	c := &g.schedule
	c.ticks++
	round := c.ticks%progressTicks == 0
	if round {
		c.reminders = 0
	}
	cluster := g.opener().Cluster()
	g.checkHistory(cluster, now)

	for _, a := range slices.Clone(g.attempts) {
		s := a.session
		if s == nil {
			continue
		}
		if round {
			s.writeOff()
		}
		if len(g.attempts) > 1 {
			s.age()
		}
		g.checkLag(a, cluster)
		// On a retired stream, progress is what lets a quiet watch leave.
		lagging := a.lag.revision > 0 && a.lag.ticks < lagTicks
		if !a.dropped && (round || lagging || s.retired) {
			s.askProgress()
		}
	}
	if g.primary != nil && !g.wanted {
		g.staleStreams = 0
		if g.primary.session.progress.allCaughtUp {
			g.oversized = 0
		}
	}
	g.handOver()
}

// checkLag suspects a stream that does not reach the cluster's revision. Behind a
// gateway nothing else would, since the client's probes may go to other members.
// While the store stands still no event is being missed, so nothing moves.
func (g *group) checkLag(a *attempt, cluster stream.Cluster) {
	s, l := a.session, &a.lag
	// Silence means nothing where no reply is due, and a busy stream is only slow.
	excused := s.idle() || s.ignoresProgress() || s.gotEvents || a.Receiving()
	replied := s.progress.answered > l.answered
	s.gotEvents, l.answered = false, s.progress.answered
	if cluster.Linearizable {
		l.revision = min(l.revision, cluster.Revision) // it may have been restored
	}

	if excused || s.revision >= l.revision {
		if replied && l.ticks < lagTicks && a == g.primary {
			g.schedule.lagLimit = lagTicks
		}
		l.revision, l.ticks = 0, 0
		if !excused && s.revision < cluster.Revision {
			l.revision = cluster.Revision
		}
		return
	}

	l.ticks++
	switch limit := g.schedule.lagLimit; {
	case l.ticks >= stuckTicks && (s.retired || a.unmovable) && !s.startsInFuture():
		g.drop(a)
	case g.isCandidate(a) && g.moving(): // the next hedge deals with it
	case l.ticks%limit == 0 && !a.suspect:
		if g.suspect(a, errLagging); a.suspect {
			g.schedule.lagLimit = min(2*limit, maxLagTicks)
		}
	}
}

// startsInFuture reports whether a watch makes the server ignore progress requests.
func (s *session) startsInFuture() bool {
	for _, sub := range s.live {
		if sub.start > s.revision {
			return true
		}
	}
	return false
}
