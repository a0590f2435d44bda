// Package balancer is the gRPC balancer under an etcdx client, and the only user
// of gRPC's experimental balancer API. It keeps a connection to each endpoint,
// remembers why one is down, and picks the connection for each call.
//
// It does not decide which member is bad. It keeps the records that package health
// judges, and acts on the verdicts. Two kinds of goroutine do that:
//
//   - Each connection has a monitor, which makes its probes, one after another.
//   - One reviewer wakes when a record has changed or a verdict is due. It gives gRPC
//     a new picker, starts probes, and tells calls and streams to leave.
//
// In a busy client, a call that goes well meets neither. It reads an immutable picker,
// and sets one timer. [Kind] lists where each kind of call goes.
package balancer

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/health"
)

// maxInterval keeps multiples of the health interval from overflowing.
const maxInterval = 24 * time.Hour

// Config connects a Pool to the rest of the client. Its functions are called
// under no lock.
type Config struct {
	// Interval is the health interval. Zero or less turns health checking off.
	Interval time.Duration
	// Probe puts a question to the member behind conn.
	Probe func(ctx context.Context, conn *Conn, q Question) health.Result
	// Names returns the endpoints as the program wrote them.
	Names func() []string
	// MemberChanged is told of each change of an endpoint's state, in order.
	MemberChanged func(ep Endpoint, was health.State)
	// ClusterChanged is told when the client has moved to another cluster.
	ClusterChanged func(from, to uint64)
	// Held keeps the balancer from connecting until Proceed, and has it claim to be
	// ready meanwhile. A dial with grpc.WithBlock then returns at once, and leaves
	// the wait to a caller who can say why it failed.
	Held bool
}

// A Pool stands for a client's main connection. It outlives the balancer,
// which gRPC discards when the connection is idle.
type Pool struct {
	cfg     Config
	id      uint64
	held    atomic.Bool
	current atomic.Pointer[group] // nil while the connection is idle
	cluster atomic.Uint64
	// home is the latest cluster that most endpoints were in, or else the first.
	home  atomic.Uint64
	named atomic.Bool // a probe has named a cluster
	// clusters has the cluster that each address was last seen in, by the
	// balancer before the current one.
	clusters atomic.Pointer[map[string]uint64]
	usual    [kinds]usualTime
}

// gRPC passes a balancer nothing from its creator but JSON, so each balancer
// looks its Pool up by number.
var (
	pools  sync.Map
	lastID atomic.Uint64
)

// New returns a Pool, which must be released once its connection has been made.
func New(cfg Config) *Pool {
	cfg.Interval = min(max(cfg.Interval, 0), maxInterval)
	p := &Pool{cfg: cfg, id: lastID.Add(1)}
	p.held.Store(cfg.Held)
	pools.Store(p.id, p)
	return p
}

// Proceed ends the hold that Config.Held asks for.
func (p *Pool) Proceed() {
	p.held.Store(false)
	if g := p.current.Load(); g != nil {
		g.proceed()
	}
}

// Close closes the balancer of a connection that has been closed. gRPC may fail to, if
// two goroutines close the connection at once.
func (p *Pool) Close() {
	if g := p.current.Load(); g != nil {
		g.Close()
	}
}

// Release forgets p, in case no connection was made with its options.
func (p *Pool) Release() { pools.Delete(p.id) }

// Cluster returns the ID of the client's cluster, or zero.
func (p *Pool) Cluster() uint64 { return p.cluster.Load() }

// NoQuorum reports whether every connected member is troubled.
func (p *Pool) NoQuorum() bool {
	g := p.current.Load()
	if g == nil || g.interval == 0 {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return !slices.ContainsFunc(g.conns, func(c *Conn) bool {
		return c.serves() && c.standing != health.Stray && !c.health.Troubled(time.Now())
	})
}

// Secured reports whether the connections have transport security.
func (p *Pool) Secured() bool {
	g := p.current.Load()
	return g != nil && g.creds.Info().SecurityProtocol != "insecure"
}

// AskStatus has each member asked again who leads.
func (p *Pool) AskStatus() {
	if g := p.current.Load(); g != nil {
		g.change(func() {
			for _, c := range g.conns {
				c.health.StatusTerm = 0
			}
		})
	}
}

// Endpoints returns the state of each endpoint, in the resolver's order, and a
// channel that is closed when that changes. The channel is nil if p is not under
// a connection that is in use.
func (p *Pool) Endpoints() ([]Endpoint, <-chan struct{}) {
	return p.current.Load().describe()
}

// Endpoint is the state of one endpoint.
type Endpoint struct {
	cause.Failure
	// Name is as the program wrote it. It is Addr until that is known.
	Name, Addr string
	Connected  bool
	// Removed is set once the client has stopped watching over it.
	Removed bool
	// Since is when the latest attempt to connect began, and FailedAt when Err
	// was last confirmed.
	Since, FailedAt time.Time
	Status          health.Status
}

// Usable reports whether the endpoint is connected, and not to another cluster.
func (e Endpoint) Usable() bool { return e.Connected && e.Status.State != health.OtherCluster }
