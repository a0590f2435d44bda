// Package balancer is the gRPC balancer under an etcdx client, and the only user
// of gRPC's experimental balancer API. It keeps a connection to each endpoint,
// remembers why one is down, and picks the connection for each call.
//
// It does not decide which member is bad. It tells package health what has happened on each
// connection, and acts on the verdicts. One goroutine, the reviewer, does that. It wakes when
// something has happened or a verdict is due, gives gRPC a new picker, starts probes, and
// tells calls and streams to leave.
//
// A call that goes well meets neither the reviewer nor a shared lock. It reads an immutable
// picker, and sets one timer.
//
// # Where a call goes
//
// Calls take turns among the members in the best state there is. A write or a read of one key
// also passes over a member that its own calls have shown to be clearly slower: see [pace].
// [Kind] has the rules for each kind of call, and pick.choose the cases in which one is held.
package balancer

import (
	"context"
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
	Probe func(ctx context.Context, conn *Conn, q health.Question) health.Result
	// Names returns the endpoints as the program wrote them.
	Names func() []string
	// MemberChanged is told of each change of an endpoint's state, in order.
	MemberChanged func(ep Endpoint, was health.Label)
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
	current atomic.Pointer[balancer] // nil while the connection is idle
	last    atomic.Pointer[memory]   // nil until a balancer has been discarded
	cluster atomic.Uint64            // a copy of the vote's, for those who hold no lock
	usual   [kinds]usualTime
}

// A memory is what a balancer leaves to the next.
type memory struct {
	vote     health.Vote
	clusters map[string]uint64 // the cluster that each address was last seen in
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
	if b := p.current.Load(); b != nil {
		b.proceed()
	}
}

// Close closes the balancer of a connection that has been closed. It is a workaround: gRPC
// may fail to do that, if two goroutines close the connection at once.
func (p *Pool) Close() {
	if b := p.current.Load(); b != nil {
		b.Close()
	}
}

// Release forgets p, in case no connection was made with its options.
func (p *Pool) Release() { pools.Delete(p.id) }

// Cluster returns the ID of the client's cluster, or zero.
func (p *Pool) Cluster() uint64 { return p.cluster.Load() }

// NoQuorum reports whether every member is troubled, or is not known to be in the cluster.
func (p *Pool) NoQuorum() bool {
	b := p.current.Load()
	if b == nil || !b.monitors() {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.anyUntroubled()
}

// AskStatus has each member asked again who leads.
func (p *Pool) AskStatus() {
	if b := p.current.Load(); b != nil {
		b.withLock(func() {
			for _, c := range b.conns {
				c.member.StatusOutdated(time.Now())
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
	Report          health.Report
}

// Usable reports whether the endpoint is connected, and not to another cluster.
func (e Endpoint) Usable() bool { return e.Connected && e.Report.Label != health.LabelOtherCluster }
