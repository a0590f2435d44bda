package health

import (
	"errors"
	"fmt"
	"time"
)

// Routing reacts within a fraction of a second. A member is reported as bad only after
// longer, so that a hiccup stays out of the log.
const (
	unresponsiveAfter = time.Second
	// stuckAfter is the delay for a stuck member when no peer does better. It is longer, because
	// all members look stuck between a leader's failure and the election.
	stuckAfter = 3 * time.Second
	// UnreachableAfter is for an attempt to connect that gets no answer.
	UnreachableAfter = 2 * time.Second
)

// The causes that this package finds itself.
var (
	errNotConnected = errors.New("no answer to the connection attempt")
	errSilent       = errors.New("the member is connected, but does not answer")
	errStuck        = errors.New("the member answers, but completes no quorum read")
)

// A Label is what the program is told of an endpoint. It follows the State of the endpoint's
// connection, once that has lasted. The root package publishes each, so a new one goes last.
type Label int

// The labels.
const (
	LabelUnknown Label = iota
	LabelHealthy
	LabelUnreachable
	LabelUnresponsive
	LabelNoLeader
	LabelLearner
	LabelOtherCluster
)

var labelTexts = [...]string{"unknown", "healthy", "unreachable", "unresponsive", "no_leader", "learner", "other_cluster"}

func (l Label) String() string {
	if l < 0 || int(l) >= len(labelTexts) {
		l = LabelUnknown
	}
	return labelTexts[l]
}

// A Report is an endpoint's label, since when it has held, and its cause.
type Report struct {
	Label Label
	Since time.Time
	Err   error
}

func (r Report) become(label Label, err error, now time.Time) Report {
	if label != r.Label || r.Since.IsZero() {
		r.Since = now
	}
	r.Label, r.Err = label, err
	return r
}

// Unwatched returns the next report on an endpoint whose health is not checked.
func (r Report) Unwatched(now time.Time) Report { return r.become(LabelUnknown, nil, now) }

// Disconnected returns the next report on an endpoint that has had no connection since down.
// dialErr is the cause, if an attempt has failed.
func (r Report) Disconnected(down time.Time, dialErr error, now time.Time) Report {
	switch {
	case dialErr != nil:
		return r.become(LabelUnreachable, dialErr, now)
	case now.Sub(down) >= UnreachableAfter:
		return r.become(LabelUnreachable, errNotConnected, now)
	case r.Label == LabelOtherCluster:
		return r // so that a reconnect does not report it again
	default:
		return r.become(LabelUnknown, nil, now)
	}
}

// Connected returns the next report on an endpoint whose connection is m. Until a fault has
// lasted long enough to report, the label stays as it was.
func (r Report) Connected(m *Member, vote Vote) Report {
	state, now := m.verdict.State, m.verdict.at
	unresponsive := m.unresponsive(now)
	switch {
	case state == Stray && vote.Settled():
		return r.become(LabelOtherCluster, fmt.Errorf("the member is in cluster %x, and the client in cluster %x", m.id.Cluster, vote.cluster), now)
	case state == Stray, r.Label == LabelOtherCluster && !state.Admitted():
		return r // the client may be about to follow it
	case m.outcome == NotVoter:
		return r.become(LabelLearner, m.err, now)
	case unresponsive != nil:
		return r.become(LabelUnresponsive, unresponsive, now)
	case m.outcome == Leaderless:
		return r.become(LabelNoLeader, m.err, now)
	case m.outcome == Unsupported:
		return r.become(LabelUnknown, m.err, now)
	case m.outcome == Quorum && state.Untroubled():
		return r.become(LabelHealthy, nil, now)
	case r.Label == LabelUnreachable, r.Label == LabelOtherCluster:
		return r.become(LabelUnknown, nil, now)
	default:
		return r.become(r.Label, r.Err, now)
	}
}

// unresponsive returns the cause with which m is to be reported as unresponsive, or nil if it is
// not to be.
func (m *Member) unresponsive(now time.Time) error {
	waited := now.Sub(m.askedAt) - 2*m.timing.roundTrip()
	switch {
	case m.outcome == Failed && now.Sub(m.refusingSince) >= minTimeout: // wait, in case the probe failed because the connection is breaking
		return m.err
	case !m.overdue(now) || waited < unresponsiveAfter:
		return nil
	case m.silent(now):
		return errSilent
	case m.outcome == Leaderless || !m.stuck(now):
		return nil
	case m.verdict.behind || waited >= stuckAfter:
		return errStuck
	default:
		return nil
	}
}
