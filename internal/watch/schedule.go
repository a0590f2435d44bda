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
)

var errLagging = errors.New("etcdx: the watch stream has fallen behind the cluster")

// A schedule is the state of a group's periodic work.
type schedule struct {
	tickAt   time.Time // the next; never zero
	ticks    int       // so far
	lagLimit int       // the ticks of lag that put a stream in doubt, from lagTicks to maxLagTicks
	calm     int       // ticks for which the primary has kept up
}

// lag follows a stream that is behind the cluster.
type lag struct {
	revision int64 // what the stream has to reach, or zero if it is not behind
	ticks    int   // for how long it has not
	answered int   // progressLog.answered at the last tick
}

func (g *group) tick(now time.Time) {
	c := &g.schedule
	c.tickAt = now.Add(tickInterval)
	c.ticks++
	cluster := g.owner.cfg.Opener.Cluster()
	for _, f := range slices.Clone(g.feeds) {
		f.tick(cluster)
	}

	primary := g.primary()
	c.calm++
	if primary == nil || primary.lag.ticks >= lagTicks {
		c.calm = 0
	} else if c.calm == calmTicks {
		c.lagLimit = lagTicks
	}
	settled := primary != nil && !g.Moving()
	if g.set.oversized > 0 && settled && primary.session.caughtUp() {
		g.set.oversized = 0
	}
	g.handOver()
}

func (f *feed) tick(cluster stream.Reading) {
	g, s := f.group, f.session
	round, several := g.schedule.ticks%progressTicks == 0, len(g.feeds) > 1
	if round {
		s.writeOff()
	}
	if several {
		s.age()
	}
	s.ageRead()
	f.measureLag(cluster)
	if f.lag.ticks > 0 {
		f.actOnLag()
	}
	// Progress shows that a stream has kept up, and lets a quiet watch change streams. A
	// reader's request is repeated, since a server ignores one while a watch catches up.
	lagging := f.lag.revision > 0 && f.lag.ticks < lagTicks
	changingStreams := several || s.retired
	if round || lagging || changingStreams || s.owesProgress() {
		s.askProgress()
	}
}

// measureLag counts the ticks for which f has not reached the cluster's revision. Behind a
// gateway nothing else would notice, since the client's probes may go to other members.
// While the store stands still no event is being missed, so nothing moves.
func (f *feed) measureLag(cluster stream.Reading) {
	s, l := f.session, &f.lag
	// Only a member is sure to show its revision, and a busy stream is only slow.
	busy := s.gotEvents || f.stream.Attempt().Receiving()
	excused := busy || s.idle() || s.kind == kindProxy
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
}

// actOnLag doubts a stream that is behind, and in the end drops one that is stuck.
func (f *feed) actOnLag() {
	g, l := f.group, f.lag
	cannotMove := f.stream.Retired() || f.stream.Stranded()
	switch limit := g.schedule.lagLimit; {
	case l.ticks >= stuckTicks && cannotMove:
		f.stream.Drop()
	case f.stream.Candidate() && g.Moving(): // the next hedge deals with it
	case l.ticks%limit == 0 && !f.stream.Doubted():
		f.stream.Doubt(errLagging)
		if f.stream.Doubted() {
			g.schedule.lagLimit = min(2*limit, maxLagTicks)
		}
	}
}
