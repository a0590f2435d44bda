// Package pool is the gRPC balancer under an etcdx client. It remembers why
// each endpoint is not connected, records what became of each call, and keeps
// calls and streams away from members that are connected but of no use.
//
// It is the only package that touches gRPC's experimental balancer API.
package pool

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
)

// Config says how a Pool checks its members.
type Config struct {
	// Interval is the time between probes of a member in use. Zero turns
	// health checking off.
	Interval time.Duration
	// Probe asks a member for its condition, with a context that routes the
	// call to that member. It returns Silent if it got no answer.
	Probe func(context.Context) Condition
	// Changed is told when a member's condition changes. The error is the
	// cause of Unreachable.
	Changed func(addr string, now Condition, err error)
}

// A Pool stands for a client's main connection. It outlives the balancer,
// which gRPC discards when the connection is idle.
type Pool struct {
	cfg     Config
	id      uint64
	current atomic.Pointer[members] // nil while the connection is idle

	mu      sync.Mutex
	tethers map[*tether]struct{}
}

// gRPC hands a balancer nothing of its creator's but JSON, so each balancer
// looks its Pool up by number.
var (
	pools  sync.Map
	lastID atomic.Uint64
)

// New returns a Pool, which must be released.
func New(cfg Config) *Pool {
	p := &Pool{cfg: cfg, id: lastID.Add(1), tethers: make(map[*tether]struct{})}
	pools.Store(p.id, p)
	return p
}

// Release forgets p. Call it once the connection is closed.
func (p *Pool) Release() { pools.Delete(p.id) }

// Main returns the option that puts p under a connection. It takes effect
// only together with grpc.WithDisableServiceConfig.
func (p *Pool) Main() grpc.DialOption { return serviceConfig(p.id) }

// Side is like Main for a connection that only needs its failures explained.
func Side() grpc.DialOption { return serviceConfig(0) }

func serviceConfig(id uint64) grpc.DialOption {
	return grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{"pool":%d}}]}`, policyName, id))
}

// ShortBackoff returns the option that has a member in use again within 2 s
// of its return. gRPC's own backoff grows to 120 s.
func ShortBackoff() grpc.DialOption {
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 1500 * time.Millisecond},
		// This is gRPC's default, which the option would otherwise clear.
		MinConnectTimeout: 20 * time.Second,
	})
}

// Pings returns the option that ends the calls on a connection from which
// nothing has come for 20 s. The pool can steer new calls away from it, but only
// gRPC can end those that are on it. Where probes are answered, no ping is sent.
func Pings() grpc.DialOption {
	return grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second})
}

// ChoosesPolicy reports whether opts hold grpc.WithDisableServiceConfig, which
// is how a program overrules clientv3's choice of balancer. Options are
// opaque, so it tries them on a connection that has no address.
func ChoosesPolicy(opts []grpc.DialOption) bool {
	if len(opts) == 0 {
		return false
	}
	var disabled atomic.Bool
	r := manual.NewBuilderWithScheme(policyName)
	r.BuildCallback = func(_ resolver.Target, _ resolver.ClientConn, o resolver.BuildOptions) {
		disabled.Store(o.DisableServiceConfig)
	}
	own := []grpc.DialOption{grpc.WithResolvers(r), grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(nil))}
	conn, err := grpc.NewClient(policyName+":///", append(own, opts...)...)
	if err != nil {
		return true // so that clientv3 meets the same error, and reports it
	}
	conn.Connect()
	_ = conn.Close()
	return disabled.Load()
}

// Endpoints returns the state of each endpoint, in the resolver's order, and a
// channel that is closed when that changes. The channel is nil if p is not under
// a connection that is in use.
func (p *Pool) Endpoints() ([]Endpoint, <-chan struct{}) {
	return p.current.Load().endpoints()
}

// Why a tethered call was ended.
var (
	// ErrMoved means that its member is bad and another is good.
	ErrMoved = errors.New("etcdx: moving to a healthy member")
	// ErrLeaderless means that no member has had a leader for a while.
	ErrLeaderless = errors.New("etcdx: no reachable member has a leader")
)

// A tether lets the monitor end a call that may safely be made again.
type tether struct {
	call *Call
	cut  context.CancelCauseFunc
}

// Tether returns a context for call that ends, with ErrMoved or ErrLeaderless
// as its cause, when the call is better off starting over. The call's member
// is probed until the context is released.
func (p *Pool) Tether(ctx context.Context, call *Call) (_ context.Context, release func()) {
	if p.cfg.Interval <= 0 {
		return ctx, func() {}
	}
	ctx, cut := context.WithCancelCause(ctx)
	t := &tether{call: call, cut: cut}
	call.tethered.Store(true)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.tethers[t] = struct{}{}
	context.AfterFunc(ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.tethers, t)
	})
	return ctx, func() { cut(nil) }
}

// tethersByMember returns the tethered calls that have been sent.
func (p *Pool) tethersByMember() map[*Member][]*tether {
	p.mu.Lock()
	defer p.mu.Unlock()
	out := make(map[*Member][]*tether)
	for t := range p.tethers {
		if m := t.call.Member(); m != nil {
			out[m] = append(out[m], t)
		}
	}
	return out
}
