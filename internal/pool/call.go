package pool

import (
	"context"
	"sync/atomic"
	"time"
)

// A Call is a context that carries one call's wishes down to the picker, and
// the picker's record back up. It is both in one so that a call costs a single
// allocation.
type Call struct {
	context.Context
	Route
	// Endpoint is set for a call that has a connection of its own to there.
	Endpoint string

	tethered atomic.Bool
	picks    atomic.Int32
	pickedAt stamp
	member   atomic.Pointer[Member]
	blocked  atomic.Pointer[members]
}

// Route steers a call. The zero value takes the next good member.
type Route struct {
	// Only is the one member that may take the call.
	Only *Member
	// Avoid is a member to pass over if another is answering.
	Avoid *Member
	// NeedsLeader has a tethered call end with ErrLeaderless.
	NeedsLeader bool
}

type callKey struct{}

// NewCall returns a blank record for a call made with ctx.
func NewCall(ctx context.Context, route Route) *Call {
	return &Call{Context: ctx, Route: route}
}

// CallOf returns the innermost Call in ctx, or nil.
func CallOf(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// Value implements context.Context.
func (c *Call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// Member returns the member that got the latest attempt, or nil.
func (c *Call) Member() *Member { return c.member.Load() }

// Picks returns how many attempts were handed to a connection.
func (c *Call) Picks() int { return int(c.picks.Load()) }

// PickedAt returns a time just before the latest attempt was sent, or zero.
func (c *Call) PickedAt() time.Time { return c.pickedAt.load() }

// Retry marks the start of a further attempt, to which Blocked then refers.
func (c *Call) Retry() {
	if c.Blocked() {
		c.blocked.Store(nil)
	}
}

// Blocked reports whether the latest attempt was left waiting for a
// connection. Unlike a count of zero picks, it proves that the picker saw it.
func (c *Call) Blocked() bool { return c.blocked.Load() != nil }

// BlockedBy returns the endpoints that the latest attempt waited for, or nil.
func (c *Call) BlockedBy() []Endpoint {
	eps, _ := c.blocked.Load().endpoints()
	return eps
}

// Answered notes a reply. One that took a leader to give spares the member
// its next probe.
func (c *Call) Answered(tookLeader bool) {
	m := c.Member()
	if m == nil {
		return
	}
	now := time.Now()
	m.heard.store(now)
	if tookLeader {
		m.worked.store(now)
	}
}

func (c *Call) picked(m *Member, now time.Time) {
	c.Retry()
	c.picks.Add(1)
	c.pickedAt.store(now)
	c.member.Store(m)
}

// A stamp is a monotonic time that needs no lock.
type stamp struct{ sinceEpoch atomic.Int64 }

var epoch = time.Now()

func (s *stamp) store(t time.Time) { s.sinceEpoch.Store(int64(t.Sub(epoch))) }
func (s *stamp) clear()            { s.sinceEpoch.Store(0) }

func (s *stamp) load() time.Time {
	d := s.sinceEpoch.Load()
	if d == 0 {
		return time.Time{}
	}
	return epoch.Add(time.Duration(d))
}
