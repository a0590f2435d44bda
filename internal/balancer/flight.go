package balancer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/health"
)

// A Flight is the timer of one attempt. If that runs out, the attempt puts its member
// in doubt, and is advised until it ends. A Flight may be used again after End.
type Flight struct {
	done          func(gbalancer.DoneInfo)
	serverTimeout atomic.Bool

	mu    sync.Mutex
	timer *time.Timer
	call  *Call // nil between attempts
	conn  *Conn // that got the attempt, or nil
	due   time.Time
	late  bool // it is among conn.lateCalls

	// While it is late, the reviewer uses these under group.mu.
	owner       Owner
	kind        Kind
	began, sent time.Time
	copied      bool
}

// An Owner acts on the advice for a Flight. Its methods are called under a lock that
// End takes, and must not block.
type Owner interface {
	// Copy asks that the call be sent to another member too. It is called once.
	Copy(from *Conn)
	// Abandon says that the member has sent nothing for health.DeadAfter.
	Abandon()
}

// Begin watches the attempt that call has been steered for, from when it is picked.
func (f *Flight) Begin(call *Call, owner Owner) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.done == nil {
		f.done = f.finished
	}
	f.serverTimeout.Store(false)
	f.call, f.owner, f.kind, f.began, f.copied = call, owner, call.route.Kind, call.began.load(), false
	call.flight.Store(f)
}

// Await watches a wait for the next message of a stream that is open.
func (f *Flight) Await(call *Call, owner Owner) {
	now := time.Now()
	call.began.store(now)
	f.Begin(call, owner)
	if conn := call.Conn(); conn != nil {
		f.arm(call, conn, now)
	}
}

// arm starts the timer for an attempt that conn has just been given.
func (f *Flight) arm(call *Call, conn *Conn, now time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.call != call || conn.group.interval == 0 {
		return
	}
	f.leave() // an interceptor may make several attempts
	timeout := health.Timeout(conn.group.pool.usual[f.kind].get())
	f.conn, f.sent, f.due = conn, now, now.Add(timeout)
	if f.timer == nil {
		f.timer = time.AfterFunc(timeout, f.expire)
	} else {
		f.timer.Reset(timeout)
	}
}

func (f *Flight) expire() {
	f.mu.Lock()
	defer f.mu.Unlock()
	now, c := time.Now(), f.conn
	if c == nil || f.late || now.Before(f.due) {
		return // the timer was an earlier attempt's
	}
	g := c.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if due := f.sent.Add(health.Timeout(c.health.RoundTrip())); now.Before(due) {
		f.due = due // the member is far away
		f.timer.Reset(due.Sub(now))
		return
	}

	f.late = true
	first := len(c.lateCalls) == 0
	c.lateCalls[f] = struct{}{}
	g.called.advance(now)
	unproved := !c.proved.load().After(f.sent)
	switch {
	case unproved && traitsOf[f.kind].prefers == nearLeader:
		g.doubtAll(now) // the leader may have failed, and then no member can take a write
		c.health.Doubt(now)
	case unproved:
		c.health.Doubt(now)
	}
	if first || unproved && !c.probing || c.health.Gateway || c.verdict.Behind {
		g.notify()
	}
}

// End stops watching f. Its Owner is not called afterwards.
func (f *Flight) End() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.leave()
	f.call.flight.Store(nil)
	f.call, f.owner = nil, nil
}

func (f *Flight) leave() {
	c := f.conn
	if c == nil {
		return
	}
	f.timer.Stop()
	if f.late {
		c.group.mu.Lock()
		delete(c.lateCalls, f)
		c.group.mu.Unlock()
	}
	f.conn, f.late = nil, false
}

func (f *Flight) finished(info gbalancer.DoneInfo) {
	if info.Err != nil && info.BytesReceived {
		st := status.Convert(info.Err)
		f.serverTimeout.Store(st.Code() == codes.DeadlineExceeded && st.Message() == context.DeadlineExceeded.Error())
	}
}

// ServerTimeout reports whether the attempt ended with a bare "deadline exceeded"
// that came from the server, and not from a context or an interceptor.
func (f *Flight) ServerTimeout() bool { return f.serverTimeout.Load() }
