package etcdx

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
)

// A Member is what a client knows of one endpoint.
type Member struct {
	// Endpoint is as the caller wrote it, less any password.
	Endpoint string
	State    MemberState
	// Since is when the client first saw it in this state. It is zero if the
	// client is idle, closed or not from [New].
	Since time.Time
	// Err is the cause, if there is one. Its text is safe to print.
	Err error
}

// MemberState is the state of a [Member]. Later releases may add states.
type MemberState int

// The states.
const (
	// MemberUnknown has not been checked yet, or cannot be.
	MemberUnknown MemberState = MemberState(health.LabelUnknown)
	// MemberHealthy has completed a quorum read, and has shown no fault since.
	MemberHealthy MemberState = MemberState(health.LabelHealthy)
	// MemberUnreachable cannot be connected to.
	MemberUnreachable MemberState = MemberState(health.LabelUnreachable)
	// MemberUnresponsive is connected, but does not answer or completes no read: it
	// may be frozen, or its disk may hang.
	MemberUnresponsive MemberState = MemberState(health.LabelUnresponsive)
	// MemberNoLeader says that it has no leader.
	MemberNoLeader MemberState = MemberState(health.LabelNoLeader)
	// MemberLearner is a learner, which refuses most calls.
	MemberLearner MemberState = MemberState(health.LabelLearner)
	// MemberOtherCluster belongs to another cluster than the client, and gets no calls.
	MemberOtherCluster MemberState = MemberState(health.LabelOtherCluster)
)

// String returns the state's label, such as "no_leader". Labels never change.
func (s MemberState) String() string { return health.Label(s).String() }

// Members returns what c knows now of each endpoint, in the order given. It does
// no I/O. A client checks only the members that it uses, so a state may be old;
// [CheckQuorum] asks afresh. On a plain clientv3 client all states are unknown.
func Members(c *clientv3.Client) []Member {
	state := clientOf(c)
	return state.members(state.EndpointStates())
}

func (c *client) members(eps []balancer.Endpoint) []Member {
	members := make([]Member, len(eps))
	for i, ep := range eps {
		members[i] = c.member(ep)
	}
	return members
}

func (c *client) member(ep balancer.Endpoint) Member {
	err := ep.Report.Err
	if ep.Report.Label == health.LabelUnreachable {
		why := c.endpointError(ep)
		err = cause.Reword(why.Err, why.describe())
	}
	return Member{Endpoint: displayName(ep.Name), State: MemberState(ep.Report.Label), Since: ep.Report.Since, Err: c.Sanitize(err)}
}

// displayName returns an endpoint in a form that is safe to print. Auto-sync takes
// endpoints from the server, so they are escaped too.
func displayName(endpoint string) string { return cause.Escape(cause.Redact(endpoint, endpoint)) }

// describe says in plain words what m was at now.
func (m Member) describe(now time.Time) string {
	lasting := ""
	if d := now.Sub(m.Since); !m.Since.IsZero() && d >= time.Second {
		lasting = fmt.Sprintf(" for %d s", int(d.Seconds()))
	}
	switch {
	case m.State == MemberNoLeader && lasting != "":
		return "has had no leader" + lasting
	case m.State == MemberNoLeader:
		return "has no leader"
	case m.State == MemberLearner:
		return "is a learner, which cannot show a quorum"
	case m.State == MemberUnresponsive && m.Err != nil:
		return "unresponsive" + lasting + ": " + m.Err.Error()
	case m.Err != nil:
		return m.Err.Error()
	case m.State == MemberHealthy:
		return "was healthy when last checked, but has not answered in time"
	default:
		return "has not answered yet"
	}
}

// CheckQuorum is a readiness check. It returns nil as soon as one member has
// completed a quorum read that began after the call, which takes no permission
// on any key. If ctx ends first, or c is closed, it returns a [*QuorumError].
// It says nothing about a CORRUPT or NOSPACE alarm, which [Diagnose] reports.
//
// It also takes a plain clientv3 client, for which it knows only the latest
// failure, and not which endpoint that was about. A client that is embedded in a
// server has no endpoints, and gets the error of its one read.
func CheckQuorum(ctx context.Context, c *clientv3.Client) error {
	return clientOf(c).CheckQuorum(ctx)
}

// A QuorumError says why no member could show a quorum, endpoint by endpoint.
// [CheckQuorum] returns it, and so do calls under [WithDeadlineCauses].
//
// It unwraps to the context's error. It is transient unless the client was closed.
// For a write that was held back in the client, [MaybeApplied] is false. One that
// a test builds is like that: a timeout, with nothing sent.
type QuorumError struct {
	// Members is in the order in which the endpoints were given.
	Members []Member

	headed
	at time.Time
}

// QuorumError implements transport.Front.
func (c *client) QuorumError(h errclass.Heading, eps []balancer.Endpoint) error {
	h.Subject = errclass.NoQuorum
	return &QuorumError{Members: c.members(eps), headed: errclass.Head(h), at: time.Now()}
}

func (e *QuorumError) heading() errclass.Heading {
	if h, ok := errclass.HeadingOf(e.headed); ok {
		return h
	}
	return errclass.Heading{Subject: errclass.NoQuorum, Stopped: context.DeadlineExceeded}
}

// Error returns a heading, and then a line for each endpoint.
func (e *QuorumError) Error() string {
	text := e.heading().String()
	for _, m := range e.Members {
		text += "\n" + errclass.Indent + cause.Escape(m.Endpoint+": "+m.describe(e.at))
	}
	return text
}

// Unwrap returns the error of the context that ended the wait.
func (e *QuorumError) Unwrap() error { return e.heading().Stopped }

// GRPCStatus returns Unavailable, with the error's text.
func (e *QuorumError) GRPCStatus() *status.Status { return status.New(codes.Unavailable, e.Error()) }

// Timeout reports whether a deadline ended the wait. It keeps os.IsTimeout true
// where clientv3 would have returned context.DeadlineExceeded.
func (e *QuorumError) Timeout() bool { return errors.Is(e.heading().Stopped, context.DeadlineExceeded) }

// IsProbe reports whether etcdx made the call with this context for itself: a
// health probe, a version check, a quorum check, a recipe's check or auto-sync. It is for
// interceptors and stats handlers, to keep such calls out of metrics and traces.
// Logins, watch streams and keep-alive streams are the program's own work.
func IsProbe(ctx context.Context) bool {
	return balancer.IsInternal(ctx)
}
