package etcdx

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/pool"
)

// interceptStream tethers watch and keep-alive streams to their member's
// health. Working at this level reaches clientv3's own watcher and lessor too.
func (c *client) interceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	plan := loginPlanOf(ctx)
	if plan != nil && !insideClientv3(ctx) {
		c.streamDisplaced.Store(true)
		if plan.stale {
			if err := c.provokeLogin(ctx, cc); err != nil {
				return nil, err
			}
		}
	}
	ctx, call := c.prepare(ctx, cc)
	s := &observedStream{c: c, ctx: ctx, call: call, release: func() {}}
	if cc == c.conn.Load() && (method == pb.Watch_Watch_FullMethodName || method == pb.Lease_LeaseKeepAlive_FullMethodName) {
		s.ctx, s.release = c.pool.Tether(ctx, call)
		s.justLoggedIn = c.healthInterval > 0 && plan == nil
	}
	var err error
	if s.ClientStream, err = streamer(s.ctx, desc, cc, method, opts...); err != nil {
		return nil, s.ended(err)
	}
	return s, nil
}

// observedStream counts replies as signs of its member's health, and explains
// its own end if the pool brought that about.
type observedStream struct {
	grpc.ClientStream
	c       *client
	ctx     context.Context
	call    *pool.Call
	release func()
	// justLoggedIn is set until the first response, on a stream of clientv3's own.
	justLoggedIn bool
}

// These are plain Unavailable, on which clientv3 reopens a stream and resumes.
var (
	errMoved       = status.Error(codes.Unavailable, pool.ErrMoved.Error())
	errTokenTooNew = status.Error(codes.Unavailable, "etcdx: the member does not know the new token yet")
)

func (s *observedStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil {
		return s.ended(err)
	}
	switch resp := m.(type) {
	case *pb.WatchResponse:
		s.call.Answered(len(resp.Events) > 0)
		first := s.justLoggedIn
		s.justLoggedIn = false
		if first && s.c.tokenCameTooSoon(resp) {
			s.release()
			return errTokenTooNew
		}
	case *pb.LeaseKeepAliveResponse:
		s.call.Answered(true)
	default:
		s.call.Answered(false)
	}
	return nil
}

// tokenCameTooSoon reports whether the first response on a stream is worth
// another stream. A member can refuse a token that another has only just issued,
// which would end a watch of clientv3's that was moved to save it.
func (c *client) tokenCameTooSoon(first *pb.WatchResponse) bool {
	if first.Canceled {
		refusal := errors.New(first.CancelReason)
		if errclass.Is(refusal, rpctypes.ErrInvalidAuthToken) && c.needsLogin(refusal) && c.freshRefusals.Add(1) <= maxFreshRefusals {
			return true
		}
	}
	c.freshRefusals.Store(0)
	return false
}

const maxFreshRefusals = 3

func (s *observedStream) ended(err error) error {
	s.release()
	switch why := context.Cause(s.ctx); {
	case errors.Is(err, io.EOF):
		return err
	case errors.Is(why, pool.ErrMoved):
		return errMoved
	case errors.Is(why, pool.ErrLeaderless):
		return rpctypes.ErrGRPCNoLeader
	default:
		return err
	}
}
