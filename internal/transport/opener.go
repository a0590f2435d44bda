package transport

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/login"
	"github.com/etcdx/etcdx/internal/stream"
)

// A streamAttempt implements stream.Attempt.
type streamAttempt struct {
	c       *Client
	route   balancer.Route
	ticket  *login.Ticket
	req     stream.Request
	cluster atomic.Uint64 // in which this attempt or an earlier one got a response, or zero

	// These are nil until Open.
	call   atomic.Pointer[balancer.Call]
	cancel context.CancelCauseFunc

	mu     sync.Mutex
	action stream.Action // the latest that Failed has returned; Retry before that
}

// NewAttempt implements stream.Opener.
func (c *Client) NewAttempt(prev stream.Attempt, req stream.Request) stream.Attempt {
	a := &streamAttempt{c: c, route: balancer.Route{Kind: kindOf(req.Method, nil)}, req: req}
	policy := &login.Policy{Notify: req.Notify}
	if prev, ok := prev.(*streamAttempt); ok {
		prev.mu.Lock()
		defer prev.mu.Unlock()
		if prev.action != stream.Login { // a refused token is no reason to avoid the member
			a.route.Avoid = cmp.Or(prev.conn(), prev.route.Avoid)
		}
		stillAwaitsLeader := prev.route.AwaitLeader && prev.Waiting()
		a.route.AwaitLeader = prev.action == stream.NoLeader || stillAwaitsLeader
		a.cluster.Store(prev.cluster.Load())
		policy.AwaitLeader, policy.Extra = a.route.AwaitLeader, prev.ticket.AwaitsToken()
	}
	a.route.Stream, a.ticket = a, c.logins.NewTicket(policy)
	return a
}

// AllowHedge implements stream.Opener.
func (c *Client) AllowHedge() bool { return c.hedges.Take(time.Now()) }

// Report implements stream.Opener.
func (c *Client) Report(a stream.Attempt, kind event.Kind, err error) {
	endpoint, method := Describe(a)
	c.front.Publish(kind, endpoint, method, err)
}

// Describe returns what an event says of a stream. Both are empty if a is nil.
func Describe(a stream.Attempt) (endpoint, method string) {
	if a, ok := a.(*streamAttempt); ok {
		return endpointOf(a.conn()), a.req.Method
	}
	return "", ""
}

func (a *streamAttempt) conn() *balancer.Conn {
	if call := a.call.Load(); call != nil {
		return call.Conn()
	}
	return nil
}

func (a *streamAttempt) Open(ctx context.Context) (grpc.ClientStream, error) {
	if err := a.checkCluster(); err != nil {
		return nil, err
	}
	ctx, a.cancel = context.WithCancelCause(ctx)
	call := balancer.NewCall(ctx)
	a.call.Store(call)
	s, err := a.ticket.Open(call, a.req.Method, &ownStream{route: a.route})
	if err == nil {
		err = a.checkCluster() // it may have changed during the wait for a connection
	}
	if err != nil {
		a.cancel(nil)
		return nil, a.c.withoutSecrets(err)
	}
	return &clusterStream{s, a, ctx}, nil
}

// checkCluster fails if the client has left the attempt's cluster.
func (a *streamAttempt) checkCluster() error {
	if own, current := a.cluster.Load(), a.c.pool.Cluster(); !health.Admits(current, own) {
		return errLeftCluster(own, current)
	}
	return nil
}

// A clusterStream lets through only responses from its attempt's cluster.
type clusterStream struct {
	grpc.ClientStream
	a   *streamAttempt
	ctx context.Context
}

func (s *clusterStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil {
		if why := context.Cause(s.ctx); errors.Is(why, errclass.ErrClusterChanged) {
			return why
		}
		return s.a.c.withoutSecrets(err)
	}
	if err := s.a.admit(headerOf(m).Cluster); err != nil {
		s.a.cancel(err)
		return err
	}
	return nil
}

// admit checks the cluster ID of a response. The first one ties the attempt to its cluster.
func (a *streamAttempt) admit(id uint64) error {
	current := a.c.pool.Cluster()
	own := cmp.Or(a.cluster.Load(), current, id)
	switch {
	case health.Admits(own, id):
		a.cluster.CompareAndSwap(0, own)
		return a.checkCluster()
	case own != current:
		return errLeftCluster(own, id)
	default:
		return errStrayMember
	}
}

func (a *streamAttempt) Waiting() bool {
	call := a.call.Load()
	return call != nil && call.Blocked()
}

func (a *streamAttempt) Receiving() bool { return a.conn().Receiving() }

func (a *streamAttempt) Version() string {
	if conn := a.conn(); conn != nil {
		return conn.Version()
	}
	return ""
}

func (a *streamAttempt) Failed(err error) stream.Action {
	action := a.ticket.ActionFor(err)
	if call := a.call.Load(); action == stream.NoLeader && call != nil {
		call.Doubt()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.action = action
	return action
}

func (a *streamAttempt) Call(ctx context.Context, method string, req, reply any) (err error) {
	logins := a.c.logins
	for range 2 { // the second time with a new token
		if err := logins.EnsureFresh(ctx); err != nil {
			return err
		}
		sent := logins.Token()
		err = a.c.invoke(balancer.NewInternalCall(ctx), balancer.Route{Only: a.conn()}, method, req, reply)
		if !sent.IsSet() || !logins.NeedsLogin(err) {
			break
		}
		logins.Expire(sent.Serial())
	}
	return err
}

// Move implements balancer.Movable.
func (a *streamAttempt) Move(_ time.Duration, silent bool) {
	if silent {
		a.req.Notify(stream.ErrSilent)
	} else {
		a.req.Notify(stream.ErrMove)
	}
}

// ClusterChosen implements balancer.Movable.
func (a *streamAttempt) ClusterChosen() {
	if err := a.checkCluster(); err != nil {
		a.cancel(err)
	}
}
