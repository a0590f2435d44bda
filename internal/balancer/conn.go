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
	balancer  *balancer
	endpoint  *endpoint
	sub       *subConn
	sc        gbalancer.SubConn
	meter     *meter
	handshake time.Duration
	opened    time.Time
	ctx       context.Context // ends when it takes no more requests
	stop      context.CancelFunc

	// Calls read and write these atomically, so that a call that goes well takes no lock.
	identity    atomic.Pointer[health.Identity] // a copy of the member's; never nil
	version     atomic.Pointer[string]          // never nil
	paces       [sorts]pace
	proved      stamp        // when the latest request was sent that proved a quorum
	proofTook   atomic.Int64 // how long the latest call took that proved a quorum; zero once a review has seen it
	slowProofAt stamp        // when a call last proved a quorum, but took over the shortest timeout
	// probeAfter is zero until the probe that is out has been picked. That probe has been
	// written once the meter has counted this many requests.
	probeAfter atomic.Int64

	// The rest is guarded by balancer.mu.
	member    *health.Member
	retiredAt time.Time // zero unless its endpoint has given it up
	streams   map[Movable]Kind
	lateCalls map[*Timer]struct{}
	moveAt    time.Time // its streams are not told again to move before this
	moves     retry.Backoff
}

func (b *balancer) newConn(e *endpoint, sub *subConn, now time.Time) *Conn {
	c := &Conn{balancer: b, endpoint: e, sub: sub, sc: sub.sc(), meter: sub.creds.latest.Load(), handshake: now.Sub(sub.dialing), opened: now}
	c.ctx, c.stop = context.WithCancel(b.ctx)
	c.identity.Store(new(health.Identity))
	c.SetVersion("")
	c.member, c.moves = health.NewMember(now, c.handshake), moveBackoff
	if b.monitors() {
		c.streams, c.lateCalls = make(map[Movable]Kind), make(map[*Timer]struct{})
		b.conns = append(b.conns, c)
	}
	return c
}

// rating is always Sound if member health is off. The caller holds balancer.mu.
func (c *Conn) rating() health.Rating {
	if !c.balancer.monitors() {
		return health.Rating{State: health.Sound}
	}
	return c.member.Verdict().Rating
}

// verdict is for a caller that does not hold balancer.mu.
func (c *Conn) verdict() health.Verdict {
	c.balancer.mu.Lock()
	defer c.balancer.mu.Unlock()
	return c.member.Verdict()
}

// Name returns c's endpoint, as the program wrote it.
func (c *Conn) Name() string {
	c.balancer.mu.Lock()
	defer c.balancer.mu.Unlock()
	return c.endpoint.Name
}

// Gateway reports whether different members have answered on c.
func (c *Conn) Gateway() bool { return c.identity.Load().Gateway }

// Version returns the release of etcd that c's member runs, or "".
func (c *Conn) Version() string { return *c.version.Load() }

// SetVersion notes what the member's status has said.
func (c *Conn) SetVersion(v string) { c.version.Store(&v) }

// Opened returns when c became ready.
func (c *Conn) Opened() time.Time { return c.opened }

// Handshake returns how long c took to open.
func (c *Conn) Handshake() time.Duration { return c.handshake }

// Receiving reports whether a large message is arriving. c may be nil.
func (c *Conn) Receiving() bool {
	return c != nil && c.meter.midMessage() && time.Now().Before(c.meter.stallsAt())
}

// hear takes the header of a response. As a rule it is the same as the last.
func (c *Conn) hear(h health.Header) {
	if c.identity.Load().Expects(h) {
		return
	}
	c.balancer.mu.Lock()
	defer c.balancer.mu.Unlock()
	c.member.Responded(h, time.Now())
	if changed := c.copyIdentity(); changed {
		c.balancer.wakeReviewer()
	}
}

// copyIdentity brings c.identity up to date. The caller holds balancer.mu.
func (c *Conn) copyIdentity() (changed bool) {
	id := c.member.Identity()
	if id == *c.identity.Load() {
		return false
	}
	c.identity.Store(new(id))
	return true
}

// activity collects what calls and the meter have seen. The caller holds balancer.mu.
func (c *Conn) activity() health.Activity {
	probeAfter := c.probeAfter.Load()
	probeLeft := c.meter.requests.Load() >= probeAfter || c.meter.blocked()
	return health.Activity{
		Serving:    c.sub == c.endpoint.main && c.sub.conn == c,
		Occupied:   c.occupied(),
		ProvedAt:   c.proved.load(),
		ProofTook:  time.Duration(c.proofTook.Swap(0)),
		Received:   c.meter.received.Load(),
		Written:    c.meter.written.Load(),
		LastByte:   c.meter.lastByte.load(),
		MidMessage: c.meter.midMessage(),
		StallsAt:   c.meter.stallsAt(),
		ProbeLeft:  probeAfter > 0 && probeLeft,
	}
}

func (c *Conn) occupied() bool { return len(c.streams)+len(c.lateCalls) > 0 }

// A stamp is a monotonic time that needs no lock.
type stamp struct{ sinceEpoch atomic.Int64 }

var epoch = time.Now()

func (s *stamp) store(t time.Time) { s.sinceEpoch.Store(int64(t.Sub(epoch))) }

// advance stores t, unless s holds a later time. It is not atomic: if two calls race, the
// earlier time may be kept.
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
