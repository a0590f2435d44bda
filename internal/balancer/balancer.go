package balancer

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/serviceconfig"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/later"
	"github.com/etcdx/etcdx/internal/stream"
)

const policyName = "etcdx"

func init() { gbalancer.Register(builder{}) }

type builder struct{}

type policyConfig struct {
	serviceconfig.LoadBalancingConfig
	pool *Pool // nil unless this is the Pool's own connection
}

func (builder) Name() string { return policyName }

// ParseConfig runs once for each grpc.NewClient, and its result lasts as long as
// that connection. So it is the place to tell the first from the rest.
func (builder) ParseConfig(raw json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	var named struct {
		Pool uint64 `json:"pool"`
	}
	err := json.Unmarshal(raw, &named)
	if p, ok := pools.Load(named.Pool); ok && !p.(*Pool).claimed.Swap(true) {
		return policyConfig{pool: p.(*Pool)}, err
	}
	return policyConfig{}, err
}

func (builder) Build(cc gbalancer.ClientConn, opts gbalancer.BuildOptions) gbalancer.Balancer {
	g := &group{
		cc:           cc,
		creds:        opts.DialCreds,
		customDialer: opts.Dialer != nil,
		policy:       health.New(0),
		wake:         make(chan struct{}, 1),
		changed:      make(chan struct{}),
	}
	g.turn.Store(rand.Uint32())
	g.ctx, g.stop = context.WithCancel(context.Background())
	return g
}

// A group is the balancer: a connection to each endpoint, kept open.
type group struct {
	cc           gbalancer.ClientConn
	creds        credentials.TransportCredentials
	customDialer bool
	ctx          context.Context
	stop         context.CancelFunc

	// These are set before the first picker exists. They stay zero on a
	// connection that is not the Pool's.
	pool     *Pool
	interval time.Duration

	wake      chan struct{} // has the monitor look again
	turn      atomic.Uint32
	wantProof atomic.Bool
	noQuorum  atomic.Bool

	mu     later.Mutex
	policy *health.Policy
	// deferred has the resolver's endpoints while the Pool is held.
	deferred []resolver.Endpoint
	listed   []*endpoint // in the resolver's order, so a repeated one is here twice
	// all has each of those once, and then the removed ones that are still in use.
	all       []*endpoint
	draining  []*Conn
	picker    *picker
	published time.Time
	outdated  bool // a probe has ended since then
	changed   chan struct{}
}

var errNoEndpoints = errors.New("etcdx: the client has no endpoints")

func (g *group) UpdateClientConnState(s gbalancer.ClientConnState) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if cfg, _ := s.BalancerConfig.(policyConfig); g.pool == nil && cfg.pool != nil {
		g.pool, g.interval = cfg.pool, cfg.pool.cfg.Interval
		g.policy = health.New(g.interval)
		g.policy.Cluster = g.pool.Cluster()
		go g.monitor()
	}
	if g.pool != nil && g.pool.held.Load() {
		g.deferred = s.ResolverState.Endpoints
		g.pool.current.Store(g)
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

func (g *group) setEndpoints(endpoints []resolver.Endpoint) error {
	old := g.all
	g.listed, g.all, g.deferred = nil, nil, nil
	for _, resolved := range endpoints {
		if len(resolved.Addresses) == 0 {
			// The HTTP proxy's name did not resolve. Dialing fails at once, and has gRPC look it up again.
			resolved.Addresses = []resolver.Address{{}}
		}
		e := find(slices.Concat(g.all, old), resolved.Addresses)
		if e == nil {
			var err error
			if e, err = g.newEndpoint(resolved.Addresses); err != nil {
				return err
			}
		}
		e.health.Removed = false
		if g.listed = append(g.listed, e); !slices.Contains(g.all, e) {
			g.all = append(g.all, e)
		}
	}
	for _, e := range old {
		switch {
		case slices.Contains(g.listed, e):
		case e.link.conn != nil && g.interval > 0:
			e.health.Removed = true
			g.all = append(g.all, e)
		default:
			g.remove(e)
		}
	}
	g.publish()
	if g.pool != nil {
		g.pool.current.Store(g)
	}
	g.notify()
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

// newPicker returns a picker for the connections as they are now rated.
func (g *group) newPicker() (*picker, connectivity.State) {
	p := &picker{g: g, cluster: g.policy.Cluster, spreading: g.policy.Spreading}
	connecting, failure := false, errNoEndpoints
	for _, e := range g.all {
		if e.health.Removed {
			continue
		}
		p.endpoints++
		switch c := e.link.conn; {
		case c == nil && e.dial.Err == nil:
			connecting = true
		case c == nil:
			failure = connectError{e.dial.Err}
		case g.interval <= 0, c.health.Standing == health.Own:
			p.own = append(p.own, choice{c, c.health.Rating})
		case c.health.Standing != health.Stray:
			p.pending = append(p.pending, choice{c, c.health.Rating})
		case e.health.Status.State == health.OtherCluster:
			failure = connectError{e.health.Status.Err}
		default:
			connecting = true // the client may be about to follow it
		}
	}
	switch {
	case g.deferred != nil:
		p.err = gbalancer.ErrNoSubConnAvailable
		return p, connectivity.Ready
	case len(p.own)+len(p.pending) > 0:
		return p, connectivity.Ready
	case connecting:
		p.err = gbalancer.ErrNoSubConnAvailable
		return p, connectivity.Connecting
	default:
		p.err = failure
		return p, connectivity.TransientFailure
	}
}

// publish gives gRPC a new picker, which has the waiting calls try again.
func (g *group) publish() {
	p, state := g.newPicker()
	g.picker, g.published, g.outdated = p, time.Now(), false
	g.cc.UpdateState(gbalancer.State{ConnectivityState: state, Picker: p})
	g.broadcast()
}

func (g *group) broadcast() {
	close(g.changed)
	g.changed = make(chan struct{})
}

func (g *group) notify() { stream.Signal(g.wake) }

func (g *group) endpoints() ([]Endpoint, <-chan struct{}) {
	if g == nil {
		return nil, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	eps := make([]Endpoint, len(g.listed))
	for i, e := range g.listed {
		eps[i] = g.describe(e)
	}
	if g.ctx.Err() != nil {
		return eps, nil // Close has made the last broadcast
	}
	return eps, g.changed
}

func (g *group) describe(e *endpoint) Endpoint {
	ep := e.dial
	ep.Index, ep.Listed = slices.Index(g.listed, e), len(g.listed)
	ep.Connected, ep.Status = e.link.conn != nil, e.health.Status
	return ep
}

// Close leaves the connections to gRPC, which closes them at once and not, as
// Shutdown would, after their calls.
func (g *group) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stop()
	if g.pool != nil {
		clusters := make(map[string]uint64)
		for _, e := range g.all {
			clusters[e.dial.Addr] = e.health.Cluster
		}
		g.pool.clusters.Store(&clusters)
		g.pool.current.CompareAndSwap(g, nil)
	}
	g.broadcast()
}

// clientv3's resolver reports no errors, every SubConn has a listener, and none
// is left idle.

func (g *group) ResolverError(error)                                          {}
func (g *group) UpdateSubConnState(gbalancer.SubConn, gbalancer.SubConnState) {}
func (g *group) ExitIdle()                                                    {}
