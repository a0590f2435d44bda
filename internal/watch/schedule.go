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
	// shown. Each move doubles it, up to maxLagTicks, until the stream in use has
	// kept up for calmTicks. On a slow link, one reply in time is only luck.
	lagTicks    = 2
	calmTicks   = 20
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
	calm      int // ticks for which the primary has kept up
}

func newSchedule(now time.Time) schedule {
	return schedule{tickAt: now.Add(tickInterval), lagLimit: lagTicks}
}

// next returns when the next work is due.
func (c *schedule) next() time.Time {
	if !c.remindAt.IsZero() && c.remindAt.Before(c.tickAt) {
		return c.remindAt
	}
	return c.tickAt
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

func (g *group) tick(now time.Time) {
	c := &g.schedule
	c.ticks++
	round := c.ticks%progressTicks == 0
	if round {
		c.reminders = 0
	}
	cluster := g.owner.cfg.Opener.Cluster()
	g.checkHistory(cluster, now)

	for _, f := range slices.Clone(g.feeds) {
		s := f.session
		if round {
			s.writeOff()
		}
		s.ageRead()
		if len(g.feeds) > 1 {
			s.age()
		}
		g.checkLag(f, cluster)
		lagging := f.lag.revision > 0 && f.lag.ticks < lagTicks
		if round || lagging || s.retired { // progress lets a quiet watch leave a retired stream
			s.askProgress()
		}
	}
	primary := g.primary()
	c.calm++
	if primary == nil || primary.lag.ticks >= lagTicks {
		c.calm = 0
	} else if c.calm == calmTicks {
		c.lagLimit = lagTicks
	}
	if primary != nil && primary.session.progress.allCaughtUp && !g.Moving() {
		g.oversized, g.set.fragment = 0, false
	}
	g.handOver()
}

// checkLag suspects a stream that does not reach the cluster's revision. Behind a
// gateway nothing else would, since the client's probes may go to other members.
// While the store stands still no event is being missed, so nothing moves.
func (g *group) checkLag(f *feed, cluster stream.Cluster) {
	s, l := f.session, &f.lag
	// Only a member is sure to show its revision, and a busy stream is only slow.
	excused := s.idle() || s.kind == kindProxy || s.gotEvents || f.stream.Receiving()
	replied := s.progress.answered > l.answered
	s.gotEvents, l.answered = false, s.progress.answered
	if cluster.Linearizable {
		l.revision = min(l.revision, cluster.Revision) // it may have been restored
	}

	if excused || s.revision >= l.revision {
		l.revision, l.ticks = 0, 0
		if !excused && s.revision < cluster.Revision {
			l.revision = cluster.Revision
		}
		return
	}

	l.ticks++
	if !replied {
		s.ping() // a healthy member may ignore progress requests for good
	}
	switch limit := g.schedule.lagLimit; {
	case l.ticks >= stuckTicks && (s.retired || f.stream.Stranded()):
		f.stream.Drop()
	case f.stream.Candidate() && g.Moving(): // the next hedge deals with it
	case l.ticks%limit == 0 && !f.stream.Doubted():
		f.stream.Doubt(errLagging)
		if f.stream.Doubted() {
			g.schedule.lagLimit = min(2*limit, maxLagTicks)
		}
	}
}
