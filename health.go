package etcdx

import (
	"context"
	"errors"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/transport"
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
	MemberUnknown MemberState = iota
	// MemberHealthy has completed a quorum read, and has shown no fault since.
	MemberHealthy
	// MemberUnreachable cannot be connected to.
	MemberUnreachable
	// MemberUnresponsive is connected, but does not answer or completes no read: it
	// may be frozen, or its disk may hang.
	MemberUnresponsive
	// MemberNoLeader says that it has no leader.
	MemberNoLeader
	// MemberLearner is a learner, which refuses most calls.
	MemberLearner
	// MemberOtherCluster belongs to another cluster than the client, and gets no calls.
	MemberOtherCluster
)

// String returns the state's label, such as "no_leader". Labels never change.
func (s MemberState) String() string { return health.State(s).String() }

// Members returns what c knows now of each endpoint, in the order given. It does
// no I/O. A client checks only the members that it uses, so a state may be old;
// [CheckQuorum] asks afresh. On a plain clientv3 client all states are unknown.
func Members(c *clientv3.Client) []Member {
	return publicMembers(clientOf(c).Members())
}

func publicMembers(members []transport.Member) []Member {
	out := make([]Member, len(members))
	for i, m := range members {
		out[i] = Member{Endpoint: m.Endpoint, State: MemberState(m.State), Since: m.Since, Err: m.Err}
	}
	return out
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

func newQuorumError(h errclass.Heading, members []transport.Member) error {
	h.Subject = errclass.NoQuorum
	return &QuorumError{Members: publicMembers(members), headed: errclass.Head(h), at: time.Now()}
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
		s := health.Status{State: health.State(m.State), Since: m.Since, Err: m.Err}
		text += "\n" + errclass.Indent + cause.Escape(m.Endpoint+": "+s.Describe(e.at))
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

// An Event is something that has happened in a client; see [WithObserver]. Each
// kind says which fields it sets.
type Event struct {
	Kind EventKind
	// Endpoint is as the caller wrote it, less any password. It is empty if no
	// member is known to be involved.
	Endpoint string
	State    MemberState
	// Method is the full gRPC name.
	Method string
	Lease  clientv3.LeaseID
	// Err is the cause, if there is one. Its text is safe to print.
	Err error
}

// EventKind says what an [Event] is about. Later releases may add kinds.
type EventKind int

// The kinds.
const (
	// EventMemberChanged has the Endpoint, its new State, and any cause.
	EventMemberChanged EventKind = iota
	// EventCallRetried means that etcdx sent a call again, or to a second member.
	// It has the Method, the Endpoint that was tried before, and the cause.
	EventCallRetried
	// EventStreamMoved means that a watch or keep-alive stream was replaced while
	// it was still open. It has the Method, the new Endpoint and any cause.
	EventStreamMoved
	// EventStreamResumed is the same for a stream that had ended.
	EventStreamResumed
	// EventLeaseLost means that a lease which was being kept alive can no longer
	// be relied on. It has the Lease and the cause.
	EventLeaseLost
	// EventClusterChanged has a cause that matches [ErrClusterChanged].
	EventClusterChanged
	// EventsDropped stands where events were dropped. Its cause says how many.
	EventsDropped
)

// String returns the kind's label, such as "lease_lost". Labels never change.
func (k EventKind) String() string { return event.Kind(k).String() }

func publicEvent(e event.Event) Event {
	out := Event{Kind: EventKind(e.Kind), Endpoint: e.Endpoint, State: MemberState(e.State), Method: e.Method, Err: e.Err}
	if len(e.Leases) > 0 {
		out.Lease = clientv3.LeaseID(e.Leases[0])
	}
	return out
}

// IsProbe reports whether etcdx made the call with this context for itself: a
// health probe, a version check, a quorum check or auto-sync. It is for
// interceptors and stats handlers, to keep such calls out of metrics and traces.
// Logins, watch streams and keep-alive streams are the program's own work.
func IsProbe(ctx context.Context) bool {
	call := balancer.CallOf(ctx)
	return call != nil && call.Internal
}
