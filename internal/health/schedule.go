package health

import (
	"slices"
	"time"
)

// The time between probes, in units of the configured interval.
const (
	// streamIntervals is for a member that carries a stream or a long call. A quorum
	// read costs the cluster more than a local check, and such clients are many.
	streamIntervals = 2
	// leaderlessIntervals can be long, since a read that waits for the leader is out too.
	leaderlessIntervals = 2
	// slowIntervals is for a member that gets no calls because it is slow.
	slowIntervals = 5
	// rareIntervals is for a learner, a stray, and an endpoint that refuses probes.
	rareIntervals = 15
	// ticksPerInterval divides the wall clock. Probes that arrive together share one
	// round among the members, so clients send theirs on the same ticks.
	ticksPerInterval = 4
)

const (
	// spareAfter is how long a connection is troubled before a second is tried.
	spareAfter = 3 * time.Second
	// The time between two reviews of a member that is unsettled grows with the age of
	// the matter, between these limits.
	minReview, maxReview = 20 * time.Millisecond, time.Second
	// settledAfter is when nothing more can change for a member that nobody needs.
	settledAfter = 5 * time.Second
)

// Demand is what the client needs of one member.
type Demand struct {
	Interval time.Duration
	// Calling is set while the client makes calls.
	Calling bool
	// Occupied is set if the member carries a stream or a late call.
	Occupied bool
	// Degraded is set if that is the member's rank.
	Degraded bool
	// Stranded is set if any member that is occupied is troubled, and not yet behind.
	Stranded bool
	// Stray is set if the member is in another cluster.
	Stray bool
	// Home is set if that is a cluster to which the client would go back.
	Home bool
	// Term is the highest that the client has seen.
	Term uint64
}

// Needed reports whether the member's health matters to the client now.
func (d Demand) Needed() bool { return d.Calling || d.Occupied || d.Stranded }

// NeedsStatus reports whether m's next probe should ask for its status, and not for a
// quorum. Only calls are routed by who leads.
func (m *Member) NeedsStatus(d Demand, now time.Time) bool {
	if !m.Identified || m.Outcome == NotVoter {
		return true
	}
	return d.Calling && m.StatusTerm < d.Term && m.sampled > 0 && !m.InDoubt() && !m.Troubled(now)
}

// NextProbe returns when m is to be probed, or zero if there is no reason to.
func (m *Member) NextProbe(d Demand, now time.Time) time.Time {
	switch {
	case m.Probed.IsZero():
		return now
	case m.Outcome == NotVoter, m.Outcome == Unsupported, d.Stray && !d.Home && !m.Disputed():
		return m.again(d, rareIntervals)
	case m.Outcome == Leaderless:
		return m.again(d, leaderlessIntervals)
	case m.Outcome == Failed, !m.Asked.IsZero():
		return m.again(d, 1)
	case m.Probation == probationProbes && !m.InDoubt():
		return m.again(d, 1) // its probes fail, although calls may succeed
	case m.sampled == 0, m.NeedsStatus(d, now):
		return now
	case m.InDoubt():
		return m.Probed.Add(minTimeout)
	default:
		return m.nextRoutineProbe(d)
	}
}

// nextRoutineProbe is NextProbe for a member that nothing is wrong with now.
func (m *Member) nextRoutineProbe(d Demand) time.Time {
	switch {
	case m.Probation > 0 && d.Calling:
		return m.again(d, 1)
	case d.Occupied:
		due := m.Checked.Add(streamIntervals * d.Interval)
		return due.Add(-time.Duration(due.UnixNano()) % max(d.Interval/ticksPerInterval, 1))
	case d.Degraded && d.Calling, d.Stray:
		return m.again(d, slowIntervals)
	default:
		return time.Time{}
	}
}

func (m *Member) again(d Demand, intervals time.Duration) time.Time {
	if !d.Needed() {
		return time.Time{}
	}
	return m.Probed.Add(intervals * d.Interval)
}

// NextReview returns when m's verdict may change with nothing but time, or zero.
func (m *Member) NextReview(d Demand, now time.Time) time.Time {
	since, troubled := m.trouble(now)
	switch {
	case !troubled && m.Asked.IsZero():
		return time.Time{}
	case !troubled:
		return m.Asked.Add(m.Timeout())
	case !d.Needed() && now.Sub(since) > settledAfter:
		return time.Time{}
	default:
		return now.Add(min(max(now.Sub(since)/8, minReview), maxReview))
	}
}

// NeedsSpare reports whether a second connection to m's address could do better. It
// gets past a connection that is half-open, and past a bad member behind a name or a
// TCP balancer.
func (m *Member) NeedsSpare(peers []*Member, now time.Time) bool {
	since, troubled := m.trouble(now)
	switch {
	case !troubled || now.Sub(since) < spareAfter || m.Outcome == NotVoter || m.receiving(now):
		return false
	case m.SilentFor(now) >= spareAfter:
		return true
	case m.Outcome == Failed:
		return true // what fails may be a proxy on this connection
	}
	// The member is there. If the client reaches another too, a new connection only adds load.
	reachesAnother := slices.ContainsFunc(peers, func(peer *Member) bool { return peer.Member != m.Member })
	return !reachesAnother && (m.Outcome == Leaderless || m.stuck(now))
}

// Replaces reports whether m, a second connection of this standing, has done better than old.
func (m *Member) Replaces(old *Member, standing Standing, now time.Time) bool {
	switch {
	case !m.Identified || now.Sub(m.Checked) < minTimeout:
		return false // if the member was only paused, the old one is about to answer
	case standing == Stray:
		// Following it would end every watch and lease, so the old one must be dead.
		return old.SilentFor(now) >= DeadAfter
	default:
		return m.Outcome == Quorum || m.Outcome == Leaderless && old.silent(now)
	}
}
