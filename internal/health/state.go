package health

import (
	"errors"
	"fmt"
	"time"
)

// Routing reacts within a fraction of a second. A member is reported as bad only
// after longer, so that a hiccup stays out of the log.
const (
	unresponsiveAfter = time.Second
	// stuckAfter is for a member that answers, when no other does better. That is
	// how an election looks, until the member notices it.
	stuckAfter = 3 * time.Second
	// UnreachableAfter is for an attempt to connect that gets no answer.
	UnreachableAfter = 2 * time.Second
)

// The causes that the policy itself finds.
var (
	errNotConnected = errors.New("no answer to the connection attempt")
	errSilent       = errors.New("the member is connected, but does not answer")
	errStuck        = errors.New("the member answers, but completes no quorum read")
)

// State is what a client reports of a member. The root package publishes and
// documents each, so a new one goes last.
type State int

// The states.
const (
	Unknown State = iota
	Healthy
	Unreachable
	Unresponsive
	NoLeader
	Learner
	OtherCluster
)

var stateLabels = [...]string{"unknown", "healthy", "unreachable", "unresponsive", "no_leader", "learner", "other_cluster"}

func (s State) String() string {
	if s < 0 || int(s) >= len(stateLabels) {
		s = Unknown
	}
	return stateLabels[s]
}

// Status is an endpoint's state, since when it has held, and its cause.
type Status struct {
	State State
	Since time.Time
	Err   error
}

// Become returns s with this state and cause.
func (s Status) Become(state State, err error, now time.Time) Status {
	if state != s.State || s.Since.IsZero() {
		s.Since = now
	}
	s.State, s.Err = state, err
	return s
}

// Disconnected returns the status of an endpoint that has had no connection since
// down. dialErr is the cause, if an attempt has failed.
func (s Status) Disconnected(down time.Time, dialErr error, now time.Time) Status {
	switch {
	case dialErr != nil:
		return s.Become(Unreachable, dialErr, now)
	case now.Sub(down) >= UnreachableAfter:
		return s.Become(Unreachable, errNotConnected, now)
	case s.State == OtherCluster:
		return s // so that a reconnect does not report it again
	default:
		return s.Become(Unknown, nil, now)
	}
}

// Stray returns the status of an endpoint that is in another cluster than the client.
func (s Status) Stray(theirs, ours uint64, now time.Time) Status {
	return s.Become(OtherCluster, fmt.Errorf("the member is in cluster %x, and the client in cluster %x", theirs, ours), now)
}

// Connected returns the status of an endpoint whose connection is m. Until a fault has
// lasted long enough to report, the status stays as it was.
func (s Status) Connected(m *Member, standing Standing, v Verdict, now time.Time) Status {
	unresponsive := m.unresponsive(v, now)
	switch {
	case s.State == OtherCluster && standing == Pending:
		return s
	case m.Outcome == NotVoter:
		return s.Become(Learner, m.Err, now)
	case unresponsive != nil:
		return s.Become(Unresponsive, unresponsive, now)
	case m.Outcome == Leaderless:
		return s.Become(NoLeader, m.Err, now)
	case m.Outcome == Unsupported:
		return s.Become(Unknown, m.Err, now)
	case m.Outcome == Quorum && !m.overdue(now) && standing == Admitted:
		return s.Become(Healthy, nil, now)
	case s.State == Unreachable, s.State == OtherCluster:
		return s.Become(Unknown, nil, now)
	default:
		return s.Become(s.State, s.Err, now)
	}
}

// unresponsive returns why m is to be reported as that, or nil.
func (m *Member) unresponsive(v Verdict, now time.Time) error {
	waited := now.Sub(m.Asked) - 2*m.RoundTrip()
	switch {
	case m.Outcome == Failed && now.Sub(m.Refusing) >= minTimeout: // a connection that breaks fails a probe first
		return m.Err
	case !m.overdue(now) || waited < unresponsiveAfter:
		return nil
	case m.silent(now):
		return errSilent
	case m.Outcome == Leaderless || !m.stuck(now):
		return nil
	case v.Behind || waited >= stuckAfter:
		return errStuck
	default:
		return nil
	}
}
