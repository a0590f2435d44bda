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
	b := &balancer{
		cc:           cc,
		creds:        opts.DialCreds,
		customDialer: opts.Dialer != nil,
		firstTurn:    rand.Uint64N(1 << 32),
		wake:         make(chan struct{}, 1),
		changed:      make(chan struct{}),
	}
	b.ctx, b.stop = context.WithCancel(context.Background())
	return b
}

// A balancer has a connection to each endpoint, kept open.
type balancer struct {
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
func (b *balancer) monitors() bool { return b.interval > 0 }

func (b *balancer) UpdateClientConnState(s gbalancer.ClientConnState) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if cfg, _ := s.BalancerConfig.(policyConfig); b.pool == nil && cfg.pool != nil {
		b.pool, b.interval = cfg.pool, cfg.pool.cfg.Interval
		if last := b.pool.last.Load(); last != nil {
			b.vote = last.vote
		}
		b.pool.current.Store(b)
		go b.reviewer()
	}
	if b.pool != nil && b.pool.held.Load() {
		b.deferred = s.ResolverState.Endpoints
		b.publish()
		return nil
	}
	return b.setEndpoints(s.ResolverState.Endpoints)
}

func (b *balancer) proceed() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.deferred != nil && b.ctx.Err() == nil {
		_ = b.setEndpoints(b.deferred) // it fails only on a connection that is closing
	}
}

func (b *balancer) setEndpoints(resolved []resolver.Endpoint) error {
	old := b.endpoints
	b.listed, b.endpoints, b.deferred, b.named = nil, nil, nil, false
	for _, r := range resolved {
		if len(r.Addresses) == 0 {
			// The HTTP proxy's name did not resolve. Dialing fails at once, and has gRPC look it up again.
			r.Addresses = []resolver.Address{{}}
		}
		e := find(slices.Concat(b.endpoints, old), r.Addresses)
		if e == nil {
			var err error
			if e, err = b.newEndpoint(r.Addresses); err != nil {
				return err
			}
		}
		b.listed = append(b.listed, e)
		if !slices.Contains(b.endpoints, e) {
			b.endpoints = append(b.endpoints, e)
		}
	}
	for _, e := range old {
		if !slices.Contains(b.endpoints, e) {
			b.remove(e)
		}
	}
	b.publish()
	b.wakeReviewer()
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
func (b *balancer) publish() {
	b.repickAt = time.Time{}
	b.picker = b.newPicker()
	b.cc.UpdateState(gbalancer.State{ConnectivityState: b.picker.state, Picker: b.picker})
	b.broadcast()
}

func (b *balancer) broadcast() {
	close(b.changed)
	b.changed = make(chan struct{})
}

func (b *balancer) wakeReviewer() {
	select {
	case b.wake <- struct{}{}:
	default:
	}
}

// withLock runs f under the lock, and has the result reviewed.
func (b *balancer) withLock(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
	b.wakeReviewer()
}

func (b *balancer) describe() ([]Endpoint, <-chan struct{}) {
	if b == nil {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	eps := make([]Endpoint, len(b.listed))
	for i, e := range b.listed {
		eps[i] = e.Endpoint
	}
	if b.ctx.Err() != nil {
		return eps, nil // Close has made the last broadcast
	}
	return eps, b.changed
}

func (b *balancer) Close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stop()
	now := time.Now()
	for _, e := range b.endpoints {
		e.main.shutDown(now)
		e.closeExtras(now)
	}
	for _, c := range b.conns {
		if !c.retiredAt.IsZero() {
			c.sub.shutDown(now)
		}
	}
	if b.pool != nil {
		last := &memory{vote: b.vote, clusters: make(map[string]uint64)}
		for _, e := range b.endpoints {
			last.clusters[e.Addr] = e.cluster
			b.reportRemoved(e)
		}
		b.pool.last.Store(last)
		b.pool.current.CompareAndSwap(b, nil)
	}
	b.broadcast()
}

// clientv3's resolver reports no errors, every SubConn has a listener, and none
// is left idle.

func (b *balancer) ResolverError(error)                                          {}
func (b *balancer) UpdateSubConnState(gbalancer.SubConn, gbalancer.SubConnState) {}
func (b *balancer) ExitIdle()                                                    {}
