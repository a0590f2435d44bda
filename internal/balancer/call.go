package balancer

import (
	"context"
	"sync/atomic"
)

// A Call is the record of one call, across its attempts. It is also the call's context, so that
// the picker finds it, and so that it costs a single allocation.
type Call struct {
	context.Context
	// Endpoint is set for a call, such as Status, for which clientv3 dials this endpoint
	// separately.
	Endpoint string
	// Internal is set for a call that etcdx makes for itself.
	Internal bool
	// MaybeApplied is set once an attempt may have taken effect, and stays set.
	MaybeApplied bool
	// RefusedToken is the serial of the token for which the latest attempt was refused, or zero.
	RefusedToken uint32

	claimed atomic.Bool // an interceptor of etcdx's is at work on it
	lent    atomic.Bool // another call has used its context, and is not recorded here
	attempt             // the latest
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
// A call is internal if its own record says so, or if the record around that one is internal and
// unclaimed. The second case arises when etcdx calls one of the client's services, whose wrapper
// adds a record of its own. If the outer record is claimed, it belongs to a call in flight, and
// the inner call is one that the program's interceptor has made with that call's context.
func IsInternal(ctx context.Context) bool {
	call := CallOf(ctx)
	if call == nil || call.Internal {
		return call != nil
	}
	outer := CallOf(call.Context)
	return outer != nil && outer.Internal && !outer.claimed.Load()
}

// Claim returns the record of the call that is being made with ctx, and a context that holds
// that record. It is for etcdx's interceptors, which must call Release afterwards.
//
// A record that is claimed already belongs to another call, whose context has been passed on.
// The new call then gets a record of its own, so that it does not inherit the other's route.
func Claim(ctx context.Context) (context.Context, *Call) {
	outer := CallOf(ctx)
	if outer != nil && outer.claimed.CompareAndSwap(false, true) {
		return ctx, outer
	}
	if outer != nil {
		outer.lent.Store(true)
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

// Anonymous reports whether the current attempt goes without the client's token. c may be nil.
func (c *Call) Anonymous() bool { return c != nil && c.route.Anonymous }

// Seen reports whether the record is complete: the picker saw the latest attempt, and no
// interceptor has made a call of its own in this one's name.
func (c *Call) Seen() bool { return (c.Blocked() || c.Conn() != nil) && !c.lent.Load() }
