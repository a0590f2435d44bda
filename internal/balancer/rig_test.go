package balancer

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/health"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig stands in for gRPC under a balancer, on a fake clock. Each address is one letter.
type rig struct {
	gbalancer.ClientConn
	t *testing.T
	b *balancer

	mu        sync.Mutex
	picker    gbalancer.Picker
	subs      map[string]*fakeSubConn // the latest for each address
	probes    string                  // the address of each quorum read, and a dot for each health check
	probeTook time.Duration           // the time that probes report
	frozen    string                  // the address that answers no probe, if any
}

type fakeSubConn struct {
	gbalancer.SubConn
	r        *rig
	addr     string
	opts     gbalancer.NewSubConnOptions
	connects int
	shutDown bool
}

// withRig gives the balancer these endpoints. One of several letters has several addresses.
func withRig(t *testing.T, endpoints []string, test func(*rig)) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		r := &rig{t: t, probeTook: time.Millisecond, subs: make(map[string]*fakeSubConn)}
		pool := New(Config{
			Interval: time.Second, Probe: r.probe, Names: func() []string { return endpoints },
			MemberChanged: func(Endpoint, health.Label) {},
		})
		defer pool.Release()
		r.build(pool, endpoints)
		defer r.b.Close()
		test(r)
	})
}

func (r *rig) build(pool *Pool, endpoints []string) {
	r.b = builder{}.Build(r, gbalancer.BuildOptions{DialCreds: insecure.NewCredentials()}).(*balancer)
	state := gbalancer.ClientConnState{BalancerConfig: policyConfig{pool: pool}}
	for _, letters := range endpoints {
		var e resolver.Endpoint
		for _, addr := range letters {
			e.Addresses = append(e.Addresses, resolver.Address{Addr: string(addr)})
		}
		state.ResolverState.Endpoints = append(state.ResolverState.Endpoints, e)
	}
	etcdtest.Check(r.t, r.b.UpdateClientConnState(state))
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *rig) NewSubConn(addrs []resolver.Address, opts gbalancer.NewSubConnOptions) (gbalancer.SubConn, error) {
	if len(addrs) != 1 {
		return nil, errors.New("a SubConn takes one address")
	}
	sub := &fakeSubConn{r: r, addr: addrs[0].Addr, opts: opts}
	r.locked(func() { r.subs[sub.addr] = sub })
	return sub, nil
}

func (r *rig) UpdateState(s gbalancer.State) { r.locked(func() { r.picker = s.Picker }) }
func (s *fakeSubConn) Connect()              { s.r.locked(func() { s.connects++ }) }
func (s *fakeSubConn) Shutdown()             { s.r.locked(func() { s.shutDown = true }) }

// probe answers for a member of cluster 1.
func (r *rig) probe(ctx context.Context, c *Conn, q health.Question) health.Result {
	addr, frozen := c.sc.(*fakeSubConn).addr, false
	result := health.Result{Outcome: health.Answered, Header: health.Header{Cluster: 1, Term: 1}, Sent: time.Now()}
	r.locked(func() {
		frozen, result.Took = addr == r.frozen, r.probeTook
		switch q {
		case health.ReadQuorum:
			result.Outcome, r.probes = health.Quorum, r.probes+addr
		case health.Echo:
			r.probes += "."
		}
	})
	c.probeAfter.Store(c.meter.requests.Add(1)) // it has left the client
	if frozen {
		<-ctx.Done()
		return health.Result{}
	}
	return result
}

// sub returns how an address's SubConn stands, once all that is under way has settled.
func (r *rig) sub(addr string) (sub fakeSubConn) {
	synctest.Wait()
	r.locked(func() { sub = *r.subs[addr] })
	return sub
}

func (r *rig) tell(addr string, state connectivity.State, err error) {
	r.sub(addr).opts.StateListener(gbalancer.SubConnState{ConnectivityState: state, ConnectionError: err})
	synctest.Wait()
}

func (r *rig) connect(addrs ...string) {
	for _, addr := range addrs {
		creds := r.sub(addr).opts.CredsBundle.TransportCredentials() //nolint:staticcheck // The balancer sets it.
		_, _, err := creds.ClientHandshake(r.t.Context(), addr, nil)
		etcdtest.Check(r.t, err)
		r.tell(addr, connectivity.Ready, nil)
	}
	time.Sleep(time.Second)
}

// fail ends an attempt to connect, and gRPC's backoff after it.
func (r *rig) fail(addr string, err error) {
	r.tell(addr, connectivity.Connecting, nil)
	r.tell(addr, connectivity.TransientFailure, err)
	r.tell(addr, connectivity.Idle, nil)
}

func (r *rig) latestPicker() (picker gbalancer.Picker) {
	synctest.Wait()
	r.locked(func() { picker = r.picker })
	return picker
}

// pick returns the address that a call gets.
func (r *rig) pick(kind Kind) (string, error) {
	call := NewCall(r.t.Context())
	call.Steer(Route{Kind: kind}, time.Now())
	result, err := r.latestPicker().Pick(gbalancer.PickInfo{Ctx: call})
	if err != nil {
		return "", err
	}
	return result.SubConn.(*fakeSubConn).addr, nil
}

// takeProbes returns the probes since it was last called.
func (r *rig) takeProbes() (addrs string) {
	synctest.Wait()
	r.locked(func() { addrs, r.probes = r.probes, "" })
	return addrs
}
