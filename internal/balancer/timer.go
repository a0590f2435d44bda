package balancer

import (
	"sync"
	"time"

	gbalancer "google.golang.org/grpc/balancer"

	"github.com/etcdx/etcdx/internal/health"
)

// A Timer watches one attempt at a time. If the attempt is late, the Timer tells its member's
// record, and passes the reviewer's advice on to its Owner. A Timer is used again after Stop,
// so that a call allocates none.
type Timer struct {
	done func(gbalancer.DoneInfo) // requestEnded, bound once

	mu sync.Mutex
	// The clock is left running between attempts, because setting it wakes a thread.
	clock   *time.Timer
	firesAt time.Time // zero unless the clock is running
	conn    *Conn     // nil unless the attempt has been picked
	late    bool      // it is among conn.lateCalls
	written int64     // the bytes that conn had sent before the attempt

	// While the attempt is late these do not change, and the reviewer reads them under balancer.mu.
	call  *Call // nil between attempts
	owner Owner

	copied bool // the reviewer has asked for a copy
}

// An Owner acts on the advice for a late attempt. Its methods are called under a lock that
// Timer.Stop takes, and must not block.
type Owner interface {
	// Copy asks that the call be sent to another member too. It is called once.
	Copy(from *Conn)
	// Abandon says that the member has sent nothing for health.DeadAfter.
	Abandon()
}

// Start watches call's current attempt, from when it is picked.
func (t *Timer) Start(call *Call, owner Owner) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.done == nil {
		t.done = t.requestEnded
	}
	t.call, t.owner, t.copied = call, owner, false
	call.timer.Store(t)
}

// Stop ends the watch. The Owner is not called afterwards.
func (t *Timer) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.leaveConn()
	if t.call != nil {
		t.call.timer.CompareAndSwap(t, nil)
	}
	t.call, t.owner = nil, nil
}

func (t *Timer) leaveConn() {
	if t.late {
		t.conn.balancer.mu.Lock()
		delete(t.conn.lateCalls, t)
		t.conn.balancer.mu.Unlock()
	}
	t.conn, t.late = nil, false
}

// picked sets the clock for a request that conn has just been given.
func (t *Timer) picked(call *Call, conn *Conn, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.call != call || !conn.balancer.monitors() {
		return
	}
	t.leaveConn() // an interceptor may send several requests
	t.conn, t.written = conn, conn.meter.flushed.Load()
	t.fireBy(now.Add(health.Timeout(conn.balancer.pool.usual[call.route.Kind].at(now))), now)
}

func (t *Timer) fireBy(due, now time.Time) {
	switch {
	case t.clock == nil:
		t.clock, t.firesAt = time.AfterFunc(due.Sub(now), t.fire), due
	case t.firesAt.IsZero() || due.Before(t.firesAt):
		t.clock.Reset(due.Sub(now))
		t.firesAt = due
	}
}

func (t *Timer) fire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, c := time.Now(), t.conn
	t.firesAt = time.Time{}
	if c == nil || t.late {
		return
	}
	b, kind, sent := c.balancer, t.call.route.Kind, t.call.PickedAt()
	b.mu.Lock()
	defer b.mu.Unlock()
	roundTrip := c.member.Verdict().RoundTrip
	if took := time.Duration(c.proofTook.Load()); took > 0 { // no review has seen this call yet
		roundTrip = min(roundTrip, took)
	}
	usual := max(b.pool.usual[kind].at(sent), roundTrip)
	if due := sent.Add(health.Timeout(usual)); now.Before(due) {
		t.fireBy(due, now) // the clock was set for an earlier attempt, or calls take longer here
		return
	}

	t.late, c.lateCalls[t] = true, struct{}{}
	b.calledAt.advance(now)
	late := health.LateCall{Overtaken: c.proved.load().After(sent), Written: t.written}
	if review := c.member.CallLate(late, now); review || len(c.lateCalls) == 1 {
		b.wakeReviewer()
	}
	if !late.Overtaken && kind.IsWrite() {
		b.suspectLeader(now)
	}
}

// requestEnded is gRPC's report on each request, also on one that an interceptor hides by
// sending another.
func (t *Timer) requestEnded(info gbalancer.DoneInfo) {
	if !info.BytesSent {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.call == nil {
		return
	}
	t.call.requestEnded(info)
	if info.Err != nil && t.conn != nil {
		t.call.failedOn(t.conn, info.Err)
	}
}
