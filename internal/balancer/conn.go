package balancer

import (
	"context"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

// A Conn is one open connection. A reconnect gives a new one.
type Conn struct {
	group     *group
	endpoint  *endpoint
	sub       *subConn
	sc        gbalancer.SubConn
	meter     *meter
	handshake time.Duration
	ctx       context.Context // ends when it takes no more requests
	stop      context.CancelFunc
	questions chan Question // for the monitor

	// Calls take no lock, so they find and leave these here.
	proved  stamp                         // when its latest success that took a quorum was sent
	newTerm stamp                         // health.NewTerm, as of the latest call
	heard   atomic.Pointer[health.Header] // a header that the record has taken in
	version atomic.Pointer[string]
	paces   [sorts]pace
	// proofTook is the time of the latest call that took a quorum, or zero if there
	// has been none since the last review.
	proofTook atomic.Int64
	// probePicked is the meter's count of flushed bytes when the probe was picked, plus one.
	probePicked atomic.Int64

	// The rest is guarded by group.mu.
	health   health.Member
	standing health.Standing
	verdict  health.Verdict
	retired  time.Time // when its endpoint gave it up, or zero

	probing, awaitingLeader bool
	receivedAtProbe         int64

	streams   map[Stream]struct{}
	lateCalls map[*Flight]struct{}
	bad       time.Time // since when it has been behind or lagging, or zero
	moveAt    time.Time // when its streams are next told to move
	moves     retry.Backoff
}

func (g *group) newConn(e *endpoint, sub *subConn, now time.Time) *Conn {
	c := &Conn{group: g, endpoint: e, sub: sub, sc: sub.sc(), meter: sub.creds.latest.Load(), handshake: now.Sub(sub.dialing)}
	c.ctx, c.stop = context.WithCancel(g.ctx)
	c.heard.Store(new(health.Header))
	c.SetVersion("")
	if g.interval == 0 {
		c.standing = health.Admitted
		return c
	}
	c.health, c.moves = health.NewMember(now, c.handshake), moveBackoff
	c.streams, c.lateCalls = make(map[Stream]struct{}), make(map[*Flight]struct{})
	c.questions = make(chan Question, 1)
	g.conns = append(g.conns, c)
	go c.monitor()
	return c
}

func (c *Conn) drain(now time.Time) {
	c.stop()
	c.health.Close(now)
}

// Name returns c's endpoint, as the program wrote it.
func (c *Conn) Name() string {
	c.group.mu.Lock()
	defer c.group.mu.Unlock()
	return c.endpoint.Name
}

// Gateway reports whether different members have answered on c.
func (c *Conn) Gateway() bool {
	c.group.mu.Lock()
	defer c.group.mu.Unlock()
	return c.health.Gateway
}

// Version returns the release of etcd that c's member runs, or "".
func (c *Conn) Version() string { return *c.version.Load() }

// SetVersion notes what the member's status has said.
func (c *Conn) SetVersion(v string) { c.version.Store(&v) }

// Handshake returns how long c took to open.
func (c *Conn) Handshake() time.Duration { return c.handshake }

// Receiving reports whether a large message is arriving. c may be nil.
func (c *Conn) Receiving() bool {
	return c != nil && c.meter.partial() && time.Now().Before(c.meter.stallsAt())
}

// hear gives the record the header of a response. As a rule it is the same as the last.
func (c *Conn) hear(h health.Header) {
	if h == *c.heard.Load() {
		return
	}
	g, m := c.group, &c.health
	g.mu.Lock()
	defer g.mu.Unlock()
	was := m.Header
	m.Hear(h, time.Now())
	c.newTerm.advance(m.NewTerm)
	if m.Header != was || m.Disputed() {
		g.notify()
	}
	if m.Disputed() {
		h = health.Header{} // each answer counts now, even one that is like the last
	}
	c.heard.Store(new(h))
}

// observe brings the record up to date with what calls and the meter have seen. paused is
// set if this process has not run for a while, so that an answer may be waiting to be read.
func (c *Conn) observe(paused bool, now time.Time) {
	m := &c.health
	m.Prove(c.proved.load(), time.Duration(c.proofTook.Swap(0)), now)
	m.Present, m.BulkUntil = retry.Latest(m.Present, c.meter.lastByte.load()), time.Time{}
	if !c.probing && m.Present.After(m.Probed) {
		m.Present = now // it owes no answer, and an idle client may not ask again for hours
	}
	asked := !m.Asked.IsZero()
	// The answer may be queued behind data, unless a later health check has got through.
	congested := asked && !m.Echoed.After(m.Asked) && c.meter.received.Load()-c.receivedAtProbe > bulkBytes
	if c.meter.partial() || congested {
		m.BulkUntil = c.meter.stallsAt()
	}
	// A probe that waits in an interceptor, or for a free stream, is no fault of the member.
	picked := c.probePicked.Load()
	m.Withheld = asked && (picked == 0 || c.meter.written.Load() < picked)
	m.Written = c.meter.written.Load()
	if m.Withheld || asked && paused && !c.verdict.Behind {
		m.Asked = now
	}
}

func (c *Conn) occupied() bool { return len(c.streams)+len(c.lateCalls) > 0 }

// A stamp is a monotonic time that needs no lock.
type stamp struct{ sinceEpoch atomic.Int64 }

var epoch = time.Now()

func (s *stamp) store(t time.Time) { s.sinceEpoch.Store(int64(t.Sub(epoch))) }

// advance stores t, unless s is later. Of two that race, the earlier may win.
func (s *stamp) advance(t time.Time) {
	if t.After(s.load()) {
		s.store(t)
	}
}

func (s *stamp) load() time.Time {
	d := s.sinceEpoch.Load()
	if d == 0 {
		return time.Time{}
	}
	return epoch.Add(time.Duration(d))
}
