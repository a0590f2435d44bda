package health

import "time"

const (
	// answerLife is how long an answer counts as evidence that a member is reachable. It is
	// longer than the usual gap between two probes of a member that has no leader.
	answerLife = 3 * time.Second
	// longestRead is when etcd times out a read that finds no quorum, at k3s's timing.
	longestRead = 15 * time.Second
)

// State is what a member is good for now.
type State int

// The states, from the most preferred to the least.
const (
	// Sound has proved a quorum, and nothing speaks against it.
	Sound State = iota
	// Degraded works, but is much slower than a peer, or was bad not long ago.
	Degraded
	// Doubted has come under suspicion, as by a late call, and has not proved a quorum since.
	Doubted

	// The next four are troubled, but still reachable, so they can serve serializable reads.

	// Unprobed fails its probes, and has never had a quorum probe succeed. The fault may be with
	// the probes alone, so calls may still work.
	Unprobed
	// NoLeader says that it has no leader.
	NoLeader
	// Stuck answers a health check, but completes no quorum read.
	Stuck
	// Failing is troubled in a way that says nothing of the quorum: it is shutting down,
	// a proxy fails in its place, or something holds up its probes alone.
	Failing

	// Silent is troubled, and sends nothing.
	Silent
	// Learner refuses nearly everything.
	Learner

	// Undecided has named its cluster, and the client has yet to choose one.
	Undecided
	// Unidentified has yet to name its cluster.
	Unidentified
	// Stray is in another cluster than the client.
	Stray
)

// Rank orders the states. Calls use the members of the lowest rank there is, so if all are
// bad, all are used.
func (s State) Rank() int {
	if s >= Unprobed && s <= Failing {
		return int(Unprobed)
	}
	return int(s)
}

// Healthy reports whether a write can be expected to succeed.
func (s State) Healthy() bool { return s <= Degraded }

// Untroubled reports whether the member is healthy, or has yet to be shown otherwise.
func (s State) Untroubled() bool { return s <= Doubted }

// Answers reports whether the member can at least be expected to refuse a call.
func (s State) Answers() bool { return s < Silent }

// Admitted reports whether the member is taken to be in the client's cluster.
func (s State) Admitted() bool { return s < Undecided }

// stateInCluster returns the state of a member that is admitted. slow is set if it is much
// slower than a peer.
func (m *Member) stateInCluster(slow bool, now time.Time) State {
	switch {
	case m.outcome == NotVoter:
		return Learner
	case m.silent(now):
		return Silent
	case m.outcome == Failed && !m.timing.measured():
		return Unprobed
	case m.saysNoLeader(now):
		return NoLeader
	case m.stuck(now) && m.probeIsTelling(now):
		return Stuck
	case m.troubled(now):
		return Failing
	case m.inDoubt():
		return Doubted
	case slow, m.probation > 0 && m.outcome != Unsupported:
		return Degraded
	default:
		return Sound
	}
}

func (m *Member) inDoubt() bool { return m.wantedAt.After(m.provedAt) && m.outcome != Unsupported }

// trouble returns since when m has refused probes or been overdue, if it has.
func (m *Member) trouble(now time.Time) (since time.Time, troubled bool) {
	switch {
	case !m.refusingSince.IsZero():
		return m.refusingSince, true
	case m.overdue(now):
		return m.askedAt.Add(m.timeout()), true
	default:
		return time.Time{}, false
	}
}

func (m *Member) troubled(now time.Time) bool {
	_, troubled := m.trouble(now)
	return troubled
}

func (m *Member) overdue(now time.Time) bool {
	return !m.askedAt.IsZero() && now.Sub(m.askedAt) >= m.timeout()
}

// answers reports whether m is known to be reachable. As a rule, any recent answer to a probe
// shows that. While a probe is overdue, only a recent answer from after that probe does.
func (m *Member) answers(now time.Time) bool {
	life := answerLife + m.timeout()
	if m.overdue(now) {
		return m.echoedAt.After(m.askedAt) && now.Sub(m.echoedAt) < life
	}
	return now.Sub(m.answeredAt) < life
}

func (m *Member) saysNoLeader(now time.Time) bool { return m.outcome == Leaderless && m.answers(now) }

func (m *Member) receiving(now time.Time) bool { return now.Before(m.bulkUntil) }

// unexcused reports whether a probe is overdue, and no large message can be holding it up.
func (m *Member) unexcused(now time.Time) bool { return m.overdue(now) && !m.receiving(now) }

// stuck reports whether m is reachable, but leaves a probe overdue. It is never true of a
// gateway, because the answer and the overdue probe may belong to different members.
func (m *Member) stuck(now time.Time) bool {
	return !m.id.Gateway && m.unexcused(now) && m.answers(now)
}

// probeIsTelling reports whether m's unanswered probe is evidence that m lacks a quorum. It is
// not if no quorum probe has ever succeeded, if a later call has proved a quorum, if a recent one
// took as long and succeeded, or if etcd should have timed the probe out by now. Then it may be
// only the reads that wait, as behind a gateway that queues them.
func (m *Member) probeIsTelling(now time.Time) bool {
	waited, overtaken := now.Sub(m.probedAt), m.provedAt.After(m.probedAt)
	asSlowAsTheLast := m.probedAt.Sub(m.answeredAt) < longestRead && waited < 2*m.probeTook
	return m.timing.measured() && !overtaken && !asSlowAsTheLast && waited < longestRead
}

func (m *Member) silent(now time.Time) bool { return m.unexcused(now) && !m.answers(now) }

// silentFor returns for how long m has owed an answer, and has not sent a byte.
func (m *Member) silentFor(now time.Time) time.Duration {
	if m.askedAt.IsZero() {
		return 0
	}
	return min(now.Sub(m.askedAt), now.Sub(m.presentAt))
}
