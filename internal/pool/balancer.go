package pool

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/serviceconfig"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/later"
)

const policyName = "etcdx"

func init() { balancer.Register(builder{}) }

type builder struct{}

type policyConfig struct {
	serviceconfig.LoadBalancingConfig `json:"-"`

	Pool uint64 `json:"pool"`
}

func (builder) Name() string { return policyName }

func (builder) ParseConfig(raw json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	var cfg policyConfig
	err := json.Unmarshal(raw, &cfg)
	return cfg, err
}

func (builder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	b := &members{
		cc:      cc,
		secure:  opts.DialCreds != nil && opts.DialCreds.Info().SecurityProtocol == "tls",
		wake:    make(chan struct{}, 1),
		changed: make(chan struct{}),
	}
	b.ctx, b.stop = context.WithCancel(context.Background())
	return b
}

// members is the balancer: a connection to each endpoint, kept open.
type members struct {
	cc     balancer.ClientConn
	secure bool
	ctx    context.Context
	stop   context.CancelFunc

	// These are set before the first picker exists. On a side connection they
	// stay zero.
	pool     *Pool
	interval time.Duration

	wake     chan struct{} // has the monitor look again
	picker   atomic.Pointer[picker]
	turn     atomic.Uint32
	lastCall stamp

	mu   later.Mutex
	list []*Member // one for each endpoint, so a repeated one is here twice
	// removed are no longer endpoints, but are watched over for as long as they
	// carry streams.
	removed    []*Member
	changed    chan struct{}
	firstReady time.Time
	// nearest is the shortest round trip to a healthy member, once known.
	nearest time.Duration
	// leaderless is when the last member that had a leader lost it.
	leaderless time.Time
	chase      chase
}

// A Member is one connection to one endpoint.
type Member struct {
	addrs []resolver.Address
	sc    balancer.SubConn

	ready  atomic.Bool
	proxy  atomic.Bool
	heard  stamp // its latest reply
	worked stamp // its latest reply that took a leader

	// The rest is guarded by members.mu.
	dial     Endpoint
	reported Condition
	vitals   vitals
	movedFor time.Time          // the start of the latest silence that cost it its streams
	endProbe context.CancelFunc // set while a probe is out
	// spare is a second connection to the endpoint, opened while this one is
	// silent to tell a dead connection from a dead member.
	spare   *Member
	isSpare bool
	retired bool
}

// IsProxy reports whether m lacks the health service, as grpc-proxy does.
func (m *Member) IsProxy() bool { return m != nil && m.proxy.Load() }

// Endpoint is the state of the connection to one endpoint.
type Endpoint struct {
	cause.Attempt
	Addr      string
	Connected bool
	// Since is when the latest attempt began, and FailedAt when Err was last
	// confirmed.
	Since, FailedAt time.Time
}

var errNoEndpoints = errors.New("etcdx: the client has no endpoints")

func (b *members) UpdateClientConnState(s balancer.ClientConnState) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.picker.Load() == nil {
		cfg, _ := s.BalancerConfig.(policyConfig)
		b.join(cfg.Pool)
	}

	old := slices.Concat(b.list, b.removed)
	b.list, b.removed = nil, nil
	for _, ep := range s.ResolverState.Endpoints {
		m := find(slices.Concat(b.list, old), ep.Addresses)
		if m == nil {
			var err error
			if m, err = b.connect(ep.Addresses); err != nil {
				return err
			}
		}
		b.list = append(b.list, m)
	}
	for _, m := range old {
		switch {
		case slices.Contains(b.list, m), slices.Contains(b.removed, m):
		case m.dial.Connected && b.interval > 0:
			b.removed = append(b.removed, m)
		default:
			b.retire(m)
		}
	}
	b.publish()
	if b.pool != nil {
		b.pool.current.Store(b)
	}
	return nil
}

func (b *members) join(id uint64) {
	p, ok := pools.Load(id)
	if !ok {
		return
	}
	b.pool = p.(*Pool)
	if b.interval = b.pool.cfg.Interval; b.interval > 0 {
		go b.monitor()
	}
}

func find(list []*Member, addrs []resolver.Address) *Member {
	for _, m := range list {
		if slices.EqualFunc(m.addrs, addrs, resolver.Address.Equal) {
			return m
		}
	}
	return nil
}

func (b *members) connect(addrs []resolver.Address) (*Member, error) {
	m := &Member{addrs: addrs, reported: Healthy}
	listener := func(s balancer.SubConnState) { b.update(m, s) }
	//nolint:staticcheck // An endpoint has several addresses only behind an HTTP proxy that has.
	sc, err := b.cc.NewSubConn(addrs, balancer.NewSubConnOptions{StateListener: listener})
	if err != nil {
		return nil, err
	}
	m.sc = sc
	m.dial = Endpoint{Attempt: cause.Attempt{TLS: b.secure}, Addr: addrs[0].Addr, Since: time.Now()}
	sc.Connect()
	return m, nil
}

// retire closes m's connection once the calls on it have ended.
func (b *members) retire(m *Member) {
	if m == nil || m.retired {
		return
	}
	m.retired = true
	b.removed = slices.DeleteFunc(b.removed, func(other *Member) bool { return other == m })
	b.disconnected(m)
	b.mu.Defer(m.sc.Shutdown)
}

func (b *members) disconnected(m *Member) {
	m.ready.Store(false)
	m.dial.Connected = false
	m.worked.clear()
	m.vitals = vitals{}
	if m.endProbe != nil {
		m.endProbe()
		m.endProbe = nil
	}
	b.retire(m.spare)
	m.spare = nil
}

func (b *members) update(m *Member, s balancer.SubConnState) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m.retired {
		return
	}
	now := time.Now()
	switch s.ConnectivityState {
	case connectivity.Ready:
		m.ready.Store(true)
		m.dial.Connected, m.dial.HasWorked, m.dial.Err = true, true, nil
		// Connecting takes two round trips or more.
		m.vitals = vitals{roundTrip: min(now.Sub(m.dial.Since)/2, maxPatience/2)}
		if b.firstReady.IsZero() {
			b.firstReady = now
		}
		if m.reported == Unreachable {
			b.report(m, Healthy)
		}
	case connectivity.TransientFailure:
		m.dial.Err, m.dial.FailedAt = cause.MoreTelling(m.dial.Err, cause.Original(s.ConnectionError)), now
		b.report(m, Unreachable)
	case connectivity.Idle:
		if slices.Contains(b.removed, m) {
			b.retire(m)
			return
		}
		b.disconnected(m)
		m.dial.Since = now
		m.sc.Connect()
	default:
		return
	}
	b.publish()
}

func (b *members) report(m *Member, now Condition) {
	if b.pool == nil || m.isSpare || m.reported == now {
		return
	}
	m.reported = now
	addr, err := m.dial.Addr, m.dial.Err
	b.mu.Defer(func() { b.pool.cfg.Changed(addr, now, err) })
}

// publish tells gRPC, the monitor and all who wait that something changed.
func (b *members) publish() {
	p := &picker{b: b}
	state := connectivity.TransientFailure
	failure := errNoEndpoints
	for i, m := range b.list {
		switch {
		case slices.Index(b.list, m) < i:
		case m.dial.Connected:
			p.choices = append(p.choices, choice{Member: m, condition: m.vitals.condition, recovering: m.vitals.probation > 0})
		case m.dial.Err == nil:
			state = connectivity.Connecting
		default:
			failure = connectError{m.dial.Err}
		}
	}
	switch {
	case len(p.choices) > 0:
		state = connectivity.Ready
	case state == connectivity.Connecting:
		p.err = balancer.ErrNoSubConnAvailable
	default:
		p.err = failure
	}
	b.picker.Store(p)
	b.cc.UpdateState(balancer.State{ConnectivityState: state, Picker: p})
	b.signal()
	b.kick()
}

// connectError words a cause as gRPC does, for calls that do not wait for a
// connection. It does not unwrap, since gRPC would end even a waiting call on
// finding a status in a dialer's error.
type connectError struct{ err error }

func (e connectError) Error() string {
	return "connection error: transport: Error while dialing: " + e.err.Error()
}

func (b *members) signal() {
	close(b.changed)
	b.changed = make(chan struct{})
}

func (b *members) kick() {
	select {
	case b.wake <- struct{}{}:
	default:
	}
}

func (b *members) endpoints() ([]Endpoint, <-chan struct{}) {
	if b == nil {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	eps := make([]Endpoint, len(b.list))
	for i, m := range b.list {
		eps[i] = m.dial
	}
	if b.ctx.Err() != nil {
		return eps, nil // Close has sent the last signal
	}
	return eps, b.changed
}

// Close leaves the connections to gRPC, which closes them at once and not, as
// Shutdown would, after their calls.
func (b *members) Close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stop()
	if b.pool != nil {
		b.pool.current.CompareAndSwap(b, nil)
	}
	b.signal()
}

// clientv3's resolver reports no errors, every connection has a listener, and
// none is left idle.

func (b *members) ResolverError(error)                                        {}
func (b *members) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {}
func (b *members) ExitIdle()                                                  {}
