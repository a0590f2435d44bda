package transport

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// An ownCall is the option on a call of etcdx's own. It is an option and not a context value, so
// that a call which an interceptor makes with the same context does not inherit it.
type ownCall struct {
	grpc.EmptyCallOption
	route balancer.Route
	// err is the call's failure. It is passed back here and not returned, because clientv3's
	// interceptor would log a returned error and try again.
	err error
}

func findOption[T grpc.CallOption](opts []grpc.CallOption) (found T) {
	for _, opt := range slices.Backward(opts) { // as in gRPC, the last one counts
		if opt, ok := opt.(T); ok {
			return opt
		}
	}
	return found
}

// invoke makes a call of etcdx's own, which may fail in the normal course of things.
func (c *Client) invoke(ctx context.Context, route balancer.Route, method string, req, reply any, opts ...grpc.CallOption) error {
	own := &ownCall{route: route}
	if err := c.conn.Load().Invoke(ctx, method, req, reply, append(opts, own)...); err != nil {
		return err
	}
	return own.err
}

// interceptUnary runs inside clientv3's retrying interceptor and outside the
// caller's chained ones, so it sees each of clientv3's attempts once.
func (c *Client) interceptUnary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if c.conn.Load() == nil { // the only call in clientv3.New is its login
		c.setConn(cc)
		return c.firstLogin(ctx)
	}
	x := c.newInvocation()
	defer x.release()
	x.method, x.req, x.reply, x.cc, x.invoker, x.opts = method, req, reply, cc, invoker, opts
	x.begin(ctx)
	token := c.logins.Token().Serial()
	if err := x.run(); err != nil {
		return x.conclude(err, token)
	}
	return nil
}

// begin gives x its record and its route.
func (x *invocation) begin(ctx context.Context) {
	x.ctx, x.call = balancer.Claim(ctx)
	x.began = time.Now()
	if x.own = findOption[*ownCall](x.opts); x.own != nil {
		x.route = x.own.route
	} else {
		x.route = routeOf(x.method, x.req)
		x.c.logins.CheckRefreshed(x.call)
	}
	carriesToken := x.c.logins.Token().IsSet() && !x.route.Anonymous
	x.route.Identified = carriesToken || !x.route.Kind.Copied()
}

// conclude returns the error for clientv3. token is the one that the client had when x began.
func (x *invocation) conclude(err error, token uint32) error {
	err = x.c.withoutSecrets(err) // clientv3 logs it
	if x.own != nil && compat.InsideInterceptor(x.ctx) {
		x.own.err = err
		return nil
	}
	if x.c.logins.NeedsLogin(err) {
		x.call.RefusedToken = token
	}
	return forClientv3(x.ctx, x.method, x.req, err, x.call.MaybeApplied)
}

// forClientv3 returns err in the form that makes clientv3 retry only when it should. It hides
// the status if a retry would be pointless, or could apply a write twice.
func forClientv3(ctx context.Context, method string, req any, err error, maybeApplied bool) error {
	if errclass.Is(err, compat.ErrGRPCNotSupportedForLearner) {
		// clientv3 tries another member only on this code, and older servers send another.
		return compat.ErrGRPCNotSupportedForLearner
	}
	pointless := errclass.Of(err) == errclass.Closed
	harmful := maybeApplied && !mayRepeat(method, req) && compat.Resends(method, status.Code(err))
	if !pointless && !harmful {
		return err
	}
	if pastDeadline(ctx) {
		<-ctx.Done() // the server noticed before the context's timer did
	}
	switch {
	case ctx.Err() != nil || !compat.InsideInterceptor(ctx):
		return err
	case status.Code(err) == codes.Unavailable:
		return &finalError{rpctypes.Error(err)}
	default:
		return &finalError{err}
	}
}

// finalError hides a status from clientv3, so that it does not send the call again.
// It must not unwrap; Finish opens it.
type finalError struct{ err error }

func (e *finalError) Error() string { return e.err.Error() }

func pastDeadline(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}
