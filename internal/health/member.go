package health

import "time"

const (
	// minTimeout is how long a call or probe may take before it is late, on top of twice
	// its usual time. Being late only sets off a comparison with the other members, so it
	// can be short.
	minTimeout = 100 * time.Millisecond
	// maxNoise bounds how far one slow answer can put off failover.
	maxNoise = time.Second
)

// A Member is what is known of one connection, and of the member behind it. It is not safe
// for concurrent use.
type Member struct {
	openedAt time.Time
	id       Identity
	timing   timing
	activity Activity // as last observed
	verdict  Verdict  // of the latest review

	// outcome and err are from the latest answer to a probe, which came at answeredAt. A call
	// can change them too: its success clears a refusal, and its "no leader" error records one.
	outcome       Outcome
	err           error
	answeredAt    time.Time // zero before the first answer
	refusingSince time.Time // zero unless outcome is a refusal
	probation     int       // the good probes that it needs before it is Sound again

	provedAt time.Time // when the request was sent that last proved a quorum
	wantedAt time.Time // when a proof was last wanted; later than provedAt while in doubt

	probing     bool          // a probe is out
	reasking    bool          // the latest probe repeats one that got no answer
	probedAt    time.Time     // when the latest probe began; zero before the first
	askedAt     time.Time     // zero unless the latest probe is unanswered; its timeout counts from here
	echoedAt    time.Time     // when it last answered a health check, or refused a call for want of a leader
	probeTook   time.Duration // by the latest that proved a quorum; zero once the leader is suspected
	lostProbeAt time.Time     // when a probe last met a member with no quorum, or zero
	needsWait   bool          // it has said that it has no leader since the last AwaitLeader
	waiting     bool          // an AwaitLeader is out

	probedInTerm uint64 // the client's highest term at probedAt
	statusTerm   uint64 // the term in which its status was last asked for
	leadsIn      uint64 // zero unless that status named it as the leader, in this term
	// statusDueAt is zero unless its status is to be asked for again, whatever the term.
	// statusMisses counts the requests in a row that did not get it.
	statusDueAt  time.Time
	statusMisses int

	presentAt time.Time // when it last sent a byte, or owed no answer
	bulkUntil time.Time // when the large message that is arriving counts as stalled; zero if there is none
	// receivedAtAsk is Activity.Received at askedAt. writtenAtLate is Activity.Written
	// before the first call that has been late since the last answer, or noLateCall.
	receivedAtAsk, writtenAtLate int64
}

const noLateCall = -1

// NewMember returns the record for a connection that took handshake to open.
func NewMember(now time.Time, handshake time.Duration) *Member {
	m := &Member{openedAt: now, writtenAtLate: noLateCall}
	m.timing.estimate(handshake)
	m.verdict.State = Unidentified
	return m
}

// Identity returns who is behind m's connection.
func (m *Member) Identity() Identity { return m.id }

// Verdict returns the result of the latest review.
func (m *Member) Verdict() Verdict { return m.verdict }

// Timeout returns how long a request that usually takes this long may take before it is late.
func Timeout(usual time.Duration) time.Duration { return minTimeout + 2*usual }

// timeout is how long a probe may take before it is overdue. One that closely follows a
// slow answer has longer, so that a busy cluster is not probed harder.
func (m *Member) timeout() time.Duration {
	usual := m.timing.roundTrip()
	if m.askedAt.Sub(m.answeredAt) <= answerLife {
		usual = max(usual, min(max(m.timing.latest, m.timing.previous), maxNoise))
	}
	return Timeout(usual)
}

// timing has the times of a member's last two quorum reads. Before the first, both are an
// estimate.
type timing struct {
	latest, previous time.Duration
	samples          int
}

func (t *timing) measured() bool { return t.samples > 0 }

// roundTrip is the lower of the two, so that one slow answer does not raise it.
func (t *timing) roundTrip() time.Duration { return min(t.latest, t.previous) }

func (t *timing) estimate(took time.Duration) { t.latest, t.previous = took, took }

func (t *timing) sample(took time.Duration) {
	if !t.measured() {
		t.estimate(took)
	}
	t.latest, t.previous = took, t.latest
	t.samples++
}

// limit lowers the figures to the time of a call, if that was quicker. It never raises them,
// because a call may be slow only for the work that it asks for.
func (t *timing) limit(took time.Duration) {
	if took < t.latest {
		t.latest, t.previous = took, min(took, t.previous)
	}
}
