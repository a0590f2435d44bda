package transport

import (
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

// errStrayMember ends a read or a stream that has reached a member of another
// cluster. It is worth another attempt, which will go elsewhere.
var errStrayMember = status.Error(codes.Unavailable, "etcdx: the member is in another cluster")

// An attempt implements stream.Attempt.
type attempt struct {
	grpc.EmptyCallOption // by which the stream interceptor finds it

	c       *Client
	req     stream.Request
	route   balancer.Route
	cluster atomic.Uint64 // in which this attempt or an earlier one got a response
	// internal is set for a stream that etcdx opens for itself.
	internal bool

	// These are set by Open.
	call        atomic.Pointer[balancer.Call]
	cancel      context.CancelCauseFunc
	needsLeader bool
	loggedIn    atomic.Bool
	token       atomic.Pointer[token]
	worked      atomic.Bool // a response has come

	mu     sync.Mutex
	action stream.Action // the latest that was decided on
}

// attemptKey finds the attempt in the login that clientv3 makes for its stream.
// clientv3 passes nothing but the context there.
type attemptKey struct{}

// NewAttempt implements stream.Opener.
func (c *Client) NewAttempt(prev stream.Attempt, req stream.Request) stream.Attempt {
	a := &attempt{c: c, req: req, route: balancer.Route{Kind: balancer.NewStream}}
	if prev, ok := prev.(*attempt); ok {
		prev.mu.Lock()
		defer prev.mu.Unlock()
		if prev.action != stream.Login { // which is no fault of the member
			a.route.Avoid = cmp.Or(prev.conn(), prev.route.Avoid)
		}
		a.route.AwaitLeader = prev.action == stream.NoLeader || prev.route.AwaitLeader && prev.Waiting()
		a.cluster.Store(prev.cluster.Load())
	}
	return a
}

// AllowHedge implements stream.Opener.
func (c *Client) AllowHedge() bool { return c.hedges.Take(time.Now()) }

// Cluster implements stream.Opener.
func (c *Client) Cluster() stream.Cluster {
	id := c.pool.Cluster()
	if r := c.reading.Load(); r != nil && r.ID == id {
		return *r
	}
	return stream.Cluster{ID: id}
}

// Report implements stream.Opener.
func (c *Client) Report(a stream.Attempt, e event.Event) {
	if a, ok := a.(*attempt); ok {
		e.Endpoint, e.Method = c.endpointOf(a.conn()), a.req.Method
	}
	c.report(e)
}

func (a *attempt) conn() *balancer.Conn {
	if call := a.call.Load(); call != nil {
		return call.Conn()
	}
	return nil
}

func (a *attempt) Open(ctx context.Context) (grpc.ClientStream, error) {
	if err := a.checkCluster(); err != nil {
		return nil, err
	}
	a.needsLeader = stream.RequiresLeader(ctx)
	ctx, a.cancel = context.WithCancelCause(context.WithValue(ctx, attemptKey{}, a))
	call := &balancer.Call{Context: ctx, Internal: a.internal}
	a.call.Store(call)
	desc := &grpc.StreamDesc{StreamName: path.Base(a.req.Method), ClientStreams: true, ServerStreams: true}
	s, err := a.c.conn.Load().NewStream(call, desc, a.req.Method, append(slices.Clip(compat.CallOptions(a.c.cli.Load())), a)...)
	if err == nil {
		err = a.checkCluster() // it may have changed during the wait for a connection
	}
	if err != nil {
		a.cancel(nil)
		return nil, a.c.withoutSecrets(err)
	}
	a.c.tokens.suspect.Store(true) // until the first response
	return &clusterStream{s, a, ctx}, nil
}

// checkCluster fails if the client has left the attempt's cluster.
func (a *attempt) checkCluster() error {
	if own, current := a.cluster.Load(), a.c.pool.Cluster(); own != 0 && current != 0 && own != current {
		return errLeftCluster(own, current)
	}
	return nil
}

// A clusterStream lets through only responses from its attempt's cluster.
type clusterStream struct {
	grpc.ClientStream
	a   *attempt
	ctx context.Context
}

func (s *clusterStream) RecvMsg(m any) error {
	a := s.a
	if err := s.ClientStream.RecvMsg(m); err != nil {
		if why := context.Cause(s.ctx); errors.Is(why, errclass.ErrClusterChanged) {
			return why
		}
		return a.c.withoutSecrets(err)
	}
	if err := a.admit(clusterIn(m)); err != nil {
		a.cancel(err)
		return err
	}
	if !a.worked.Load() {
		a.worked.Store(true)
		a.c.tokens.suspect.Store(false)
	}
	return nil
}

// admit checks the cluster ID of a response, which grpc-proxy may leave zero.
func (a *attempt) admit(id uint64) error {
	own, current := a.cluster.Load(), a.c.pool.Cluster()
	switch {
	case own == 0 && (id == 0 || current == 0 || id == current):
		a.cluster.Store(cmp.Or(id, current))
		return a.checkCluster()
	case id == 0 || id == own:
		return nil
	case own != 0 && own != current:
		return errLeftCluster(own, id)
	default:
		return errStrayMember
	}
}

func (a *attempt) Waiting() bool {
	call := a.call.Load()
	return call != nil && call.Blocked()
}

func (a *attempt) Receiving() bool { return a.conn().Receiving() }

func (a *attempt) NeedsLogin(err error) bool { return a.c.needsLogin(err) }

func (a *attempt) Failed(action stream.Action) {
	if action == stream.Login {
		a.c.tokens.expire(a.token.Load())
	}
	if call := a.call.Load(); action == stream.NoLeader && call != nil {
		call.Doubt()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.action = action
}

// claimLogin reports whether the attempt's login is still to be made.
func (a *attempt) claimLogin() bool { return !a.loggedIn.Swap(true) }

func (a *attempt) login(name, password string) login {
	return login{name: name, password: password, reuse: true, notify: a.req.Notify, maxBackoff: a.req.MaxBackoff, awaitLeader: a.route.AwaitLeader}
}

func (a *attempt) notify(err error) {
	if a.req.Notify != nil {
		a.req.Notify(err)
	}
}

// Move implements balancer.Stream.
func (a *attempt) Move(time.Duration) { a.notify(stream.ErrMove) }

// NoLeader implements balancer.Stream.
func (a *attempt) NoLeader() {
	if a.needsLeader {
		a.notify(rpctypes.ErrGRPCNoLeader)
	}
}

// ClusterChosen implements balancer.Stream.
func (a *attempt) ClusterChosen() {
	if err := a.checkCluster(); err != nil {
		a.cancel(err)
	}
}

func (a *attempt) Call(ctx context.Context, method string, req, reply any) error {
	return a.c.invoke(balancer.NewInternalCall(ctx), balancer.Route{Only: a.conn()}, method, req, reply)
}
