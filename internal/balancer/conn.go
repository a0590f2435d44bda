package balancer

import (
	"context"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"

	"github.com/etcdx/etcdx/internal/health"
)

// writeMemory is how long the latency of writes counts.
const writeMemory = 5 * time.Second

// A Conn is one open connection. A reconnect gives a new one.
type Conn struct {
	// Server caches what the member has said about itself.
	Server atomic.Pointer[Server]

	sc        gbalancer.SubConn
	endpoint  *endpoint
	meter     *meter
	handshake time.Duration
	ready     atomic.Bool
	gateway   atomic.Bool
	cluster   atomic.Uint64
	proved    stamp // when its latest success that took a quorum began
	doubted   stamp
	// writes has the time that its last two writes took, and wrote when they ended.
	writes [2]atomic.Int64
	wrote  stamp

	// streams is guarded by Pool.mu.
	streams map[Stream]struct{}

	// These are guarded by group.mu.
	health *health.Conn
	probes map[*health.Probe]context.CancelFunc
}

// Server is who serves a connection.
type Server struct {
	Member  uint64
	Version string
	// Restricted is set if the member keeps its version from this user.
	Restricted bool
}

// Endpoint returns the state of c's endpoint.
func (c *Conn) Endpoint() Endpoint {
	g := c.endpoint.group
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.describe(c.endpoint)
}

// Cluster returns the ID of the cluster that c leads to, or zero.
func (c *Conn) Cluster() uint64 { return c.cluster.Load() }

// Gateway reports whether different members have answered on c.
func (c *Conn) Gateway() bool { return c.gateway.Load() }

// Handshake returns how long c took to open.
func (c *Conn) Handshake() time.Duration { return c.handshake }

// writeLatency is the lower of two samples, so one slow write does not raise it.
func (c *Conn) writeLatency(now time.Time) time.Duration {
	if now.Sub(c.wrote.load()) > writeMemory {
		return 0
	}
	return time.Duration(min(c.writes[0].Load(), c.writes[1].Load()))
}

// Receiving reports whether a large message is arriving. c may be nil.
func (c *Conn) Receiving() bool { return c != nil && c.meter.traffic().Receiving(time.Now()) }

// A Stream is a watch or keep-alive stream, which can be opened again elsewhere.
// Its methods are called under no lock, and must not block.
type Stream interface {
	// Move says that its connection has been bad for so long, and another is good.
	Move(badFor time.Duration)
	// NoLeader says that for some seconds no member has had a leader.
	NoLeader()
	// ClusterChosen says that Pool.Cluster has changed.
	ClusterChosen()
}

// Attach has c probed, and s advised, until ctx ends.
func (p *Pool) Attach(ctx context.Context, c *Conn, s Stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.streams[s] = struct{}{}; len(c.streams) == 1 {
		c.endpoint.group.notify()
	}
	context.AfterFunc(ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if delete(c.streams, s); len(c.streams) == 0 {
			c.endpoint.group.notify()
		}
	})
}

// A stamp is a monotonic time that needs no lock.
type stamp struct{ sinceEpoch atomic.Int64 }

var epoch = time.Now()

func (s *stamp) store(t time.Time) { s.sinceEpoch.Store(int64(t.Sub(epoch))) }
func (s *stamp) clear()            { s.sinceEpoch.Store(0) }

// advance stores t, unless s is later.
func (s *stamp) advance(t time.Time) {
	d := int64(t.Sub(epoch))
	for {
		if old := s.sinceEpoch.Load(); old != 0 && old >= d || s.sinceEpoch.CompareAndSwap(old, d) {
			return
		}
	}
}

func (s *stamp) load() time.Time {
	d := s.sinceEpoch.Load()
	if d == 0 {
		return time.Time{}
	}
	return epoch.Add(time.Duration(d))
}
