package health

import (
	"cmp"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// minTimeout is how long a call or probe may take before it is late, on top of
	// twice its usual time. Being late only sets off a comparison with the other
	// members, so it can be short.
	minTimeout = 100 * time.Millisecond
	// maxNoise bounds how far one slow answer can put off failover.
	maxNoise = time.Second
	// probationProbes is how many good probes in a row a bad member needs before it
	// is preferred again, so that one that comes and goes stays out.
	probationProbes = 3
	// confirmations is how many answers in a row must show a new cluster on a
	// connection that had another. A gateway may have one stray behind it.
	confirmations = 8
)

// Outcome is what a probe found.
type Outcome int

// The outcomes.
const (
	// NoAnswer is a probe that timed out, at either end. It is also the outcome on a
	// new connection.
	NoAnswer Outcome = iota
	// Answered is the success of a request that takes no quorum.
	Answered
	// Quorum is the success of a quorum read.
	Quorum
	// NewLeader means that an election interrupted the read.
	NewLeader
	// Leaderless means that the member knows of no leader.
	Leaderless
	// NotVoter means that the member is a learner.
	NotVoter
	// Failed means that the member, or a proxy before it, is not serving.
	Failed
	// Closing means that the connection takes no new requests.
	Closing
	// Unsupported means that probes cannot work here, as when a gateway forbids them.
	// It says nothing about the member.
	Unsupported
)

func (o Outcome) refuses() bool {
	return o == Leaderless || o == NotVoter || o == Failed || o == Closing
}

// A Header is what a response says of its sender. A field that it lacks is zero.
type Header struct{ Cluster, Member, Term uint64 }

// A Result is the answer to a probe.
type Result struct {
	Outcome Outcome
	Err     error
	Header
	// Leads is set if the member's status names it as the leader.
	Leads bool
	// Sent is when the probe began, and Took how long its first request took.
	Sent time.Time
	Took time.Duration
}

// A Member is what is known of one connection, and of the member behind it.
type Member struct {
	Opened time.Time
	// Outcome and Err are from the latest probe that was answered, at Checked.
	Outcome Outcome
	Err     error
	Checked time.Time
	// Refusing is when the current run of refusals of one kind began, or zero.
	Refusing time.Time

	// Identified is set once the member has named its cluster, or has shown that it
	// will not. Header is the latest that came from that cluster.
	Identified bool
	Header
	// Gateway is set once different members have answered on the connection.
	Gateway bool
	// LostProbe is when a copy of a probe last overtook the first, or zero.
	LostProbe time.Time
	// NewTerm is when its term was last seen to rise, or zero.
	NewTerm time.Time
	// StatusTerm is the client's highest term when it last asked for the status, and
	// LeadsIn the term in which that named it as the leader, or zero.
	StatusTerm, LeadsIn uint64

	// Proved is when its latest proof of a quorum was sent, and Wanted when a newer
	// one was last wanted.
	Proved, Wanted time.Time
	// Probed is when the latest probe began.
	Probed time.Time
	// Asked is since when a probe has gone unanswered, or zero.
	Asked time.Time
	// Withheld is set while that probe has not left the client.
	Withheld bool
	// Echoed is when it last answered a health check that was sent after a probe.
	Echoed time.Time
	// Present is when it last sent a byte, or owed no answer. BulkUntil is how long a
	// large transfer counts as running, or zero.
	Present, BulkUntil time.Time

	// Written counts the bytes that have been sent to it. If hasLate is set, lateFrom is
	// that count before the first call that has been late since a probe was answered.
	Written, lateFrom int64
	hasLate           bool

	// Probation is how many good probes it still needs.
	Probation int

	samples [2]time.Duration // of the quorum reads' time, the latest first
	sampled int
	link    time.Duration // the quickest that any request has been

	rival      uint64 // another cluster, which has given the latest rivalCount answers
	rivalCount int
}

// NewMember returns the record for a connection that took handshake to open.
func NewMember(now time.Time, handshake time.Duration) Member {
	return Member{Opened: now, link: handshake}
}

// RoundTrip is the lower of its last two probes, so one slow answer does not raise it.
func (m *Member) RoundTrip() time.Duration {
	if m.sampled == 0 {
		return m.link
	}
	return min(m.samples[0], m.samples[1])
}

// Timeout returns how long a request that usually takes this long may take before it
// is late.
func Timeout(usual time.Duration) time.Duration { return minTimeout + 2*usual }

// Timeout is how long a probe may take before it is overdue. One that closely follows a
// slow answer has longer, so that a busy cluster is not probed harder.
func (m *Member) Timeout() time.Duration {
	if m.Asked.Sub(m.Checked) > answerLife {
		return Timeout(m.RoundTrip())
	}
	return Timeout(max(m.RoundTrip(), min(max(m.samples[0], m.samples[1]), maxNoise)))
}

// InDoubt reports whether a proof is wanted that is newer than the one m has.
func (m *Member) InDoubt() bool { return m.Wanted.After(m.Proved) && m.Outcome != Unsupported }

// Doubt asks for a proof from after now, unless one is wanted already.
func (m *Member) Doubt(now time.Time) {
	if !m.InDoubt() {
		m.Wanted = now
	}
}

// CallIsLate takes a call that has outlasted its timeout. written is the count of bytes
// that had been sent before it.
func (m *Member) CallIsLate(written int64, now time.Time) {
	m.Doubt(now)
	if !m.hasLate || written < m.lateFrom {
		m.hasLate, m.lateFrom = true, written
	}
}

// MissCall takes a call that was given up before its answer came. With short deadlines,
// no call lasts long enough to be late.
func (m *Member) MissCall(sent, now time.Time) {
	if now.Sub(sent) > m.RoundTrip() {
		m.Doubt(now)
	}
}

// RefuseCall takes a call that was refused for want of a leader.
func (m *Member) RefuseCall(err error, now time.Time) {
	// A refusal so soon after a proof may come from another member behind the same address.
	mayBeAnother := m.Gateway || now.Sub(m.Proved) < time.Second
	if mayBeAnother || m.Outcome == Unsupported || m.Outcome == Closing {
		m.Doubt(now)
		return
	}
	if m.Outcome != Leaderless {
		m.Refusing, m.Probation = now, probationProbes
	}
	m.Outcome, m.Err, m.Checked, m.Echoed = Leaderless, err, now, now
}

// HasQuorum reports whether m has just shown one.
func (m *Member) HasQuorum(now time.Time) bool {
	return m.Outcome == Quorum && now.Sub(m.Proved) < answerLife
}

// Prove takes the success of a call that needs a quorum, and was sent at that time. If its
// time is known, and shorter than the latest probe's, then that one is out of date.
func (m *Member) Prove(sent time.Time, took time.Duration, now time.Time) {
	if took > 0 && took < m.samples[0] {
		m.samples = [2]time.Duration{took, min(took, m.samples[1])}
	}
	if !sent.After(m.Proved) {
		return
	}
	m.Proved = sent
	if !m.Asked.IsZero() && sent.After(m.Asked) {
		m.Asked = now // the probe gets a new timeout, since a later call has overtaken it
	}
	if sent.After(m.Checked) && (m.Outcome == Leaderless || m.Outcome == Failed) {
		m.Outcome, m.Err, m.Refusing = Quorum, nil, time.Time{}
	}
}

// Hear takes the header of any response.
func (m *Member) Hear(h Header, now time.Time) {
	if h.Cluster == 0 {
		return
	}
	if m.Cluster != 0 && h.Cluster != m.Cluster {
		if h.Cluster != m.rival {
			m.rival, m.rivalCount = h.Cluster, 0
		}
		m.rivalCount++
		if m.rivalCount < confirmations {
			m.Wanted = now
			return
		}
		m.Header = Header{}
	}
	if m.Member != 0 && h.Member != 0 && h.Member != m.Member {
		m.Gateway = true
	}
	if m.Term != 0 && h.Term > m.Term {
		m.NewTerm = now
	}
	m.Header = Header{h.Cluster, cmp.Or(m.Member, h.Member), max(h.Term, m.Term)}
	m.rivalCount = 0
}

// Disputed reports whether the latest response came from another cluster than m's.
func (m *Member) Disputed() bool { return m.rivalCount > 0 }

// Record takes the result of a probe.
func (m *Member) Record(r Result, now time.Time) {
	if r.Outcome == NoAnswer {
		return // it stays asked
	}
	m.Hear(r.Header, now)
	if m.Checked.IsZero() {
		m.link = r.Took // the handshake may have been with a proxy next door
	}
	switch {
	case !r.Outcome.refuses():
		m.Refusing = time.Time{}
	case r.Outcome != m.Outcome:
		m.Refusing, m.Probation = now, probationProbes
	}
	m.Outcome, m.Err, m.Checked, m.Asked, m.hasLate = r.Outcome, r.Err, now, time.Time{}, false
	switch r.Outcome {
	case Answered:
		m.link = min(m.link, r.Took)
	case Quorum:
		m.Proved = retry.Latest(m.Proved, r.Sent)
		m.link = min(m.link, r.Took)
		m.Probation = max(m.Probation-1, 0)
		if !m.NewTerm.After(r.Sent) { // the wait for an election says nothing of the member
			m.sample(r.Took)
		}
	}
}

// RecordStatus is Record for the answer to a status request. term is the highest
// that the client had seen when it asked.
func (m *Member) RecordStatus(r Result, term uint64, now time.Time) {
	if r.Outcome == NoAnswer {
		return
	}
	m.Record(r, now)
	if r.Outcome != Failed {
		m.Identified = true
	}
	m.StatusTerm, m.LeadsIn = max(term, m.Term), 0
	if r.Leads {
		m.LeadsIn = m.Term
	}
}

// Close takes the news that the connection takes no new requests. A server also asks
// for that when all is well, and then finishes the calls that it has.
func (m *Member) Close(now time.Time) {
	m.Outcome, m.Asked = Closing, time.Time{}
	if m.Refusing.IsZero() {
		m.Refusing = now
	}
}

// RecordWait takes the result of a read that has waited for the member to get a leader.
func (m *Member) RecordWait(r Result, now time.Time) {
	switch {
	case m.Outcome != Leaderless:
	case r.Outcome == Quorum:
		m.Outcome, m.Err, m.Refusing, m.Proved = Quorum, nil, time.Time{}, retry.Latest(m.Proved, r.Sent)
	case r.Outcome == NewLeader:
		m.Outcome, m.Err, m.Refusing, m.Wanted = Answered, nil, time.Time{}, now
	}
}

func (m *Member) sample(took time.Duration) {
	if m.sampled == 0 {
		m.samples[0] = took
	}
	m.samples = [2]time.Duration{took, m.samples[0]}
	m.sampled++
}

// Demote puts m on probation, because work has had to leave it.
func (m *Member) Demote() { m.Probation = probationProbes }
