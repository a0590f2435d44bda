package etcdx

import (
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/stream"
	"github.com/etcdx/etcdx/internal/transport"
)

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
	EventMemberChanged EventKind = EventKind(event.MemberChanged)
	// EventCallRetried means that etcdx sent a call again, or to a second member.
	// It has the Method, the Endpoint that was tried before, and the cause.
	EventCallRetried EventKind = EventKind(event.CallRetried)
	// EventStreamMoved means that a watch or keep-alive stream was replaced while
	// it was still open. It has the Method, the new Endpoint and any cause.
	EventStreamMoved EventKind = EventKind(event.StreamMoved)
	// EventStreamResumed is the same for a stream that had ended.
	EventStreamResumed EventKind = EventKind(event.StreamResumed)
	// EventLeaseLost means that a lease which was being kept alive can no longer
	// be relied on. It has the Lease and the cause.
	EventLeaseLost EventKind = EventKind(event.LeaseLost)
	// EventClusterChanged has a cause that matches [ErrClusterChanged].
	EventClusterChanged EventKind = EventKind(event.ClusterChanged)
	// EventsDropped stands where events were dropped. Its cause says how many.
	EventsDropped EventKind = EventKind(event.EventsDropped)
)

// String returns the kind's label, such as "lease_lost". Labels never change.
func (k EventKind) String() string { return event.Kind(k).String() }

// Publish implements transport.Front.
func (c *client) Publish(kind event.Kind, endpoint, method string, err error) {
	c.publish(kind, endpoint, method, err, nil)
}

// ReportLoss implements lease.Client.
func (c *client) ReportLoss(a stream.Attempt, why error, lost []clientv3.LeaseID) {
	endpoint, method := transport.Describe(a)
	c.publish(event.LeaseLost, endpoint, method, why, lost)
}

func (c *client) publish(kind event.Kind, endpoint, method string, err error, lost []clientv3.LeaseID) {
	e := Event{Kind: EventKind(kind), Endpoint: displayName(endpoint), Method: method, Err: c.Sanitize(err)}
	where, what, why := zap.String("endpoint", e.Endpoint), zap.String("method", method), zap.Error(e.Err)
	switch kind {
	case event.CallRetried:
		c.log(zap.DebugLevel, "etcdx: sending a call again", where, what, why)
	case event.StreamInterrupted:
		c.log(zap.InfoLevel, "etcdx: stream interrupted, retrying", where, what, why)
		return // it is no kind of Event
	case event.StreamResumed:
		c.log(zap.InfoLevel, "etcdx: stream resumed", where, what)
	case event.StreamMoved:
		c.log(zap.InfoLevel, "etcdx: stream moved", where, what)
	case event.LeaseLost:
		c.log(zap.WarnLevel, "etcdx: leases were lost", zap.Int("leases", len(lost)), why)
	case event.ClusterChanged:
		c.log(zap.WarnLevel, "etcdx: the cluster has changed", why)
	}
	c.observe(e, lost...)
}

var troubleInLog = map[MemberState]string{
	MemberUnreachable:  "unreachable",
	MemberUnresponsive: "unresponsive",
	MemberNoLeader:     "without a leader",
	MemberLearner:      "a learner",
	MemberOtherCluster: "in another cluster",
}

// MemberChanged implements transport.Front.
func (c *client) MemberChanged(ep balancer.Endpoint, was health.Label) {
	m := c.member(ep)
	where, trouble := zap.String("endpoint", m.Endpoint), troubleInLog[m.State]
	switch {
	case ep.Removed: // which is no news to the program that removed it
	case trouble != "":
		c.log(zap.WarnLevel, "etcdx: member is "+trouble, where, zap.NamedError("cause", m.Err))
	case was == health.LabelUnreachable, m.State == MemberHealthy && was != health.LabelUnknown:
		c.log(zap.InfoLevel, "etcdx: member is back", where)
	}
	c.observe(Event{Kind: EventMemberChanged, Endpoint: m.Endpoint, State: m.State, Err: m.Err})
}

func (c *client) log(level zapcore.Level, message string, fields ...zap.Field) {
	c.logged.Push(1, func() { c.writeLog(level, message, fields...) }, func(gap error) {
		c.writeLog(zap.WarnLevel, "etcdx: the log fell behind", zap.Error(gap))
	})
}

func (c *client) writeLog(level zapcore.Level, message string, fields ...zap.Field) {
	if c.Lifetime().Err() == nil { // after Close, the program may have closed the log too
		c.Logger().Log(level, message, fields...)
	}
}

// observe gives the observer e, or a copy of e for each lease that was lost. Those take
// one place in the queue, so that an observer that keeps up hears of all of them.
func (c *client) observe(e Event, lost ...clientv3.LeaseID) {
	if c.observer == nil {
		return
	}
	if len(lost) == 0 {
		lost = []clientv3.LeaseID{clientv3.NoLease}
	}
	c.observed.Push(len(lost), func() {
		for _, id := range lost {
			e.Lease = id
			c.observer(e)
		}
	}, func(gap error) { c.observer(Event{Kind: EventsDropped, Err: gap}) })
}
