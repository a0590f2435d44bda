package balancer

import (
	"context"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A Flight is an attempt that the monitor watches. It may be used again after End.
type Flight struct {
	call       *Call
	handler    Handler
	since      time.Time // zero if that is when it was picked
	moved      bool
	prev, next *Flight

	done          func(gbalancer.DoneInfo)
	serverTimeout atomic.Bool
}

// A Handler acts on the monitor's advice for a Flight. Its methods are called
// under a lock that End takes, and must not block.
type Handler interface {
	// Move asks that a read be sent to another member too. It is called once.
	Move(from *Conn)
	// Abandon says that the member has sent nothing for about 20 s.
	Abandon()
}

// Begin watches the attempt that call has been steered for.
func (p *Pool) Begin(f *Flight, call *Call, h Handler) {
	if f.done == nil {
		f.done = f.finished
	}
	f.serverTimeout.Store(false)
	call.done = f.done
	p.add(f, call, h, time.Time{})
}

// Await watches a wait for the next message of a stream that is open.
func (p *Pool) Await(f *Flight, call *Call, h Handler) { p.add(f, call, h, time.Now()) }

func (p *Pool) add(f *Flight, call *Call, h Handler, since time.Time) {
	p.mu.Lock()
	f.call, f.handler, f.since, f.moved, f.prev = call, h, since, false, p.last
	if p.last == nil {
		p.first = f
	} else {
		p.last.next = f
	}
	wake := !p.armed
	p.last, p.begun, p.armed = f, true, true
	p.mu.Unlock()
	if g := p.current.Load(); wake && g != nil {
		g.notify()
	}
}

// End stops watching f. Its Handler is not called afterwards.
func (p *Pool) End(f *Flight) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if f.prev == nil {
		p.first = f.next
	} else {
		f.prev.next = f.next
	}
	if f.next == nil {
		p.last = f.prev
	} else {
		f.next.prev = f.prev
	}
	f.call, f.handler, f.prev, f.next = nil, nil, nil, nil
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

// sent returns when the wait for the member began.
func (f *Flight) sent() time.Time {
	if f.since.IsZero() {
		return f.call.PickedAt()
	}
	return f.since
}

// Answered notes the reply to the latest attempt, with the cluster ID in it or zero.
// One that took a quorum to give shows that the member is healthy, and spares it
// a probe.
func (c *Call) Answered(cluster uint64, tookQuorum bool) {
	conn := c.Conn()
	if conn == nil {
		return
	}
	conn.meter.delivered.Store(conn.meter.received.Load())
	switch known := conn.Cluster(); {
	case cluster != known && cluster != 0 && known != 0:
		c.Doubt() // behind a gateway, a cluster can be replaced with no reconnect
	case tookQuorum:
		sent := c.PickedAt()
		if conn.proved.advance(sent); c.route.Kind == Write {
			now := time.Now()
			conn.writes[1].Store(conn.writes[0].Swap(int64(now.Sub(sent))))
			conn.wrote.store(now)
		}
	}
}

// Doubt has the member that got the latest attempt probed.
func (c *Call) Doubt() {
	if conn := c.Conn(); conn != nil {
		conn.doubted.store(time.Now())
		conn.endpoint.group.notify()
	}
}
