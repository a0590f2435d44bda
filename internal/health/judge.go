package health

import (
	"slices"
	"time"
)

const (
	// echoGrace is how far an echo must be ahead of a quorum read to have
	// overtaken it. On a congested link the two arrive together.
	echoGrace = 50 * time.Millisecond
	// nearby is the longest round trip that a write waits for, when it is merely
	// some time since any member was seen to have a quorum.
	nearby = 50 * time.Millisecond
)

// Tier says how much a connection is preferred. Calls take turns among those of
// the best tier there is, so if all are bad, all are used.
type Tier int

// The tiers, from the best.
const (
	Good Tier = iota
	// Degraded works, but is much slower than another, or was bad not long ago.
	Degraded
	// Suspect has a late call or probe, and is being checked.
	Suspect
	// Bad has been overtaken, or has refused a probe.
	Bad
	// NonVoter is a learner, which refuses nearly everything.
	NonVoter
)

// A Rating is what the picker needs to know of a connection.
type Rating struct {
	Standing Standing
	Tier     Tier
	// Unprobed is set if probes cannot work, so that no write may wait for one.
	Unprobed bool
	// Near is set if a probe is quick enough for a call to wait for it.
	Near bool
	// Stuck is set if the member is there, and has no leader or completes no read.
	Stuck bool
	// Inconclusive is set if neither a probe nor an echo has been answered in time.
	// The link may just be slow, so there is nothing more to wait for.
	Inconclusive bool
	// Refusing is set if probes fail, which may be a gateway's doing.
	Refusing bool
	// Silent is set if a probe is overdue, and nothing else has arrived either.
	Silent bool
	// NoLeader is set if the member has said that it has none.
	NoLeader bool
}

// observe takes in what real work has shown since the last Step.
func (s *step) observe(c *Conn) {
	s.everAnswered = s.everAnswered || !c.checked.IsZero()
	if !c.asked.IsZero() && c.Proved.After(c.asked) {
		c.ask(c.Proved)
		c.behind = time.Time{}
	}
	if !c.asked.IsZero() && c.asked.Before(s.resumed) && c.behind.IsZero() {
		c.ask(s.resumed) // the answer may be waiting to be read
	}
	if c.Proved.After(c.checked) && c.identified && c.outcome != Unsupported && !c.inDoubt() && !s.overdue(c) {
		c.succeed(s.now)
	}
	if c.Doubted.After(later(c.Proved, c.checked)) || s.late(c, c.OldestUnproved) {
		c.doubt(s.now)
	}
	if s.overdue(c) {
		c.disturbed = true
	}
}

func (s *step) late(c *Conn, sent time.Time) bool {
	return !sent.IsZero() && s.reached(sent.Add(c.timeout()))
}

func (s *step) overdue(c *Conn) bool { return s.late(c, c.asked) }

// answering reports whether c's link has been shown to work since it was asked.
func (s *step) answering(c *Conn) bool {
	if c.echoed.IsZero() || !s.reached(c.echoed.Add(echoGrace)) {
		return false
	}
	return c.echo == nil || c.echo.sent.IsZero() || !s.reached(c.echo.sent.Add(minStall+c.timeout()))
}

// receiving reports whether c is busy with data that an answer may be behind.
func (s *step) receiving(c *Conn) bool {
	busy := c.Partial || !c.asked.IsZero() && c.congested()
	return busy && !s.answering(c) && !s.reached(c.stallsAt())
}

func (s *step) silent(c *Conn) bool { return s.overdue(c) && !s.answering(c) && !s.receiving(c) }

// badSince returns when c began to refuse probes or to be overdue, if it has.
func (s *step) badSince(c *Conn) (time.Time, bool) {
	switch {
	case !c.failing.IsZero():
		return c.failing, true
	case s.overdue(c):
		return c.asked.Add(c.timeout()), true
	default:
		return time.Time{}, false
	}
}

// hopeful reports whether c may have a quorum, for all that is known.
func (s *step) hopeful(c *Conn) bool {
	_, bad := s.badSince(c)
	return c.Standing != Stray && (!bad || s.receiving(c))
}

// healthySince returns another connection on which a quorum read that began at t
// or later has succeeded, and which is still in order, or nil. Requiring a later
// read prevents failover when it is the client, or the whole cluster, that is slow.
func (s *step) healthySince(c *Conn, t time.Time) *Conn {
	for _, other := range s.conns {
		_, bad := s.badSince(other)
		if other != c && other.Standing == Own && !bad && other.outcome == Quorum && !other.Proved.Before(t) {
			return other
		}
	}
	return nil
}

// compare finds out whether another member has overtaken c.
func (s *step) compare(c *Conn) {
	since, bad := s.badSince(c)
	if !bad {
		return
	}
	if c.behind.IsZero() && s.healthySince(c, since) != nil {
		c.behind, c.probation = s.now, probationProbes
	}
	switch {
	case c.behind.IsZero():
		s.proofAfter = later(s.proofAfter, since)
	case c.Streams || !c.OldestCall.IsZero():
		s.proofAfter = later(s.proofAfter, s.recently(c))
	}
}

// recently returns how old another member's success may be, for work to be moved
// there from c.
func (s *step) recently(c *Conn) time.Time {
	since, _ := s.badSince(c)
	return later(since, s.now.Add(-s.intervals(streamIntervals)-minStall))
}

// faster returns a healthy connection that is much faster than c, or nil.
func (s *step) faster(c *Conn) *Conn {
	i := slices.IndexFunc(s.conns, func(other *Conn) bool {
		_, bad := s.badSince(other)
		return other.Standing == Own && other.outcome == Quorum && !bad && c.slowerThan(other)
	})
	if i < 0 {
		return nil
	}
	return s.conns[i]
}

func (s *step) rate(c *Conn) {
	starved := c.starved() && c.asked.IsZero() && s.late(c, c.launched)
	c.Unprobed = c.outcome == Unsupported || c.outcome == Failed && !c.worked || starved || s.blind(c)
	c.Near = c.latency() <= nearby && s.reached(c.rationedUntil)
	// The echo leaves one link timeout after the probe, and has as long again.
	c.Inconclusive = !c.asked.IsZero() && !s.answering(c) && s.reached(c.asked.Add(2*c.linkTimeout()+echoGrace))
	c.Silent = s.silent(c)
	c.NoLeader = c.outcome == Leaderless && !c.Silent
	c.Stuck = c.NoLeader || c.worked && s.overdue(c) && s.answering(c)
	c.Refusing = c.outcome == Failed
	switch {
	case c.outcome == NotVoter:
		c.Tier = NonVoter
	case !c.failing.IsZero() || !c.behind.IsZero():
		c.Tier = Bad
	case !c.Unprobed && (c.inDoubt() || s.overdue(c)):
		c.Tier = Suspect
	case c.probation > 0 && !c.Unprobed || s.faster(c) != nil:
		c.Tier = Degraded
	default:
		c.Tier = Good
	}
}
