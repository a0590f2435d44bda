package balancer

import (
	"context"
	"sync/atomic"
)

// A Call is the record of one call, across its attempts. It is also the call's context, so that
// the picker finds it, and so that it costs a single allocation.
type Call struct {
	context.Context
	// Endpoint is set for a call that has a connection of its own to there.
	Endpoint string
	// Internal is set for a call that etcdx makes for itself.
	Internal bool
	// MaybeApplied is set once an attempt may have taken effect, and stays set.
	MaybeApplied bool
	// RefusedToken numbers the token for which the latest attempt was refused, or is zero.
	RefusedToken uint32

	claimed atomic.Bool // an interceptor of etcdx's is at work on it
	lent    atomic.Bool // its context has been used for another call, of which it has no record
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
