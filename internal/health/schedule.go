package health

import (
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

// The time between probes, in units of the configured interval.
const (
	// streamIntervals is for a member that carries a stream or a long call. It is more than one,
	// because each probe is a quorum read, and a cluster may have many clients with streams.
	streamIntervals = 2
	// leaderlessIntervals can be long, since a read that waits for the leader is out too.
	leaderlessIntervals = 2
	// sparedIntervals is for a member that gets no calls, and that the client might go back
	// to: one that is slow, or in a cluster that it has had to leave.
	sparedIntervals = 5
	// rareIntervals is for a learner, a stray, and an endpoint that refuses probes.
	rareIntervals = 15
	// ticksPerInterval divides the wall clock. Probes that arrive together share one round
	// among the members, so clients send theirs on the same ticks.
	ticksPerInterval = 4
)

const (
	// spareAfter is how long a connection is troubled before a second is tried.
	spareAfter = 3 * time.Second
	// The time between two reviews of a troubled member grows with the age of its trouble,
	// between these limits.
	minReview, maxReview = 20 * time.Millisecond, time.Second
	// settledAfter is how long a troubled member is still reviewed if the client does not need
	// it. By then its verdict has stopped changing.
	settledAfter = 5 * time.Second
	// A new connection that is not admitted is reviewed every admissionReview, for admissionTime.
	admissionReview, admissionTime = 100 * time.Millisecond, 3 * time.Second
)

// plan completes m's verdict with what is to be done about it, and when.
func (r *comparison) plan(m *Member) {
	v, now := &m.verdict, r.now
	v.Needed = m.activity.Occupied || m.activity.Serving && (r.Calling || r.stranded)
	v.NextReview = m.nextReview(now)

	if !v.badSince.IsZero() {
		// News takes longer to spread among members that are busy or far apart.
		due := v.badSince.Add(MoveGrace + 2*v.noise)
		if v.MoveStreams = !now.Before(due); !v.MoveStreams {
			v.NextReview = retry.Earliest(v.NextReview, due)
		}
	}
	if v.MoveStreams && v.behind {
		m.probation = probationProbes // work that has had to leave does not come back at once
	}

	if !m.probing && m.outcome != closing {
		r.planProbe(m)
	}
	// On a silent connection, a copy of the probe would only queue behind the original. It is
	// still worth sending through a gateway, or if the member has yet to answer a request for
	// its cluster.
	v.RepeatProbe = v.Needed && (!m.silent(now) || m.id.Gateway || !m.id.asked)
	v.AwaitLeader = v.Needed && m.outcome == Leaderless && m.needsWait && !m.waiting
	v.TrySpare = v.Needed && v.State != Stray && r.needsSpare(m)
}

func (r *comparison) planProbe(m *Member) {
	v := &m.verdict
	switch due := r.nextProbe(m); {
	case due.IsZero() || r.now.Before(due):
		v.NextReview = retry.Earliest(v.NextReview, due)
		return
	case r.needsStatus(m):
		v.Probe = AskStatus
	default:
		v.Probe = ReadQuorum
	}
	v.NextReview = retry.Earliest(v.NextReview, r.now.Add(Timeout(v.RoundTrip)))
}

// needsStatus reports whether m's next probe should ask for its status, and not for a quorum.
func (r *comparison) needsStatus(m *Member) bool {
	if !m.id.asked || m.outcome == NotVoter {
		return true
	}
	if !m.fit(r.now) || m.inDoubt() {
		return false // a proof comes first
	}
	due := !m.statusDueAt.IsZero() && !r.now.Before(m.statusDueAt)
	// Only a client that makes calls needs to know who leads.
	mayHaveNewLeader := r.calls(m) && m.statusTerm < r.term
	return mayHaveNewLeader || due && m.verdict.Needed
}

// nextProbe returns when m is to be probed, or zero if there is no reason to.
func (r *comparison) nextProbe(m *Member) time.Time {
	foreign := m.verdict.State == Stray && m.id.Cluster != r.Vote.home && !m.id.disputed()
	switch {
	case m.probedAt.IsZero():
		return r.now
	case m.outcome == NotVoter, m.outcome == Unsupported, foreign:
		return r.again(m, rareIntervals)
	case m.outcome == Leaderless:
		return r.again(m, leaderlessIntervals)
	case m.outcome == Failed, !m.askedAt.IsZero():
		return r.again(m, 1)
	case m.probation == probationProbes && !m.inDoubt():
		return r.again(m, 1) // its probes fail, although calls may succeed
	case !m.timing.measured(), r.needsStatus(m):
		return r.now
	case m.inDoubt():
		return m.probedAt.Add(minTimeout)
	default:
		return r.nextRoutineProbe(m)
	}
}

// nextRoutineProbe is nextProbe for a member that nothing is wrong with now. Calls that
// succeed need no probes beside them.
func (r *comparison) nextRoutineProbe(m *Member) time.Time {
	switch state := m.verdict.State; {
	case m.probation > 0 && r.calls(m):
		return r.again(m, 1)
	case m.activity.Occupied:
		due, tick := m.answeredAt.Add(streamIntervals*r.Interval), max(r.Interval/ticksPerInterval, 1)
		return due.Add(-time.Duration(due.UnixNano()) % tick)
	case state == Degraded && r.calls(m), state == Stray:
		return r.again(m, sparedIntervals)
	default:
		return time.Time{}
	}
}

// again returns when m's next probe is due, which is the given number of health intervals after
// its latest. It returns zero if m is not needed.
func (r *comparison) again(m *Member, intervals time.Duration) time.Time {
	if !m.verdict.Needed {
		return time.Time{}
	}
	return m.probedAt.Add(intervals * r.Interval)
}

func (m *Member) nextReview(now time.Time) (next time.Time) {
	if state := m.verdict.State; !state.Admitted() && now.Sub(m.openedAt) < admissionTime {
		next = now.Add(admissionReview)
	}
	switch since, troubled := m.trouble(now); {
	case !troubled && m.askedAt.IsZero():
		return next
	case !troubled:
		return retry.Earliest(next, m.askedAt.Add(m.timeout()))
	case !m.verdict.Needed && now.Sub(since) > settledAfter:
		return next
	default:
		return retry.Earliest(next, now.Add(min(max(now.Sub(since)/8, minReview), maxReview)))
	}
}

// needsSpare reports whether a second connection to m's address could do better. It gets past
// a connection that is half-open, and past a bad member behind a TCP balancer.
func (r *comparison) needsSpare(m *Member) bool {
	since, troubled := m.trouble(r.now)
	switch {
	case !troubled, r.now.Sub(since) < spareAfter, m.outcome == NotVoter, m.receiving(r.now):
		return false
	case m.silentFor(r.now) >= spareAfter:
		return true
	case m.outcome == Failed:
		return true // what fails may be a proxy on this connection
	}
	// The member is there. If the client reaches another too, a new connection only adds load.
	reachesAnother := slices.ContainsFunc(r.peers, func(peer *Member) bool { return peer.id.Member != m.id.Member })
	return !reachesAnother && (m.outcome == Leaderless || m.stuck(r.now))
}

// Replaces reports whether m, a second connection, has done better than old.
func (m *Member) Replaces(old *Member) bool {
	switch now := m.verdict.at; {
	case !m.id.asked || now.Sub(m.answeredAt) < minTimeout:
		return false // if the member was only paused, the old one is about to answer
	case m.verdict.State == Stray:
		// Switching to another cluster would end every watch and lease, so do that only if the
		// old connection is dead.
		return old.silentFor(now) >= DeadAfter
	default:
		return m.outcome == Quorum || m.outcome == Leaderless && old.silent(now)
	}
}
