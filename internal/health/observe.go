package health

import (
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

// This file has the methods by which package balancer reports events on a member's connection.

const (
	// probationProbes is how many good probes in a row a bad member needs before it is
	// preferred again, so that one that comes and goes stays out.
	probationProbes = 3
	// bulkBytes is more than probes and gRPC's control frames account for.
	bulkBytes = 4 << 10
	// A status that is missing is asked for again after 1 s, and then after twice as long each
	// time, up to about an hour. Leases need the version that it gives.
	maxStatusDoublings = 12
	// electionTimeout is etcd's default. A member seldom loses its leader in less.
	electionTimeout = time.Second
)

// Activity is what a connection has been doing. Calls take no lock, so they cannot update a
// Member. The balancer collects what they have seen, and passes it to Observed before each
// review.
type Activity struct {
	// Serving is set if it is its endpoint's connection for new calls.
	Serving bool
	// Occupied is set if it carries a stream or a late call.
	Occupied bool
	// ProvedAt is when the latest call was sent that took a quorum, and ProofTook how long
	// that took. ProofTook is zero if the call has been observed before.
	ProvedAt  time.Time
	ProofTook time.Duration
	// Received and Written count its bytes, and LastByte is when one last arrived.
	Received, Written int64
	LastByte          time.Time
	// MidMessage is set if a large message has begun to arrive. StallsAt is when a transfer
	// will count as stalled, if nothing more comes.
	MidMessage bool
	StallsAt   time.Time
	// ProbeLeft is set once the latest probe has been written to the connection.
	ProbeLeft bool
	// Paused is set if this process has not run for a while, so that an answer may be
	// waiting to be read.
	Paused bool
}

// Observed takes the activity on m's connection.
func (m *Member) Observed(a Activity, now time.Time) {
	m.activity = a
	if a.ProofTook > 0 {
		m.timing.limit(a.ProofTook)
	}
	m.proved(a.ProvedAt, now)

	m.presentAt = retry.Latest(m.presentAt, a.LastByte)
	if !m.probing && m.presentAt.After(m.probedAt) {
		m.presentAt = now // it owes no answer, and an idle client may not ask again for hours
	}
	m.bulkUntil = time.Time{}
	if a.MidMessage || m.answerMayBeQueued() {
		m.bulkUntil = a.StallsAt
	}
	// The member is not to blame for the time in which the client held its probe up.
	pausedAsking := a.Paused && !m.askedAt.IsZero() && !m.verdict.behind
	if m.withheld() || pausedAsking {
		m.askedAt = now
	}
}

// answerMayBeQueued reports whether much data has arrived since the probe was sent, and no
// later health check has got through it.
func (m *Member) answerMayBeQueued() bool {
	if m.askedAt.IsZero() || m.echoedAt.After(m.askedAt) {
		return false
	}
	return m.activity.Received-m.receivedAtAsk > bulkBytes
}

// withheld reports whether the probe is waiting in an interceptor, or for a free stream.
func (m *Member) withheld() bool {
	return !m.askedAt.IsZero() && !m.reasking && !m.activity.ProbeLeft
}

// proved records that a call which needed a quorum has succeeded. sent is when the call was
// sent.
func (m *Member) proved(sent, now time.Time) {
	if !sent.After(m.provedAt) {
		return
	}
	m.provedAt = sent
	if !m.inDoubt() {
		m.writtenAtLate = noLateCall // a probe's answer would reset this, but now no probe may be sent
	}
	if !m.askedAt.IsZero() && sent.After(m.askedAt) {
		m.askedAt = now // the probe gets a new timeout, since a later call has overtaken it
	}
	if sent.After(m.answeredAt) && (m.outcome == Leaderless || m.outcome == Failed) {
		m.setOutcome(Quorum, nil, now)
	}
}

// doubt asks for a proof from after now, unless one is wanted already.
func (m *Member) doubt(now time.Time) {
	if !m.inDoubt() {
		m.wantedAt = now
	}
}

func (m *Member) setOutcome(o Outcome, err error, now time.Time) {
	switch {
	case !o.refuses():
		m.refusingSince = time.Time{}
	case o != m.outcome:
		m.refusingSince, m.probation = now, probationProbes
	}
	m.outcome, m.err, m.needsWait = o, err, o == Leaderless
}

// Responded takes the header of any response.
func (m *Member) Responded(h Header, now time.Time) {
	m.id.hear(h, now)
	if h.Cluster != 0 && m.id.disputed() {
		m.wantedAt = now // so that probes settle it, if calls are few
	}
}

// A LateCall has outlasted its timeout.
type LateCall struct {
	// Overtaken is set if a later call on the connection has proved a quorum.
	Overtaken bool
	// Written is what Activity.Written was before the call.
	Written int64
}

// CallLate records a late call, and reports whether a review is needed now. Thousands of calls
// can be late together, so one needs a review only if a probe must be started or the call may
// need a copy.
func (m *Member) CallLate(c LateCall, now time.Time) (review bool) {
	if !c.Overtaken {
		m.doubt(now)
		if m.writtenAtLate == noLateCall || c.Written < m.writtenAtLate {
			m.writtenAtLate = c.Written
		}
	}
	needsProbe, mayNeedCopy := !c.Overtaken && !m.probing, m.id.Gateway || m.verdict.behind
	return needsProbe || mayNeedCopy
}

// CallMissed takes a call whose deadline passed before its answer came, and reports whether it
// calls for a review. With short deadlines, no call lasts long enough to be late.
//
// A healthy member also misses short deadlines, and writes may be held while a member is in
// doubt. So a missed call raises a doubt only if it had a round trip's time, and a probe may be
// sent at once to settle the doubt.
func (m *Member) CallMissed(sent, now time.Time) (review bool) {
	hadTime, mayProbe := now.Sub(sent) > m.timing.roundTrip(), now.Sub(m.probedAt) >= minTimeout
	if !hadTime || !mayProbe || m.inDoubt() {
		return false
	}
	m.doubt(now)
	return m.inDoubt()
}

// CallFailed takes a call or a stream that the member, or a proxy before it, could not serve.
func (m *Member) CallFailed(now time.Time) { m.doubt(now) }

// CallRefused takes a call that was refused with err, for want of a leader.
func (m *Member) CallRefused(err error, now time.Time) {
	// A refusal so soon after a proof may come from another member behind the same address.
	mayBeAnother := m.id.Gateway || now.Sub(m.provedAt) < electionTimeout
	// Only a probe could tell when there is a leader again.
	cannotProbe := m.outcome == Unsupported || m.outcome == closing
	if mayBeAnother || cannotProbe {
		m.doubt(now)
		return
	}
	m.setOutcome(Leaderless, err, now)
	m.answeredAt, m.echoedAt = now, now
}

// LeaderSuspected takes a sign, from any connection, that the leader may have failed. Then
// no member can take a write.
func (m *Member) LeaderSuspected(now time.Time) {
	m.probeTook = 0 // it is not only the reads that are slow
	if m.isPeer() {
		m.doubt(now)
	}
}

// StatusOutdated takes a sign that m's status would now say something else.
func (m *Member) StatusOutdated(now time.Time) { m.statusDueAt = now }

// Closing records that the connection takes no new requests. That need not be a fault: a healthy
// server also sends GOAWAY, and then finishes the calls that it has.
func (m *Member) Closing(now time.Time) {
	m.outcome, m.askedAt = closing, time.Time{}
	if m.refusingSince.IsZero() {
		m.refusingSince = now
	}
}

// ProbeSent takes the start of a probe that a verdict has asked for, and returns how long it
// may take before it is overdue.
func (m *Member) ProbeSent(q Question, now time.Time) (timeout time.Duration) {
	if q == AwaitLeader {
		m.needsWait, m.waiting = false, true
		return 0
	}
	m.probing, m.probedAt, m.probedInTerm = true, now, m.verdict.term
	if m.reasking = !m.askedAt.IsZero(); !m.reasking {
		m.askedAt, m.receivedAtAsk = now, m.activity.Received
	}
	return m.timeout()
}

// ProbeEnded takes the result of a probe.
func (m *Member) ProbeEnded(q Question, r Result, now time.Time) {
	switch q {
	case Echo:
		if r.Outcome == Answered {
			m.echoedAt = now
		}
	case AwaitLeader:
		m.waitEnded(r, now)
	default:
		m.probing = false
		if r.Outcome != NoAnswer { // with no answer, askedAt stays set, so the member stays overdue
			m.answered(q, r, now)
		}
	}
}

func (m *Member) answered(q Question, r Result, now time.Time) {
	overtakenByCopy := r.Sent.Sub(m.probedAt) > m.timeout()
	if r.Outcome == Leaderless || overtakenByCopy {
		m.lostProbeAt = now
	}
	if m.answeredAt.IsZero() {
		m.timing.estimate(r.Took) // the handshake may have been with a proxy next door
	}
	m.Responded(r.Header, now)
	m.id.named = m.id.named || r.Cluster != 0
	m.setOutcome(r.Outcome, r.Err, now)
	m.answeredAt, m.askedAt, m.writtenAtLate = now, time.Time{}, noLateCall

	if r.Outcome == Quorum {
		m.provedAt = retry.Latest(m.provedAt, r.Sent)
		m.probation = max(m.probation-1, 0)
		if !m.id.NewTermAt.After(r.Sent) { // the wait for an election says nothing of the member
			m.timing.sample(r.Took)
			m.probeTook = r.Took
		}
	}
	if q == AskStatus {
		m.statusAnswered(r, now)
	}
}

func (m *Member) statusAnswered(r Result, now time.Time) {
	m.id.asked = m.id.asked || r.Outcome != Failed
	m.statusTerm, m.leadsIn = max(m.probedInTerm, m.id.Term), 0
	if r.Leads {
		m.leadsIn = m.id.Term
	}
	switch {
	case m.statusDueAt.After(m.probedAt) && !m.statusDueAt.After(now): // the status was outdated after this probe left, so it stays due
	case r.StatusMissing:
		m.statusDueAt = now.Add(time.Second << min(m.statusMisses, maxStatusDoublings))
		m.statusMisses++
	default:
		m.statusDueAt, m.statusMisses = time.Time{}, 0
	}
}

func (m *Member) waitEnded(r Result, now time.Time) {
	m.waiting = false
	switch {
	case m.outcome != Leaderless:
	case r.Outcome == Quorum:
		m.setOutcome(Quorum, nil, now)
		m.provedAt = retry.Latest(m.provedAt, r.Sent)
	case r.Outcome == NewLeader:
		m.setOutcome(Answered, nil, now)
		m.wantedAt = now
	}
}
