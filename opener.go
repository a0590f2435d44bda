package etcdx

import (
	"context"
	"path"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/pool"
	"github.com/etcdx/etcdx/internal/stream"
)

// opener is the client's stream.Opener.
type opener struct {
	c      *client
	budget stream.Budget
}

type attempt struct {
	c      *client
	req    stream.Request
	avoid  *pool.Member
	call   atomic.Pointer[pool.Call]
	worked atomic.Pointer[time.Time]

	mu      sync.Mutex
	opened  time.Time
	stale   bool
	backoff stream.Backoff
}

func (o *opener) NewAttempt(prev stream.Attempt, req stream.Request) stream.Attempt {
	a := &attempt{c: o.c, req: req}
	if prev, ok := prev.(*attempt); ok {
		prev.mu.Lock()
		defer prev.mu.Unlock()
		a.backoff, a.stale = prev.backoff, prev.stale
		if call := prev.call.Load(); call != nil && !a.stale {
			a.avoid = call.Member()
		}
	}
	return a
}

func (o *opener) AllowHedge() bool        { return o.budget.Take(time.Now()) }
func (o *opener) Cluster() stream.Cluster { return stream.Cluster{} }

func (o *opener) Report(_ stream.Attempt, e event.Event) {
	o.c.logger().Info("etcdx: stream event", zap.Int("kind", int(e.Kind)), zap.Error(e.Err))
}

func (a *attempt) Open(ctx context.Context) (grpc.ClientStream, error) {
	plan := &loginPlan{reuse: true, stale: a.stale, observe: a.req.Notify}
	call := pool.NewCall(withLoginPlan(ctx, plan), pool.Route{Avoid: a.avoid, NeedsLeader: requiresLeader(ctx)})
	a.call.Store(call)
	desc := &grpc.StreamDesc{StreamName: path.Base(a.req.Method), ClientStreams: true, ServerStreams: true}
	s, err := a.c.conn.Load().NewStream(call, desc, a.req.Method, compat.CallOptions(a.c.cli.Load())...)
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.opened = time.Now()
	return &attemptStream{s, a}, nil
}

type attemptStream struct {
	grpc.ClientStream
	a *attempt
}

func (s *attemptStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if err == nil && s.a.worked.Load() == nil {
		s.a.worked.Store(new(time.Now()))
	}
	return err
}

func (a *attempt) Waiting() bool {
	call := a.call.Load()
	return call != nil && call.Blocked()
}

func (a *attempt) Decide(err error) (stream.Action, time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stale = a.c.needsLogin(err); a.stale {
		a.c.token.forget(a.opened)
	}
	var workedFor time.Duration
	if since := a.worked.Load(); since != nil {
		workedFor = time.Since(*since)
	}
	return stream.ActionFor(err, a.stale), a.backoff.Next(err, workedFor, a.req.MaxBackoff)
}

func (a *attempt) OrdersProgress(ctx context.Context, memberID uint64) (orders, known bool) {
	member := a.call.Load().Member()
	var resp *pb.StatusResponse
	err := quietly(pool.NewCall(ctx, pool.Route{Only: member}), func(ctx context.Context) (err error) {
		resp, err = pb.NewMaintenanceClient(a.c.conn.Load()).Status(ctx, &pb.StatusRequest{})
		return err
	})
	if err != nil {
		return true, member != nil && errclass.Is(err, rpctypes.ErrPermissionDenied)
	}
	return ordersProgress(resp.Version), resp.GetHeader().GetMemberId() == memberID
}
