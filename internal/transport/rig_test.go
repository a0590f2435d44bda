package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/forward"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is a client of members named a, b, c and so on. gRPC is real, and runs in
// memory on synctest's clock.
type rig struct {
	t    *testing.T
	c    *Client
	cli  *clientv3.Client
	kv   clientv3.KV
	auth bool
	// Dials wait for used, so that a test can prepare its members first. Before 3.7,
	// clientv3 connects without waiting for a call.
	used chan struct{}
	use  func()

	mu      sync.Mutex
	changed chan struct{}
	members map[string]*member
	conns   []net.Conn
	seen    []seenCall
	changes []balancer.Endpoint
	// leader is the ID of the member that leads in this term, or zero.
	leader, term uint64
}

// A member is how one endpoint behaves. It is guarded by rig.mu.
type member struct {
	server  *etcdtest.Server
	cluster uint64
	frozen  bool          // nothing is read or written
	stuck   bool          // whatever takes a quorum hangs
	leader  bool          // it has one
	delay   time.Duration // of each answer
	// gateway gives each response another member ID.
	gateway bool
	// refuse, if set, may fail a call before anything else.
	refuse func(method string, probe bool) error
	// unreachable, if set, fails each dial.
	unreachable error
	// dials counts its connections, and those numbered below halfOpen are half-open.
	dials, halfOpen int
}

type seenCall struct {
	member, method string
	probe          bool
}

func withRig(t *testing.T, names string, test func(*rig), adjust ...func(*clientv3.Config, *Options)) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		r := &rig{t: t, term: 1, changed: make(chan struct{}), members: make(map[string]*member)}
		r.used = make(chan struct{})
		r.use = sync.OnceFunc(func() { close(r.used) })
		cfg := clientv3.Config{Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(r.dial)}}
		for _, name := range strings.Split(names, "") {
			r.members[name] = &member{server: r.startServer(name), cluster: 1, leader: true}
			cfg.Endpoints = append(cfg.Endpoints, name)
		}
		opts := Options{HealthInterval: time.Second}
		for _, f := range adjust {
			f(&cfg, &opts)
		}
		if r.auth = cfg.Username != ""; r.auth {
			r.use() // New logs in
		}
		r.c = New(cfg, opts, rigFront{r: r})
		var err error
		if r.cli, err = r.c.Start(t.Context(), r.wrap); err != nil {
			t.Fatal(err)
		}
		defer func() {
			r.set(names, func(m *member) { m.frozen, m.halfOpen = false, 0 })
			_ = r.cli.Close()
		}()
		test(r)
	})
}

func (r *rig) startServer(name string, opts ...grpc.ServerOption) *etcdtest.Server {
	serve := func(method string, _ int, s grpc.ServerStream) error { return r.serve(name, method, s) }
	return etcdtest.StartInMemory(r.t, serve, append(opts, etcdtest.HandleProbes)...)
}

// A rigFront gives each error only its heading, and records the members' changes.
type rigFront struct {
	quiet
	r *rig
}

func (rigFront) DialError(h errclass.Heading, _ []balancer.Endpoint) error {
	return errors.New(errclass.NoConnection + h.String())
}

func (rigFront) QuorumError(h errclass.Heading, _ []balancer.Endpoint) error {
	return errors.New(errclass.NoQuorum + h.String())
}

func (f rigFront) MemberChanged(ep balancer.Endpoint, _ health.Label) {
	f.r.locked(func() { f.r.changes = append(f.r.changes, ep) })
}

func (r *rig) wrap(cli *clientv3.Client) {
	cli.Auth, r.kv = r.c.Auth(cli.Auth), forward.KV(cli.KV, r.c.Finish)
}

// withLogin turns auth on. A token is the ID of the cluster that issued it.
func withLogin(cfg *clientv3.Config, _ *Options) { cfg.Username, cfg.Password = "user", "secret" }

func intercept(f grpc.UnaryClientInterceptor) func(*clientv3.Config, *Options) {
	return func(cfg *clientv3.Config, _ *Options) {
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(f))
	}
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

// set changes the named members, once all that is under way has settled.
func (r *rig) set(names string, change func(*member)) {
	synctest.Wait()
	r.locked(func() {
		for _, name := range names {
			change(r.members[string(name)])
		}
		close(r.changed)
		r.changed = make(chan struct{})
	})
}

// elect starts a new term, in which the named member leads.
func (r *rig) elect(name string) {
	r.set("", nil)
	r.locked(func() { r.leader, r.term = uint64(name[0]), r.term+1 })
}

// await reports whether ok came to hold before done was closed.
func (r *rig) await(done <-chan struct{}, ok func() bool) bool {
	for {
		r.mu.Lock()
		holds, changed := ok(), r.changed
		r.mu.Unlock()
		if holds {
			return true
		}
		select {
		case <-changed:
		case <-done:
			return false
		}
	}
}

// The faults, and their end.
func freeze(m *member)     { m.frozen = true }
func stick(m *member)      { m.stuck = true }
func loseLeader(m *member) { m.leader = false }
func heal(m *member)       { m.frozen, m.stuck, m.leader, m.delay, m.refuse = false, false, true, 0, nil }

func slow(d time.Duration) func(*member) { return func(m *member) { m.delay = d } }

// slowCalls makes each call heavy work for a member that stays healthy.
func slowCalls(d time.Duration) func(*member) {
	return func(m *member) {
		m.refuse = func(_ string, probe bool) error {
			if !probe {
				time.Sleep(d)
			}
			return nil
		}
	}
}

// slowReads holds up probes and Gets, and no write or health check.
func slowReads(d time.Duration) func(*member) {
	return func(m *member) {
		m.refuse = func(method string, _ bool) error {
			if method == "Range" {
				time.Sleep(d)
			}
			return nil
		}
	}
}

func joinCluster(id uint64) func(*member) { return func(m *member) { m.cluster = id } }

func refuseProbes(err error) func(*member) {
	return func(m *member) {
		m.refuse = func(_ string, probe bool) error {
			if probe {
				return err
			}
			return nil
		}
	}
}

// refuseInTurn fails the first call of a method with one error, and all later ones with
// another, unless that is nil. Probes pass.
func refuseInTurn(method string, first, later error) func(*member) {
	var called atomic.Bool
	return func(m *member) {
		m.refuse = func(got string, probe bool) error {
			switch {
			case probe || got != method:
				return nil
			case called.Swap(true):
				return later
			default:
				return first
			}
		}
	}
}

func becomeLearner(m *member) {
	m.refuse = func(string, bool) error { return compat.ErrGRPCNotSupportedForLearner }
}

// A gatedConn passes nothing while its member is frozen or it is half-open.
type gatedConn struct {
	net.Conn
	r      *rig
	open   func() bool
	closed chan struct{}
	close  func()
}

func (r *rig) dial(ctx context.Context, name string) (net.Conn, error) {
	select {
	case <-r.used:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	r.mu.Lock()
	m := r.members[name]
	number, unreachable := m.dials, m.unreachable
	m.dials++
	r.mu.Unlock()
	if unreachable != nil {
		return nil, unreachable
	}
	conn, err := m.server.Dial(ctx, name)
	if err != nil {
		return nil, err
	}
	c := &gatedConn{Conn: conn, r: r, open: func() bool { return !m.frozen && number >= m.halfOpen }, closed: make(chan struct{})}
	c.close = sync.OnceFunc(func() { close(c.closed) })
	r.locked(func() { r.conns = append(r.conns, c) })
	return c, nil
}

// disconnect breaks all connections.
func (r *rig) disconnect() {
	var conns []net.Conn
	r.locked(func() { conns, r.conns = r.conns, nil })
	for _, c := range conns {
		_ = c.Close()
	}
}

func (c *gatedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if !c.r.await(c.closed, c.open) {
		return 0, net.ErrClosed
	}
	return n, err
}

func (c *gatedConn) Close() error {
	c.close()
	return c.Conn.Close()
}

func (r *rig) serve(name, method string, s grpc.ServerStream) error {
	ctx := s.Context()
	call := seenCall{name, path.Base(method), etcdtest.IsProbe(ctx)}
	r.mu.Lock()
	r.seen = append(r.seen, call)
	m := r.members[name]
	now, id := *m, uint64(name[0])
	if now.gateway {
		id += uint64(len(r.seen))
	}
	r.mu.Unlock()

	retry.Sleep(ctx, now.delay)
	if now.refuse != nil {
		if err := now.refuse(call.method, call.probe); err != nil {
			return err
		}
	}
	if r.auth && !call.probe && call.method != "Authenticate" {
		if got := metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC); !slices.Equal(got, []string{fmt.Sprint(now.cluster)}) {
			return rpctypes.ErrGRPCInvalidAuthToken
		}
	}
	switch call.method {
	case "Authenticate":
		return s.SendMsg(&pb.AuthenticateResponse{Header: &pb.ResponseHeader{ClusterId: now.cluster}, Token: fmt.Sprint(now.cluster)})
	case "Check":
		return s.SendMsg(&healthpb.HealthCheckResponse{})
	case "Range", "Put", "Txn":
		if !now.leader && len(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey)) > 0 {
			return rpctypes.ErrGRPCNoLeader
		}
		if !r.await(ctx.Done(), func() bool { return m.leader && !m.stuck }) {
			return ctx.Err()
		}
		if !now.leader && call.method != "Put" {
			return rpctypes.ErrGRPCLeaderChanged
		}
	}
	header, leader := &pb.ResponseHeader{ClusterId: now.cluster, MemberId: id, Revision: 1}, uint64(0)
	r.locked(func() { header.RaftTerm, leader = r.term, r.leader })
	if call.method == "Status" {
		return s.SendMsg(&pb.StatusResponse{Header: header, Leader: leader})
	}
	err := s.SendMsg(&pb.PutResponse{Header: header}) // every response starts with a header
	if call.method == "Watch" || call.method == "LeaseKeepAlive" {
		<-ctx.Done()
	}
	return err
}

// during returns the calls that members got while f ran.
func (r *rig) during(f func()) (calls []seenCall) {
	synctest.Wait()
	r.locked(func() { r.seen = nil })
	f()
	synctest.Wait()
	r.locked(func() { calls = slices.Clone(r.seen) })
	return calls
}

// tally returns, in order, the member of each probe or of each other call.
func tally(calls []seenCall, probes bool) (members string) {
	for _, call := range calls {
		if call.probe == probes {
			members += call.member
		}
	}
	return members
}

// An op is a call, which returns the header of its response.
type op func(context.Context, clientv3.KV) (*pb.ResponseHeader, error)

func get(ctx context.Context, kv clientv3.KV) (*pb.ResponseHeader, error) {
	resp, err := kv.Get(ctx, "key")
	return (*pb.RangeResponse)(resp).GetHeader(), err
}

func scan(ctx context.Context, kv clientv3.KV) (*pb.ResponseHeader, error) {
	resp, err := kv.Get(ctx, "key", clientv3.WithPrefix())
	return (*pb.RangeResponse)(resp).GetHeader(), err
}

func put(ctx context.Context, kv clientv3.KV) (*pb.ResponseHeader, error) {
	resp, err := kv.Put(ctx, "key", "value")
	return (*pb.PutResponse)(resp).GetHeader(), err
}

func readTxn(ctx context.Context, kv clientv3.KV) (*pb.ResponseHeader, error) {
	resp, err := kv.Txn(ctx).Then(clientv3.OpGet("key")).Commit()
	return (*pb.TxnResponse)(resp).GetHeader(), err
}

type result struct {
	member string
	took   time.Duration
	err    error
}

// start makes a call in the background, with no deadline if timeout is zero.
func (r *rig) start(ctx context.Context, call op, timeout time.Duration) <-chan result {
	r.use()
	done := make(chan result, 1)
	go func() {
		if timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, timeout)
			defer cancel()
		}
		began := time.Now()
		header, err := call(ctx, r.kv)
		done <- result{string(rune(header.GetMemberId())), time.Since(began), err}
	}()
	return done
}

func (r *rig) do(call op, timeout time.Duration) result {
	return <-r.start(r.t.Context(), call, timeout)
}

// load makes ten calls a second for d, each of which must succeed within half a
// second, and returns the members that answered.
func (r *rig) load(call op, d time.Duration) string {
	r.t.Helper()
	var used []string
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		res := r.do(call, 500*time.Millisecond)
		if res.err != nil {
			r.t.Fatal(res.err)
		}
		used = append(used, res.member)
	}
	slices.Sort(used)
	return strings.Join(slices.Compact(used), "")
}

func (r *rig) expectLoad(call op, d time.Duration, want string) {
	r.t.Helper()
	if got := r.load(call, d); got != want {
		r.t.Errorf("calls were answered by %q, want %q", got, want)
	}
}

// watch opens a stream on the named member, and returns what it is notified of
// and, last, the error that ends it.
func (r *rig) watch(ctx context.Context, name string) <-chan error {
	r.t.Helper()
	all := r.cli.Endpoints()
	r.cli.SetEndpoints(name)
	r.use()
	news := make(chan error, 100)
	s, err := r.c.NewAttempt(nil, stream.Request{Method: "/etcdserverpb.Watch/Watch", Notify: func(err error) { news <- err }}).Open(ctx)
	if err == nil {
		err = s.RecvMsg(new(pb.WatchResponse))
	}
	if err != nil {
		r.t.Fatal(err)
	}
	go func() { news <- s.RecvMsg(new(pb.WatchResponse)) }()
	synctest.Wait()
	r.cli.SetEndpoints(all...)
	time.Sleep(time.Second)
	return news
}

// expectNews requires the next news to come within this time. If want is nil,
// there must be none.
func (r *rig) expectNews(news <-chan error, within time.Duration, want error) {
	r.t.Helper()
	var got error
	select {
	case got = <-news:
	case <-time.After(within):
	}
	if !errors.Is(got, want) {
		r.t.Errorf("within %v the stream was told %v, want %v", within, got, want)
	}
}

// states returns what the named member has been reported as, in order.
func (r *rig) states(name string) (states []string) {
	synctest.Wait()
	r.locked(func() {
		for _, ep := range r.changes {
			if ep.Name == name {
				states = append(states, ep.Report.Label.String())
			}
		}
	})
	return states
}

func aMinute() { time.Sleep(time.Minute) }
