package transport

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
)

var (
	errAbandoned = status.Error(codes.Unavailable, "etcdx: the member has been unresponsive for 20 s, and the call has no deadline")
	// errStrayMember ends a call or a stream that has reached a member of another
	// cluster. A read is worth another attempt, which will go elsewhere.
	errStrayMember = status.Error(codes.Unavailable, "etcdx: the member is in another cluster")
)

// An invocation is one run of the unary interceptor. It makes the attempts, and acts on the
// balancer's advice meanwhile. What becomes of them is recorded in its call.
type invocation struct {
	arguments
	timer balancer.Timer
	// saved is the request as it was before the program's interceptors saw it, if there
	// can be any. It is kept encoded, which takes no allocation.
	saved []byte

	// The balancer's advice uses these, while the timer runs.
	cancel    context.CancelFunc // ends the attempt; nil for a write that has a deadline
	onCopy    func()             // nil unless this is itself a copy
	copier    *copier            // nil unless copies are being sent
	abandoned bool
}

// arguments are what an invocation was given, and what follows from that.
type arguments struct {
	c          *Client
	ctx        context.Context
	call       *balancer.Call
	method     string
	req, reply any
	cc         *grpc.ClientConn
	invoker    grpc.UnaryInvoker
	opts       []grpc.CallOption
	own        *ownCall // nil for a call of the program's
	route      balancer.Route
	began      time.Time
}

// newInvocation reuses an invocation, so that a call allocates neither it nor its timer.
func (c *Client) newInvocation() *invocation {
	if x, ok := c.invocations.Get().(*invocation); ok {
		return x
	}
	return &invocation{arguments: arguments{c: c}}
}

func (x *invocation) release() {
	c := x.c
	x.timer.Stop() // in case an interceptor has panicked
	x.stopCopies()
	x.call.Release()
	clear(x.saved) // it may hold a password
	x.arguments, x.cancel, x.abandoned = arguments{c: c}, nil, false
	c.invocations.Put(x)
}

// watched reports whether member health applies to the call.
func (x *invocation) watched() bool { return x.c.monitored && x.routed() }

// routed reports whether etcdx's picker chooses the call's connection.
func (x *invocation) routed() bool {
	return x.c.balanced && x.route.Only == nil && x.cc == x.c.conn.Load()
}

// attempt makes one attempt, and records whether it may have been applied.
func (x *invocation) attempt() (err error) {
	x.call.Steer(x.route, x.began)
	if x.routed() {
		err = x.sendWatched()
	} else {
		err = x.invoker(x.ctx, x.method, x.req, x.reply, x.cc, x.opts...)
		x.call.Delivered()
	}
	x.call.MaybeApplied = x.call.MaybeApplied || x.mayHaveApplied(err)
	return err
}

// sendWatched sends the request once, or more often if it is a read whose member falls behind.
func (x *invocation) sendWatched() error {
	ctx := x.ctx
	_, bounded := ctx.Deadline()
	if x.c.monitored && (x.route.Kind.Copied() || !bounded) {
		ctx, x.cancel = context.WithCancel(ctx)
		defer x.cancel()
	}
	if x.route.Kind.Copied() && x.c.mayIntercept() {
		x.saved = encode(x.saved[:0], x.req)
	}
	x.timer.Start(x.call, x)
	err := x.invoker(ctx, x.method, x.req, x.reply, x.cc, x.opts...)
	x.timer.Stop()
	winner := x.stopCopies()
	switch {
	case err == nil:
		return x.answered()
	case winner != nil:
		return winner.deliverTo(&x.arguments)
	default:
		return x.failed(err)
	}
}

// answered takes a reply, and turns it away if a stray gave it.
func (x *invocation) answered() error {
	h := headerOf(x.reply)
	admitted := health.Admits(x.c.pool.Cluster(), h.Cluster)
	x.call.Answered(h, admitted && takesQuorum(x.route, x.req))
	if !admitted {
		return errStrayMember
	}
	return nil
}

func (x *invocation) failed(err error) error {
	switch v := errclass.Inspect(err); {
	case x.abandoned && x.ctx.Err() == nil:
		return errAbandoned
	case x.call.ServerTimeout() && !pastDeadline(x.ctx):
		// The server's own limit on a proposal has passed. Return the error that etcd usually
		// gives for that, so that it is not taken for the caller's deadline.
		return rpctypes.ErrGRPCTimeout
	case v.ServerText() != "":
		x.call.Delivered()
	}
	return err
}

func headerOf(resp any) health.Header {
	if resp, ok := resp.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		return senderOf(resp.GetHeader())
	}
	return health.Header{}
}

func senderOf(h *pb.ResponseHeader) health.Header {
	return health.Header{Cluster: h.GetClusterId(), Member: h.GetMemberId(), Term: h.GetRaftTerm()}
}

// Abandon implements balancer.Owner.
func (x *invocation) Abandon() {
	if _, bounded := x.ctx.Deadline(); !bounded {
		x.abandoned = true
		x.cancel()
	}
}
