package health

import (
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// answerLife is how long an answer shows that a member is there. It covers the
	// time between two probes of one that has no leader.
	answerLife = 3 * time.Second
	// echoGrace is the time for a health check to be acted on.
	echoGrace = 50 * time.Millisecond
	// lossyFor is how long a gateway is distrusted after it has lost a probe.
	lossyFor = 30 * time.Second
	// goneAfter is how long a member sends nothing before even one with no leader is better.
	goneAfter = 3 * time.Second
	// DeadAfter is how long a member sends nothing at all before the calls on it that
	// have no deadline are ended. Nothing else would ever end them.
	DeadAfter = 20 * time.Second
	// An upload of more than largeUpload bytes puts that off, as if the link carried only
	// slowestLink bytes a second.
	largeUpload, slowestLink = 16 << 10, 1 << 10
	// laggingSamples is how many probes a member must have had to be called lagging.
	// The first ones meet the rush of a start.
	laggingSamples = 4
)

// Rank says how much a member is preferred. Calls use those of the best rank there
// is, so if all are bad, all are used.
type Rank int

// The ranks, from the best.
const (
	Sound Rank = iota
	// Degraded works, but is much slower than another, or was bad not long ago.
	Degraded
	// Doubted is being checked.
	Doubted
	// Answering is troubled, but is there. It can serve serializable reads.
	Answering
	// Silent is troubled, and sends nothing.
	Silent
	// NonVoter is a learner, which refuses nearly everything.
	NonVoter
)

// Prospect says what a write can expect of a member that is not known to be healthy.
type Prospect int

// The prospects, from the least telling.
const (
	// Inconclusive means that nothing more will be known soon. The link may be slow.
	Inconclusive Prospect = iota
	// Checking means that a probe is about to tell.
	Checking
	// Stuck means that the member answers, but completes no quorum read.
	Stuck
	// NoElected means that the member says that it has no leader.
	NoElected
	// Unprobed means that probes have never worked here, although calls may.
	Unprobed
)

// A Rating is what the picker needs to know of a member.
type Rating struct {
	Rank     Rank
	Prospect Prospect
	// Leads is set if it is the leader.
	Leads bool
}

// A Verdict is all that follows for one member.
type Verdict struct {
	Rating
	// Behind is set if reads and streams should leave it.
	Behind bool
	// Lagging is set if streams should, because it is much slower than another.
	Lagging bool
	// Noise is how long the slowest of its fit peers took over its latest probe.
	Noise time.Duration
	// Dead is set if it has been asked, and has sent nothing for DeadAfter.
	Dead bool
	// Lossy is set for a gateway that has a bad member behind it.
	Lossy bool
}

// Judge compares m with its peers, which are the members that take calls. m may be
// among them.
func Judge(m *Member, peers []*Member, now time.Time) Verdict {
	v := Verdict{
		Dead:  m.SilentFor(now) >= DeadAfter+m.uploadTime(),
		Lossy: m.Gateway && now.Sub(m.LostProbe) < lossyFor,
	}
	v.Leads = !m.Gateway && m.LeadsIn != 0 && m.LeadsIn >= HighestTerm(peers)
	slow := false
	for _, peer := range peers {
		if peer == m {
			continue
		}
		v.Behind = v.Behind || m.overtakenBy(peer, now)
		if !peer.fit(now) {
			continue
		}
		v.Noise = max(v.Noise, min(peer.samples[0], maxNoise))
		slow = slow || m.slowerThan(peer)
		// The peer's figures must be the newer, or all may have become slow since.
		v.Lagging = v.Lagging || m.lags(peer, now) && !peer.Checked.Before(m.Checked)
	}
	v.Rank = m.rank(slow, now)
	if v.Rank > Degraded {
		v.Prospect = m.prospect(now)
	}
	return v
}

// NeedsProofFrom reports whether m cannot be judged until peer has been probed. That
// is worth a probe only if the client has work that could leave m.
func (m *Member) NeedsProofFrom(peer *Member, d Demand, now time.Time) bool {
	since, troubled := m.trouble(now)
	if !troubled {
		return d.Occupied && m.lags(peer, now) && peer.Checked.Before(m.Checked)
	}
	hasWork := d.Calling || d.Occupied
	return hasWork && !m.receiving(now) && peer.Proved.Before(retry.Latest(since, m.BulkUntil))
}

// HighestTerm returns the latest raft term that any of members has shown.
func HighestTerm(members []*Member) (term uint64) {
	for _, m := range members {
		term = max(term, m.Term)
	}
	return term
}

// trouble returns since when m has refused probes or been overdue, if it has.
func (m *Member) trouble(now time.Time) (since time.Time, troubled bool) {
	switch {
	case !m.Refusing.IsZero():
		return m.Refusing, true
	case m.overdue(now):
		return m.Asked.Add(m.Timeout()), true
	default:
		return time.Time{}, false
	}
}

// Troubled reports whether m refuses probes, or has one overdue.
func (m *Member) Troubled(now time.Time) bool {
	_, troubled := m.trouble(now)
	return troubled
}

func (m *Member) overdue(now time.Time) bool {
	return !m.Asked.IsZero() && now.Sub(m.Asked) >= m.Timeout()
}

// fit reports whether m can be held up to others as an example.
func (m *Member) fit(now time.Time) bool { return m.sampled > 0 && !m.Troubled(now) }

// overtakenBy reports whether peer has proved a quorum since m's trouble began, or at
// least answers while m has long been silent.
func (m *Member) overtakenBy(peer *Member, now time.Time) bool {
	if m.SilentFor(now) >= goneAfter && !m.receiving(now) && peer.prospect(now) == NoElected {
		return true
	}
	since, troubled := m.trouble(now)
	if !troubled || !peer.fit(now) {
		return false
	}
	// A proof from before a transfer stalled says nothing: the whole link may have paused.
	if peer.Proved.Before(retry.Latest(since, m.BulkUntil)) {
		return false
	}
	// When all are slow, one of them is still the first to answer.
	return !m.Refusing.IsZero() || 2*peer.samples[0] < now.Sub(m.Asked)
}

// slowerThan reports whether m usually takes as long as would be late for peer.
func (m *Member) slowerThan(peer *Member) bool {
	return m.RoundTrip() > Timeout(peer.samples[0])
}

func (m *Member) lags(peer *Member, now time.Time) bool {
	return m.sampled >= laggingSamples && m.slowerThan(peer) && !m.receiving(now)
}

// uploadTime returns how long the requests that m has not answered may still be on their
// way. Buffers can swallow megabytes, so the client cannot see them move.
func (m *Member) uploadTime() time.Duration {
	if unanswered := m.Written - m.lateFrom; m.hasLate && unanswered > largeUpload {
		return time.Duration(unanswered/slowestLink) * time.Second
	}
	return 0
}

func (m *Member) receiving(now time.Time) bool { return now.Before(m.BulkUntil) }

// answers reports whether m has lately answered something, and has left no later
// request overdue.
func (m *Member) answers(now time.Time) bool {
	if m.overdue(now) {
		return m.Echoed.After(m.Asked) && now.Sub(m.Echoed) < answerLife+m.Timeout()
	}
	return now.Sub(m.Checked) < answerLife+m.Timeout()
}

// stuck is never true of a gateway, where the next request may reach another member.
func (m *Member) stuck(now time.Time) bool {
	return !m.Gateway && m.overdue(now) && m.answers(now) && !m.receiving(now)
}

func (m *Member) silent(now time.Time) bool {
	return m.overdue(now) && !m.answers(now) && !m.receiving(now)
}

// SilentFor returns for how long m has been asked, and has not sent a byte.
func (m *Member) SilentFor(now time.Time) time.Duration {
	if m.Asked.IsZero() {
		return 0
	}
	return now.Sub(retry.Latest(m.Asked, m.Present))
}

func (m *Member) rank(slow bool, now time.Time) Rank {
	switch {
	case m.Outcome == NotVoter:
		return NonVoter
	case m.silent(now):
		return Silent
	case m.Troubled(now):
		return Answering
	case m.InDoubt():
		return Doubted
	case slow, m.Probation > 0 && m.Outcome != Unsupported:
		return Degraded
	default:
		return Sound
	}
}

func (m *Member) prospect(now time.Time) Prospect {
	switch {
	case m.Outcome == Failed && m.sampled == 0:
		return Unprobed
	case m.Outcome == Leaderless && m.answers(now):
		return NoElected
	case m.stuck(now) && m.sampled > 0:
		return Stuck
	case m.Refusing.IsZero() && now.Before(m.checkedBy()):
		return Checking
	default:
		return Inconclusive
	}
}

// checkedBy returns when a member that is there will have shown that. The health
// check leaves one timeout after the probe, and has as long again.
func (m *Member) checkedBy() time.Time {
	var began time.Time
	switch {
	case !m.Asked.IsZero() && !m.Withheld:
		began = m.Asked
	case m.InDoubt():
		began = m.Wanted
	}
	return began.Add(2*m.Timeout() + echoGrace)
}
