package etcdx

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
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
	case errclass.Is(err, rpctypes.ErrGRPCNotSupportedForLearner):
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
		return !errclass.ReadOnly(method, r)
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
		return errclass.ReadOnly(method, req)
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
