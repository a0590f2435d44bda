package balancer

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/serviceconfig"

	"github.com/etcdx/etcdx/internal/health"
)

const policyName = "etcdx"

func init() { gbalancer.Register(builder{}) }

type builder struct{}

type policyConfig struct {
	serviceconfig.LoadBalancingConfig
	pool *Pool // nil unless this is the Pool's own connection
}

func (builder) Name() string { return policyName }

// ParseConfig runs once for each grpc.NewClient, and its result lasts as long as that
// connection. So this is where the client's main connection, which is the first, gets the Pool.
// Later connections with the same options get none.
func (builder) ParseConfig(raw json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	var named struct {
		Pool uint64 `json:"pool"`
	}
	err := json.Unmarshal(raw, &named)
	// A Pool is taken out of the map by its first connection.
	p, _ := pools.LoadAndDelete(named.Pool)
	pool, _ := p.(*Pool)
	return policyConfig{pool: pool}, err
}

func (builder) Build(cc gbalancer.ClientConn, opts gbalancer.BuildOptions) gbalancer.Balancer {
	g := &group{
		cc:           cc,
		creds:        opts.DialCreds,
		customDialer: opts.Dialer != nil,
		firstTurn:    rand.Uint64N(1 << 32),
		wake:         make(chan struct{}, 1),
		changed:      make(chan struct{}),
	}
	g.ctx, g.stop = context.WithCancel(context.Background())
	return g
}

// A group is the balancer: a connection to each endpoint, kept open.
type group struct {
	cc           gbalancer.ClientConn
	creds        credentials.TransportCredentials
	customDialer bool
	ctx          context.Context // ends at Close
	stop         context.CancelFunc
	wake         chan struct{} // has the reviewer look again

	// These are set before the first picker exists. They stay zero on a
	// connection that is not the Pool's.
	pool     *Pool
	interval time.Duration

	// Calls use these without mu, so that a call that goes well takes no lock.
	firstTurn uint64 // random, so that clients which start together do not act in step
	turns     [kinds]atomic.Uint64
	calledAt  stamp // about when the latest call was made

	mu        sync.Mutex
	deferred  []resolver.Endpoint // nil unless the Pool is held; then the resolver's endpoints
	listed    []*endpoint         // in the resolver's order, so a repeated one is here twice
	endpoints []*endpoint         // listed, without the repeats
	named     bool                // the endpoints have been given the names that the program wrote
	// conns has every connection that is monitored: each endpoint's own, the spares,
	// and those that take no new calls but are still open.
	conns        []*Conn
	vote         health.Vote
	skipVoteWait bool // a call cannot wait any longer for the first choice of a cluster
	picker       *picker
	repickAt     time.Time     // zero unless a call is held; then when it wants to try again
	changed      chan struct{} // closed and replaced when an endpoint has changed
	callbacks    []func()      // for the reviewer to make, in order, under no lock
}

// monitors reports whether member health is on.
func (g *group) monitors() bool { return g.interval > 0 }

func (g *group) UpdateClientConnState(s gbalancer.ClientConnState) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if cfg, _ := s.BalancerConfig.(policyConfig); g.pool == nil && cfg.pool != nil {
		g.pool, g.interval = cfg.pool, cfg.pool.cfg.Interval
		if last := g.pool.last.Load(); last != nil {
			g.vote = last.vote
		}
		g.pool.current.Store(g)
		go g.reviewer()
	}
	if g.pool != nil && g.pool.held.Load() {
		g.deferred = s.ResolverState.Endpoints
		g.publish()
		return nil
	}
	return g.setEndpoints(s.ResolverState.Endpoints)
}

func (g *group) proceed() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.deferred != nil && g.ctx.Err() == nil {
		_ = g.setEndpoints(g.deferred) // it fails only on a connection that is closing
	}
}

func (g *group) setEndpoints(resolved []resolver.Endpoint) error {
	old := g.endpoints
	g.listed, g.endpoints, g.deferred, g.named = nil, nil, nil, false
	for _, r := range resolved {
		if len(r.Addresses) == 0 {
			// The HTTP proxy's name did not resolve. Dialing fails at once, and has gRPC look it up again.
			r.Addresses = []resolver.Address{{}}
		}
		e := find(slices.Concat(g.endpoints, old), r.Addresses)
		if e == nil {
			var err error
			if e, err = g.newEndpoint(r.Addresses); err != nil {
				return err
			}
		}
		g.listed = append(g.listed, e)
		if !slices.Contains(g.endpoints, e) {
			g.endpoints = append(g.endpoints, e)
		}
	}
	for _, e := range old {
		if !slices.Contains(g.endpoints, e) {
			g.remove(e)
		}
	}
	g.publish()
	g.wakeReviewer()
	return nil
}

func find(list []*endpoint, addrs []resolver.Address) *endpoint {
	for _, e := range list {
		if slices.EqualFunc(e.addrs, addrs, resolver.Address.Equal) {
			return e
		}
	}
	return nil
}

// publish gives gRPC a new picker, which has the waiting calls try again.
func (g *group) publish() {
	g.repickAt = time.Time{}
	g.picker = g.newPicker()
	g.cc.UpdateState(gbalancer.State{ConnectivityState: g.picker.state, Picker: g.picker})
	g.broadcast()
}

func (g *group) broadcast() {
	close(g.changed)
	g.changed = make(chan struct{})
}

func (g *group) wakeReviewer() {
	select {
	case g.wake <- struct{}{}:
	default:
	}
}

// withLock runs f under the lock, and has the result reviewed.
func (g *group) withLock(f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	f()
	g.wakeReviewer()
}

func (g *group) describe() ([]Endpoint, <-chan struct{}) {
	if g == nil {
		return nil, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	eps := make([]Endpoint, len(g.listed))
	for i, e := range g.listed {
		eps[i] = e.Endpoint
	}
	if g.ctx.Err() != nil {
		return eps, nil // Close has made the last broadcast
	}
	return eps, g.changed
}

func (g *group) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stop()
	now := time.Now()
	for _, e := range g.endpoints {
		e.main.shutDown(now)
		e.closeExtras(now)
	}
	for _, c := range g.conns {
		if !c.retiredAt.IsZero() {
			c.sub.shutDown(now)
		}
	}
	if g.pool != nil {
		last := &memory{vote: g.vote, clusters: make(map[string]uint64)}
		for _, e := range g.endpoints {
			last.clusters[e.Addr] = e.cluster
			g.reportRemoved(e)
		}
		g.pool.last.Store(last)
		g.pool.current.CompareAndSwap(g, nil)
	}
	g.broadcast()
}

// clientv3's resolver reports no errors, every SubConn has a listener, and none
// is left idle.

func (g *group) ResolverError(error)                                          {}
func (g *group) UpdateSubConnState(gbalancer.SubConn, gbalancer.SubConnState) {}
func (g *group) ExitIdle()                                                    {}
