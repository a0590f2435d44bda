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

// A request is one unary call, as an interceptor gets it.
type request struct {
	c          *Client
	ctx        context.Context
	call       *balancer.Call
	method     string
	req, reply any
	cc         *grpc.ClientConn
	invoker    grpc.UnaryInvoker
	opts       []grpc.CallOption
	route      balancer.Route
	began      time.Time
}

// An exchange sends a request, and acts on the balancer's advice meanwhile.
type exchange struct {
	request
	flight balancer.Flight
	// saved is the request as it was before the program's interceptors saw it, if there
	// can be any. It is kept encoded, which takes no allocation.
	saved []byte
	// race is set if this exchange sends one of another's copies.
	race *copies

	// The balancer uses these between the flight's Begin and End.
	cancel    context.CancelFunc // nil for a write that has a deadline
	copies    *copies
	abandoned bool
}

// newExchange reuses an exchange, so that a call allocates neither it nor its timer.
func (c *Client) newExchange() *exchange {
	if x, ok := c.exchanges.Get().(*exchange); ok {
		return x
	}
	return &exchange{request: request{c: c}}
}

func (x *exchange) release() {
	c := x.c
	x.flight.End() // in case an interceptor has panicked
	x.stopCopies()
	x.call.Release()
	clear(x.saved) // it may hold a password
	x.request, x.cancel, x.abandoned = request{c: c}, nil, false
	c.exchanges.Put(x)
}

// watched reports whether member health applies to the call.
func (r *request) watched() bool {
	return r.c.monitored && r.route.Only == nil && r.cc == r.c.conn.Load()
}

// attempt sends the request once, or more often if it is a read whose member falls behind.
func (x *exchange) attempt() error {
	x.call.Steer(x.route, x.began)
	if x.route.Only != nil || !x.c.balanced || x.cc != x.c.conn.Load() {
		err := x.invoker(x.ctx, x.method, x.req, x.reply, x.cc, x.opts...)
		x.call.Delivered()
		return err
	}

	ctx := x.ctx
	_, bounded := ctx.Deadline()
	if x.c.monitored && (x.route.Kind.Copied() || !bounded) {
		ctx, x.cancel = context.WithCancel(ctx)
		defer x.cancel()
	}
	if x.route.Kind.Copied() && x.c.mayIntercept() {
		x.saved = encode(x.saved[:0], x.req)
	}
	x.flight.Begin(x.call, x)
	err := x.invoker(ctx, x.method, x.req, x.reply, x.cc, x.opts...)
	x.flight.End()
	winner := x.stopCopies()
	switch {
	case err == nil:
		return x.answered()
	case winner != nil:
		return winner.deliverTo(&x.request)
	default:
		return x.failed(err)
	}
}

// answered takes a reply, and turns it away if a stray gave it.
func (x *exchange) answered() error {
	h := headerOf(x.reply)
	admitted := admits(x.c.pool.Cluster(), h.Cluster)
	x.call.Answered(h, admitted && takesQuorum(x.route, x.req))
	if !admitted {
		return errStrayMember
	}
	return nil
}

// admits reports whether a response from this cluster is for a client of own. Either
// may be zero, which is unknown: grpc-proxy leaves it out of some responses.
func admits(own, cluster uint64) bool { return own == 0 || cluster == 0 || cluster == own }

func (x *exchange) failed(err error) error {
	switch v := errclass.Inspect(err); {
	case x.abandoned && x.ctx.Err() == nil:
		return errAbandoned
	case x.flight.ServerTimeout() && !pastDeadline(x.ctx):
		// This is the server's own limit on a proposal, which it usually words so.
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
func (x *exchange) Abandon() {
	if _, bounded := x.ctx.Deadline(); !bounded {
		x.abandoned = true
		x.cancel()
	}
}
