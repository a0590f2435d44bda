package transport

import (
	"cmp"
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// resendFor is how long a write that raft drops unread is sent again. A
	// leadership transfer is given up after one election timeout.
	resendFor = 3 * time.Second
	// maxResendBackoff is the longest wait before a call is sent again.
	maxResendBackoff = 500 * time.Millisecond
	// defaultReadAttempts is clientv3's default for MaxUnaryRetries.
	defaultReadAttempts = 100
)

// An ownCall is the option on a call of etcdx's own. A call that an interceptor
// makes with the same context does not inherit an option, as it would a value.
type ownCall struct {
	grpc.EmptyCallOption
	route balancer.Route
	// err is the call's failure. It goes round clientv3's interceptor, which would
	// log it and try again.
	err error
}

func findOption[T grpc.CallOption](opts []grpc.CallOption) (found T) {
	for _, opt := range opts {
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
	x := exchanges.Get().(*exchange)
	x.request = request{c: c, method: method, req: req, reply: reply, cc: cc, invoker: invoker, opts: opts}
	x.ctx, x.call = balancer.Claim(ctx)
	defer x.release()

	own := findOption[*ownCall](opts)
	if own != nil {
		x.route = own.route
	} else {
		x.route.Kind = kindOf(method, req)
	}
	picks := x.call.Picks()
	if x.call.AwaitsLogin && method != compat.MethodAuthenticate {
		c.tokens.yield() // clientv3 has logged in, and not through etcdx
	}
	err := c.withoutSecrets(x.run()) // clientv3 logs it
	if method == compat.MethodAuthenticate {
		c.keepToken(req, reply, err, own != nil)
	}
	x.call.AwaitsLogin = err != nil && own == nil && errclass.Of(err) == errclass.StaleToken && compat.InsideInterceptor(ctx)
	switch {
	case err == nil:
		return nil
	case own != nil && compat.InsideInterceptor(ctx):
		own.err = err
		return nil
	default:
		return forClientv3(ctx, method, req, err, !x.call.Blocked() || x.call.Picks() > picks)
	}
}

// run makes the attempts that etcdx itself adds to one of clientv3's.
func (x *exchange) run() error {
	var r resender
	for {
		err := x.attempt()
		if err == nil || !x.watched() || x.ctx.Err() != nil || !r.again(x, err) {
			return err
		}
		x.reportRetry(x.call.Conn(), err)
		if !stream.Sleep(x.ctx, r.backoff.Next(err, 0, maxResendBackoff)) {
			return status.FromContextError(x.ctx.Err()).Err()
		}
	}
}

// A resender decides whether a call that has failed is sent again.
type resender struct {
	backoff  stream.Backoff
	attempts uint
	giveUp   time.Time
}

func (r *resender) again(x *exchange, err error) bool {
	noLeader := errclass.Is(err, rpctypes.ErrNoLeader)
	switch {
	case noLeader && stream.RequiresLeader(x.ctx), x.abandoned:
		return false
	case x.route.Kind == balancer.Write && noLeader && x.call.AddedLeader():
		x.call.Refused()
		return true
	case x.route.Kind == balancer.Write && errclass.ProposalDropped(err):
		if r.giveUp.IsZero() {
			r.giveUp = time.Now().Add(resendFor)
		}
		x.call.Refused()
		return time.Now().Before(r.giveUp)
	case x.route.Kind == balancer.Read && x.method == compat.MethodTxn:
		// clientv3 repeats a Get, but takes every Txn for a write.
		r.attempts++
		return memberFailed(err) && r.attempts < cmp.Or(x.c.cfg.MaxUnaryRetries, defaultReadAttempts)
	default:
		return false
	}
}

// memberFailed reports whether err is about the member, so that another one, or
// the same one later, may answer.
func memberFailed(err error) bool {
	v := errclass.Inspect(err)
	return (v.Class == errclass.Unavailable || v.Class == errclass.LeaderChange) && !v.Expired
}

// forClientv3 returns the error that has clientv3 do the right thing next.
func forClientv3(ctx context.Context, method string, req any, err error, sent bool) error {
	switch {
	case errclass.Is(err, compat.ErrGRPCNotSupportedForLearner):
		// clientv3 tries another member only on this code, and older servers send another.
		return compat.ErrGRPCNotSupportedForLearner
	case !sent || mayRepeat(method, req) || !compat.Resends(method, status.Code(err)) || !errclass.Inspect(err).MaybeApplied():
		return err
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done() // the server noticed before the context's timer did
	}
	switch {
	case ctx.Err() != nil || !compat.InsideInterceptor(ctx):
		return err
	case status.Code(err) == codes.Unavailable:
		return &unansweredError{rpctypes.Error(err)}
	default:
		return &unansweredError{err}
	}
}

// unansweredError hides a status from clientv3, so that it does not resend a
// write that may have been applied. It must not unwrap; Finish opens it.
type unansweredError struct{ err error }

func (e *unansweredError) Error() string { return e.err.Error() }
