package health

import (
	"slices"
	"time"
)

const (
	// moveGrace is how long a member stays overtaken before its streams are asked
	// to move. It lets a hiccup pass, and the news of an election spread.
	moveGrace = 300 * time.Millisecond
	// Advice to move that is not taken is repeated at intervals that double.
	minMoveDelay = time.Second
	maxMoveDelay = 30 * time.Second
	// deadAfter is how long a member sends nothing at all before the calls on it
	// that have no deadline are ended. Nothing else would ever end them.
	deadAfter = 20 * time.Second
	// leaderlessAfter, with the last round of attempts that follows, makes about
	// the 3 s that etcd itself waits before it ends a stream.
	leaderlessAfter = 2500 * time.Millisecond
)

// Advice is what to do about one connection. A zero time applies to no call.
type Advice struct {
	Rating
	// Start and Cancel are probes.
	Start, Cancel []*Probe
	// MoveReads asks that the reads sent before it be sent again elsewhere.
	// MoveLightReads is the same, for those that cost the server little.
	MoveReads, MoveLightReads time.Time
	// MoveStreams asks that each stream be replaced. It is how long they have
	// been on a bad connection, or zero.
	MoveStreams time.Duration
	// Abandon ends the calls that began before it and have no deadline.
	Abandon time.Time
}

func (s *step) advise(c *Conn) {
	overtaken := !c.behind.IsZero() && !s.receiving(c) && s.healthySince(c, s.recently(c)) != nil
	if !c.OldestCall.IsZero() {
		switch {
		case overtaken:
			c.MoveReads = s.now
		case s.now.Before(c.lossyUntil):
			s.moveLateReads(c)
		case s.late(c, c.recovered):
			// What a follower has forwarded to a failed leader waits there for 7 s,
			// although the follower has a new one.
			c.MoveLightReads = c.recovered
		}
		if !c.asked.IsZero() {
			s.abandon(c, c.asked)
		}
	}
	if !c.Streams {
		c.moveDelay = 0
		return
	}

	switch fast := s.faster(c); {
	case c.Standing == Stray:
		s.moveStreams(c, c.checked)
	case overtaken:
		// Moving starts a backlog over, so a link that is only thin has to be ruled out.
		stalled := !c.failing.IsZero() || s.answering(c) || s.reached(c.LastByte.Add(minStall))
		if stalled && s.reached(c.behind.Add(moveGrace+2*c.latency())) {
			s.moveStreams(c, c.behind)
		}
	case fast != nil && c.sampled > 2 && !s.receiving(c):
		// The other's figures may be from before all links became slow.
		fast.sampleAfter = later(fast.sampleAfter, c.checked)
		if !fast.checked.Before(c.checked) && c.latency() > minTimeout+2*fast.samples[0] {
			s.moveStreams(c, c.checked)
		}
	case c.Tier == Good:
		c.moveDelay = 0
	}
}

// adviseDraining is advise for a connection that can no longer be probed.
func (s *step) adviseDraining(c *Conn) {
	c.Advice = Advice{}
	replaced := slices.ContainsFunc(s.conns, func(other *Conn) bool { return other.Standing == Own && other.Tier <= Degraded })
	free := replaced && (!c.Partial || s.reached(c.stallsAt()))
	// A server also asks a client to reconnect when all is well, and then finishes
	// the calls that it has.
	state := c.endpoint.Status.State
	overdue := !c.asked.IsZero() && c.closed.Sub(c.asked) >= c.timeout()
	if !c.OldestCall.IsZero() && (overdue || !c.failing.IsZero() || state == Unreachable || state == Unresponsive) {
		if free {
			s.moveLateReads(c)
		}
		if overdue {
			s.abandon(c, c.asked)
		} else {
			s.abandon(c, c.closed)
		}
	}
	// The streams of a connection that has broken end by themselves.
	if c.Streams && free && s.reached(c.closed.Add(minTimeout)) {
		s.moveStreams(c, c.closed)
	}
}

func (s *step) moveLateReads(c *Conn) {
	c.MoveReads = s.now.Add(-c.timeout())
	s.reached(s.now.Add(c.timeout()))
}

func (s *step) abandon(c *Conn, asked time.Time) {
	if s.reached(later(later(asked, c.LastByte), s.resumed).Add(deadAfter)) {
		c.Abandon = s.now.Add(-deadAfter)
		s.reached(s.now.Add(time.Second))
	}
}

func (s *step) moveStreams(c *Conn, since time.Time) {
	if c.moveDelay > 0 && !s.reached(c.moveAt) {
		return
	}
	c.MoveStreams = max(s.now.Sub(since), 1)
	c.moveDelay = min(max(2*c.moveDelay, minMoveDelay), maxMoveDelay)
	c.moveAt = s.now.Add(c.moveDelay)
	s.reached(c.moveAt)
}

// endLeaderless reports whether no member has had a leader for a while. etcd ends
// a stream for that too, but not one on a member that is unresponsive.
func (s *step) endLeaderless(noQuorum bool) bool {
	if !noQuorum || !slices.ContainsFunc(s.conns, func(c *Conn) bool { return c.NoLeader }) {
		s.leaderless = time.Time{}
		return false
	}
	if s.leaderless.IsZero() {
		s.leaderless = s.now
	}
	if !s.reached(s.leaderless.Add(leaderlessAfter)) {
		return false
	}
	s.leaderless = s.now
	s.reached(s.now.Add(leaderlessAfter))
	return true
}
