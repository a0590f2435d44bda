package balancer

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/etcdx/etcdx/internal/health"
)

// A Call is a context that records what became of one call, across its attempts.
// It is both in one so that it costs a single allocation.
type Call struct {
	context.Context
	// Endpoint is set for a call that has a connection of its own to there.
	Endpoint string
	// Internal is set for a call that etcdx makes for itself.
	Internal bool
	// MaybeApplied is set once an attempt may have taken effect.
	MaybeApplied bool
	// RefusedToken numbers the token for which the latest attempt was refused, or is zero.
	RefusedToken uint32

	claimed     atomic.Bool
	addedLeader atomic.Bool
	picks       atomic.Int32
	route       Route // of the current attempt
	began       stamp
	pickedAt    stamp
	flight      atomic.Pointer[Flight]
	conn        atomic.Pointer[Conn]
	blocked     atomic.Pointer[group]
}

// A Route steers one attempt.
type Route struct {
	// Only is the one connection that may take it.
	Only *Conn
	// Avoid is a connection to pass over, if another is of any use.
	Avoid *Conn
	Kind  Kind
	// Stream, if set, is advised for as long as the attempt lasts.
	Stream Stream
	// Serializable is set for a read that takes no quorum. Only the link counts for it,
	// and a learner can serve it.
	Serializable bool
	// RequireLeader adds the metadata of clientv3.WithRequireLeader. It is added
	// after all interceptors, so that a call which one of them makes lacks it.
	RequireLeader bool
	// AwaitLeader holds it for as long as the members say that they have no
	// leader. A probe brings news of one at once, so there is no need to poll.
	AwaitLeader bool
	// Identified has it wait for the first probe of a new connection. It is for a call
	// whose answer nobody checks for its cluster, or whose token could hang there.
	Identified bool
	// Anonymous leaves out the client's token.
	Anonymous bool
}

type callKey struct{}

// NewCall returns a blank record for a call made with ctx.
func NewCall(ctx context.Context) *Call { return &Call{Context: ctx} }

// NewInternalCall is NewCall for a call that etcdx makes for itself.
func NewInternalCall(ctx context.Context) *Call { return &Call{Context: ctx, Internal: true} }

// CallOf returns the innermost Call in ctx, or nil.
func CallOf(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// IsInternal reports whether etcdx made the call with this context for itself.
//
// An internal record that is passed to one of the client's services gets another record
// inside it, and so is never claimed. One that is claimed belongs to a call in flight,
// and a call that an interceptor makes with its context is the program's.
func IsInternal(ctx context.Context) bool {
	call := CallOf(ctx)
	if call == nil || call.Internal {
		return call != nil
	}
	outer := CallOf(call.Context)
	return outer != nil && outer.Internal && !outer.claimed.Load()
}

// Claim returns the record for the call that an interceptor has been given ctx
// for, and a context that holds it. The caller must release it.
//
// A record that is claimed already belongs to another call, whose context has
// been passed on. This one then gets its own, and inherits no route.
func Claim(ctx context.Context) (context.Context, *Call) {
	outer := CallOf(ctx)
	if outer != nil && outer.claimed.CompareAndSwap(false, true) {
		return ctx, outer
	}
	if outer != nil {
		outer.picks.Add(1) // it can no longer prove that nothing was sent
	}
	call := NewCall(ctx)
	call.claimed.Store(true)
	return call, call
}

// Release ends a Claim.
func (c *Call) Release() { c.claimed.Store(false) }

// Value implements context.Context.
func (c *Call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// Steer starts a new attempt on a claimed record. The limits on holding it count from began.
func (c *Call) Steer(route Route, began time.Time) {
	c.route = route
	c.began.store(began)
	if c.Blocked() || c.Conn() != nil {
		c.blocked.Store(nil)
		c.conn.Store(nil)
		c.addedLeader.Store(false)
	}
}

// Anonymous reports whether the current attempt goes without the client's token.
func (c *Call) Anonymous() bool { return c != nil && c.route.Anonymous }

// Conn returns the connection that got the latest attempt, or nil.
func (c *Call) Conn() *Conn { return c.conn.Load() }

// Picks returns how many attempts may have reached etcd.
func (c *Call) Picks() int { return int(c.picks.Load()) }

// Refused takes an attempt out of Picks, because etcd did not act on it.
func (c *Call) Refused() {
	if c.Conn() != nil {
		c.picks.Add(-1)
	}
}

// PickedAt returns a time just before the latest attempt was sent, or zero.
func (c *Call) PickedAt() time.Time { return c.pickedAt.load() }

// AddedLeader reports whether the picker made the latest attempt require a
// leader, because it could not tell that its member has one.
func (c *Call) AddedLeader() bool { return c.addedLeader.Load() }

// Blocked reports whether the latest attempt was left waiting in the picker.
func (c *Call) Blocked() bool { return c.blocked.Load() != nil }

// Seen reports whether the picker saw the latest attempt. Only then does Picks prove that
// it was held, or refused unread.
func (c *Call) Seen() bool { return c.Blocked() || c.Conn() != nil }

// BlockedBy returns the endpoints that the latest attempt waited for, or nil.
func (c *Call) BlockedBy() []Endpoint {
	eps, _ := c.blocked.Load().describe()
	return eps
}

func (c *Call) picked(conn *Conn, now time.Time) {
	if c.Blocked() {
		c.blocked.Store(nil)
	}
	c.picks.Add(1)
	c.pickedAt.store(now)
	c.conn.Store(conn)
}

// Delivered notes that a whole message has arrived for the latest attempt.
func (c *Call) Delivered() {
	if conn := c.Conn(); conn != nil {
		conn.meter.delivered.Store(conn.meter.received.Load())
	}
}

// Heard is Delivered for a message with this header.
func (c *Call) Heard(h health.Header) {
	c.Delivered()
	// A probe's header is part of its result.
	if conn := c.Conn(); conn != nil && conn.group.monitors() && c.route.Only == nil {
		conn.hear(h)
	}
}

// Answered is Heard for the success of a unary call. One that took a quorum shows that
// the member is healthy, and spares it a probe.
func (c *Call) Answered(h health.Header, tookQuorum bool) {
	c.Heard(h)
	conn := c.Conn()
	if conn == nil || !conn.group.monitors() {
		return
	}
	sent, now := c.PickedAt(), time.Now()
	took := now.Sub(sent)
	conn.paces[c.route.sort()].add(took, now)
	if tookQuorum {
		conn.proved.advance(sent)
		conn.proofTook.Store(int64(max(took, 1)))
	}
	// The wait for an election is no guide to the next call, which may go to the leader
	// that has failed.
	if limit := traitsOf[c.route.Kind].maxUsual; limit > 0 && !conn.identity.Load().NewTermAt.After(sent) {
		conn.group.pool.usual[c.route.Kind].add(min(took, limit), now)
	}
}

// Doubt has the member that got the latest attempt probed.
func (c *Call) Doubt() {
	if conn := c.Conn(); conn != nil && conn.group.monitors() {
		conn.group.withLock(func() { conn.member.CallFailed(time.Now()) })
	}
}
