package health

import "time"

const (
	// MoveGrace is how long a member is bad before work that is costly to repeat leaves it.
	// That lets a hiccup pass, and the news of an election spread.
	MoveGrace = 300 * time.Millisecond
	// DeadAfter is how long a member sends nothing at all before the calls on it that have
	// no deadline are ended. Nothing else would ever end them.
	DeadAfter = 20 * time.Second
	// lossyFor is how long a gateway is distrusted after it has lost a probe.
	lossyFor = 30 * time.Second
)

// A Rating is what the picker needs to know of a member.
type Rating struct {
	State State
	// Checking is set if it is not healthy, but a probe is about to tell more.
	Checking bool
	// Leads is set if it is the leader.
	Leads bool
	// Backlogged is set if it is slow and its link is not: a health check has overtaken one of
	// its probes, and it has not been quick since.
	Backlogged bool
}

// A Verdict is all that follows for one member from a review.
type Verdict struct {
	Rating
	// Needed is set if the member's health matters to the client now.
	Needed bool
	// RoundTrip is the usual time of a quorum read.
	RoundTrip time.Duration

	// Probe is the question to put to it now, if any.
	Probe Question
	// AwaitLeader is set if an AwaitLeader probe is to be started, besides any in Probe.
	AwaitLeader bool
	// RepeatProbe is set if a copy of a probe that is out could tell something.
	RepeatProbe bool
	// TrySpare is set if a second connection to its address could do better.
	TrySpare bool
	// MoveStreams is set if its streams should leave it. It has then been bad for BadFor.
	MoveStreams bool
	BadFor      time.Duration
	// AdviseCalls is false if NeedsCopy and Lost are false for every call, of which there may be thousands.
	AdviseCalls bool
	// NextReview is when the verdict may change with nothing but time, or zero.
	NextReview time.Time

	at       time.Time     // of the review
	term     uint64        // the highest that any peer has shown
	behind   bool          // a peer has overtaken it
	lagging  bool          // it is much slower than a peer, by figures that are current
	dead     bool          // it has owed an answer and sent nothing for DeadAfter
	badSince time.Time     // zero unless it is behind, lagging or a stray
	noise    time.Duration // the time of the slowest fit peer's latest probe
}

// NeedsCopy reports whether a late call on m should also be sent to another member. sent is when
// the call was sent. patience is how long m must have been behind first, and is zero for a call
// that is cheap to repeat.
func (m *Member) NeedsCopy(sent time.Time, patience time.Duration) bool {
	v := &m.verdict
	switch {
	case v.behind:
		return m.outcome == Leaderless || v.BadFor >= patience+v.noise
	case !m.provedAt.After(sent), m.receiving(v.at):
		return false
	}
	// A later request has overtaken this one. That is usual for a costly one, unless there
	// is reason to think that it waits on a bad member further along: one behind a gateway,
	// or a failed leader to which it was forwarded.
	if patience > 0 {
		return m.id.Gateway && v.at.Sub(m.lostProbeAt) < lossyFor
	}
	return m.id.Gateway || m.id.NewTermAt.After(sent)
}

// Lost reports whether a call that was sent to m at that time will never be answered.
func (m *Member) Lost(sent time.Time) bool {
	return m.verdict.dead && m.verdict.at.Sub(sent) >= DeadAfter
}
