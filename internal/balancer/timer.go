package balancer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
)

// A Flight is the timer of one attempt. If that runs out, the attempt puts its member
// in doubt, and is advised until it ends. A Flight may be used again after End.
type Flight struct {
	done          func(gbalancer.DoneInfo)
	serverTimeout atomic.Bool

	mu sync.Mutex
	// The timer is left running between attempts, because setting it wakes a thread.
	timer   *time.Timer
	firesAt time.Time // or zero, if it is not running
	call    *Call     // nil between attempts
	conn    *Conn     // that got the attempt, or nil
	late    bool      // it is among conn.lateCalls
	flushed int64     // the bytes that conn had sent before the attempt

	// While it is late, the reviewer uses these under group.mu.
	owner  Owner
	kind   Kind
	sent   time.Time
	copied bool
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
	f.call, f.owner, f.kind, f.copied = call, owner, call.route.Kind, false
	call.flight.Store(f)
}

// arm starts the timer for an attempt that conn has just been given.
func (f *Flight) arm(call *Call, conn *Conn, now time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.call != call || !conn.group.monitors() {
		return
	}
	f.leave() // an interceptor may make several attempts
	f.conn, f.sent, f.flushed = conn, now, conn.meter.flushed.Load()
	f.fireBy(now.Add(health.Timeout(conn.group.pool.usual[f.kind].at(f.sent))), now)
}

func (f *Flight) fireBy(t, now time.Time) {
	switch {
	case f.timer == nil:
		f.timer, f.firesAt = time.AfterFunc(t.Sub(now), f.expire), t
	case f.firesAt.IsZero() || t.Before(f.firesAt):
		f.timer.Reset(t.Sub(now))
		f.firesAt = t
	}
}

func (f *Flight) expire() {
	f.mu.Lock()
	defer f.mu.Unlock()
	now, c := time.Now(), f.conn
	f.firesAt = time.Time{}
	if c == nil || f.late {
		return
	}
	g := c.group
	g.mu.Lock()
	defer g.mu.Unlock()
	due := f.sent.Add(health.Timeout(max(g.pool.usual[f.kind].at(f.sent), c.member.Verdict().RoundTrip)))
	if now.Before(due) {
		f.fireBy(due, now) // it was set for an earlier attempt, or calls take longer here
		return
	}

	f.late = true
	c.lateCalls[f] = struct{}{}
	g.calledAt.advance(now)
	late := health.LateCall{Overtaken: c.proved.load().After(f.sent), Written: f.flushed}
	if review := c.member.CallLate(late, now); review || len(c.lateCalls) == 1 {
		g.wakeReviewer()
	}
	if !late.Overtaken && traitsOf[f.kind].sort == writes {
		g.suspectLeader(now)
	}
}

// End stops watching f. Its Owner is not called afterwards.
func (f *Flight) End() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.leave()
	if f.call != nil {
		f.call.flight.CompareAndSwap(f, nil)
	}
	f.call, f.owner = nil, nil
}

func (f *Flight) leave() {
	if f.late {
		f.conn.group.mu.Lock()
		delete(f.conn.lateCalls, f)
		f.conn.group.mu.Unlock()
	}
	f.conn, f.late = nil, false
}

// finished sees each failure, also one that an interceptor hides by trying again.
func (f *Flight) finished(info gbalancer.DoneInfo) {
	if info.Err == nil || !info.BytesSent {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	st := status.Convert(info.Err)
	f.serverTimeout.Store(info.BytesReceived && st.Code() == codes.DeadlineExceeded && st.Message() == context.DeadlineExceeded.Error())
	if f.call != nil && f.kind == Write && errclass.Inspect(info.Err).MaybeApplied() {
		f.call.MaybeApplied = true
	}
	if f.conn != nil {
		f.conn.callFailed(f.call.route.sort(), f.sent, info.Err)
	}
}

// callFailed takes the failure of a call as evidence, unless it is an answer like any other.
func (c *Conn) callFailed(sort sort, sent time.Time, err error) {
	now, v := time.Now(), errclass.Inspect(err)
	// A proxy that fails in the member's place has its own words.
	proxyFailed := v.ServerText() == "" && (v.Code == codes.Unavailable || v.Code == codes.Internal)
	failed := proxyFailed || v.Class == errclass.LeaderChange
	if failed || v.Class == errclass.Unavailable || v.Class == errclass.DeadlineExceeded {
		c.paces[sort].add(max(now.Sub(sent), failureTime), now)
	}
	switch {
	case errclass.Is(err, rpctypes.ErrNoLeader):
		c.group.withLock(func() { c.member.CallRefused(errclass.Sentinel(err), now) })
	case failed:
		c.group.withLock(func() { c.member.CallFailed(now) })
	case v.Expired && !c.proved.load().After(sent):
		c.group.withLock(func() { c.member.CallMissed(sent, now) })
	}
}

// ServerTimeout reports whether the attempt ended with a bare "deadline exceeded"
// that came from the server, and not from a context or an interceptor.
func (f *Flight) ServerTimeout() bool { return f.serverTimeout.Load() }
