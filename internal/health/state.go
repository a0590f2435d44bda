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
	stuckAfter       = 3 * time.Second
	unreachableAfter = 2 * time.Second
)

// The causes that the policy itself finds.
var (
	errNotConnected = errors.New("no answer to the connection attempt")
	errSilent       = errors.New("the member is connected, but does not answer")
	errStuck        = errors.New("the member answers, but completes no quorum read")
)

// State is what a client reports of a member. The root package documents each,
// and declares the same values in the same order.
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

func (s *step) updateStatus(e *Endpoint) {
	state, err := s.stateOf(e)
	if state != e.Status.State || e.Status.Since.IsZero() {
		e.Status.Since = s.now
	}
	e.Status.State, e.Status.Err = state, err
}

func (s *step) stateOf(e *Endpoint) (State, error) {
	c := e.Conn
	switch {
	case c == nil && e.DialErr != nil:
		return Unreachable, e.DialErr
	case c == nil && s.reached(e.Down.Add(unreachableAfter)):
		return Unreachable, errNotConnected
	case e.Status.State == OtherCluster && (c == nil || c.Standing == Unidentified):
		return OtherCluster, e.Status.Err // so that a reconnect does not report it again
	case c == nil, s.interval <= 0:
		return Unknown, nil
	case c.Standing == Stray && s.choosing.IsZero():
		return OtherCluster, fmt.Errorf("the member is in cluster %x, and the client in cluster %x", c.cluster, s.Cluster)
	case c.outcome == NotVoter:
		return Learner, c.err
	case s.silent(c) && s.reached(c.asked.Add(unresponsiveAfter+2*c.latency())):
		return Unresponsive, errSilent
	case c.outcome == Leaderless:
		return NoLeader, c.err
	case s.overdue(c) && s.answering(c) &&
		(!c.behind.IsZero() && s.reached(c.asked.Add(unresponsiveAfter)) || s.reached(c.asked.Add(stuckAfter))):
		return Unresponsive, errStuck
	case c.outcome == Failed && s.reached(c.failing.Add(minTimeout)): // a connection that breaks fails a probe first
		return Unresponsive, c.err
	case c.outcome == Unsupported:
		return Unknown, c.err
	case c.outcome == Quorum && !s.overdue(c) && c.Standing == Own:
		return Healthy, nil
	case e.Status.State == Unreachable, e.Status.State == OtherCluster && c.Standing == Own:
		return Unknown, nil
	default:
		return e.Status.State, e.Status.Err
	}
}

// Describe says in plain words what s was at now.
func (s Status) Describe(now time.Time) string {
	lasting := ""
	if d := now.Sub(s.Since); !s.Since.IsZero() && d >= time.Second {
		lasting = fmt.Sprintf(" for %d s", int(d.Seconds()))
	}
	switch {
	case s.State == NoLeader && lasting != "":
		return "has had no leader" + lasting
	case s.State == NoLeader:
		return "has no leader"
	case s.State == Learner:
		return "is a learner, which cannot show a quorum"
	case s.State == Unresponsive && s.Err != nil:
		return "unresponsive" + lasting + ": " + s.Err.Error()
	case s.Err != nil:
		return s.Err.Error()
	case s.State == Healthy:
		return "was healthy when last checked, but has not answered in time"
	default:
		return "has not answered yet"
	}
}
