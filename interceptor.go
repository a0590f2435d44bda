package etcdx

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/pool"
)

// interceptUnary runs inside clientv3's retrying interceptor and outside the
// caller's chained ones, so it sees each of clientv3's attempts once.
func (c *client) interceptUnary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method == pb.Auth_Authenticate_FullMethodName {
		return c.interceptLogin(ctx, req, reply, cc, invoker, opts)
	}
	ctx, call := c.prepare(ctx, cc)
	picks := call.Picks()
	if err := invoker(ctx, method, req, reply, cc, opts...); err != nil {
		unsent := call.Blocked() && call.Picks() == picks
		return c.attemptFailed(ctx, err, unsent || mayRepeat(method, req))
	}
	call.Answered(takesLeader(method, req))
	return nil
}

// attemptFailed returns the error that has clientv3 do the right thing next.
func (c *client) attemptFailed(ctx context.Context, err error, repeatable bool) error {
	if failure, ok := ctx.Value(quietKey{}).(*error); ok && insideClientv3(ctx) && !c.needsLogin(err) {
		*failure = err
		return nil
	}
	switch {
	case spells(err, rpctypes.ErrGRPCNotSupportedForLearner):
		// clientv3 tries another member only on this code, and older servers send another.
		return rpctypes.ErrGRPCNotSupportedForLearner
	case !repeatable && wouldBeResent(ctx, err):
		return &unansweredError{err}
	default:
		return err
	}
}

// prepare returns the record of a call that is about to be attempted on cc.
func (c *client) prepare(ctx context.Context, cc *grpc.ClientConn) (context.Context, *pool.Call) {
	call := pool.CallOf(ctx)
	if call == nil {
		call = pool.NewCall(ctx, pool.Route{})
		ctx = call
	}
	call.Retry()
	if cc == c.conn.Load() && call.Only == nil && call.Avoid == nil {
		c.pool.Vet(ctx, cc)
	}
	return ctx, call
}

// takesLeader reports whether only a member that has a leader can serve req.
func takesLeader(method string, req any) bool {
	switch r := req.(type) {
	case *pb.RangeRequest:
		return !r.Serializable
	case *pb.TxnRequest:
		return !onlyReads(method, r)
	case *pb.PutRequest, *pb.DeleteRangeRequest, *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest:
		return true
	default:
		return false
	}
}

// mayRepeat reports whether clientv3 is right to resend req blindly: it only
// reads, or clientv3 repeats it by design.
func mayRepeat(method string, req any) bool {
	switch method {
	case pb.Lease_LeaseGrant_FullMethodName, pb.Lease_LeaseRevoke_FullMethodName,
		pb.Maintenance_Alarm_FullMethodName, pb.Maintenance_MoveLeader_FullMethodName:
		return true
	default:
		return onlyReads(method, req)
	}
}

// wouldBeResent reports whether clientv3 would answer err by sending the
// request again, whatever it is. It does that when an attempt is canceled or
// times out while the caller's context lives.
func wouldBeResent(ctx context.Context, err error) bool {
	if code := status.Code(err); code != codes.DeadlineExceeded && code != codes.Canceled {
		return false
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done() // the server noticed before the context's timer did
	}
	return ctx.Err() == nil && insideClientv3(ctx)
}

// insideClientv3 reports whether ctx has passed through clientv3's own
// interceptor, which a caller's grpc.WithUnaryInterceptor displaces.
func insideClientv3(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return len(md[rpctypes.MetadataClientAPIVersionKey]) > 0
}

// unansweredError hides a status from clientv3, so that it does not resend a
// write that may have been applied. It must not unwrap; finish opens it.
type unansweredError struct{ err error }

func (e *unansweredError) Error() string { return e.err.Error() }

// interceptStream tethers watch and keep-alive streams to their member's
// health. Working at this level reaches clientv3's own watcher and lessor too.
func (c *client) interceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if plan := loginPlanOf(ctx); plan != nil && !insideClientv3(ctx) {
		c.streamDisplaced.Store(true)
		if plan.stale {
			if err := c.provokeLogin(ctx, cc); err != nil {
				return nil, err
			}
		}
	}
	ctx, call := c.prepare(ctx, cc)
	s := &observedStream{ctx: ctx, call: call, release: func() {}}
	if cc == c.conn.Load() && (method == pb.Watch_Watch_FullMethodName || method == pb.Lease_LeaseKeepAlive_FullMethodName) {
		s.ctx, s.release = c.pool.Tether(ctx, call)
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
	ctx     context.Context
	call    *pool.Call
	release func()
}

// errMoved is plain Unavailable, on which clientv3 reopens a stream and resumes.
var errMoved = status.Error(codes.Unavailable, pool.ErrMoved.Error())

func (s *observedStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil {
		return s.ended(err)
	}
	switch resp := m.(type) {
	case *pb.WatchResponse:
		s.call.Answered(len(resp.Events) > 0)
	case *pb.LeaseKeepAliveResponse:
		s.call.Answered(true)
	default:
		s.call.Answered(false)
	}
	return nil
}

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
