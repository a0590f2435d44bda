package balancer

import (
	"context"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
)

// A Call is a context that records what became of one call, across its attempts.
// It is both in one so that it costs a single allocation.
type Call struct {
	context.Context
	// Endpoint is set for a call that has a connection of its own to there.
	Endpoint string
	// Internal is set for a call that etcdx makes for itself.
	Internal bool
	// AwaitsLogin is set if the latest request under this record was refused for
	// its token. A login clears it, since that shares the record.
	AwaitsLogin bool

	claimed     atomic.Bool
	addedLeader atomic.Bool
	picks       atomic.Int32
	route       Route // of the current attempt
	done        func(gbalancer.DoneInfo)
	began       stamp
	pickedAt    stamp
	releaseAt   stamp // when the picker will stop holding it, or zero
	conn        atomic.Pointer[Conn]
	blocked     atomic.Pointer[group]
}

// Kind says what an attempt needs from its member.
type Kind uint8

// The kinds.
const (
	// Plain goes to the best member there is, and stays there.
	Plain Kind = iota
	// Read may be sent to a second member as well. LightRead is one whose cost
	// to the server is known to be small.
	Read
	LightRead
	// Write is held while no member is known to have a quorum.
	Write
	// NewStream goes to a member at random, since it will stay there for long.
	NewStream
)

// A Route steers one attempt.
type Route struct {
	// Only is the one connection that may take it.
	Only *Conn
	// Avoid is a connection to pass over, if another is of any use.
	Avoid *Conn
	Kind  Kind
	// RequireLeader adds the metadata of clientv3.WithRequireLeader. It is added
	// after all interceptors, so that a call which one of them makes lacks it.
	RequireLeader bool
	// AwaitLeader holds it for as long as the members say that they have no
	// leader. A probe brings news of one at once, so there is no need to poll.
	AwaitLeader bool
	// Identified has it wait until its member's cluster is known, because a
	// refusal from another cluster would be taken for final.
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

// Steer starts a new attempt on a claimed record.
func (c *Call) Steer(route Route) {
	c.route, c.done = route, nil
	c.began.store(time.Now())
	if c.Blocked() || c.Picks() > 0 || c.Conn() != nil {
		c.blocked.Store(nil)
		c.conn.Store(nil)
		c.releaseAt.clear()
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
// Unlike a count of zero picks, it proves that the picker saw it.
func (c *Call) Blocked() bool { return c.blocked.Load() != nil }

// BlockedBy returns the endpoints that the latest attempt waited for, or nil.
func (c *Call) BlockedBy() []Endpoint {
	eps, _ := c.blocked.Load().endpoints()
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
