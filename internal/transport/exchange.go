package transport

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

// maxHedges bounds the copies of one read.
const maxHedges = 2

var (
	errAbandoned = status.Error(codes.Unavailable, "etcdx: the member has been unresponsive for 20 s, and the call has no deadline")
	errReadMoved = errors.New("etcdx: the member is late, so the read was also sent to another")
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
	hedges     int // how many copies were sent before this one
}

// An exchange sends a request, and acts on the monitor's advice meanwhile.
type exchange struct {
	request
	flight   balancer.Flight
	canceler canceler

	// The monitor uses these between Begin and End.
	cancel    context.CancelFunc // nil for a write that has a deadline
	hedge     *hedge
	abandoned bool
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

func (x *exchange) release() {
	x.call.Release()
	x.request, x.cancel, x.hedge, x.abandoned = request{}, nil, nil, false
	exchanges.Put(x)
}

// watched reports whether member health applies to the call.
func (r *request) watched() bool {
	return r.c.monitored && r.route.Only == nil && r.cc == r.c.conn.Load()
}

// attempt sends the request once, or more often if it is a read that moves.
func (x *exchange) attempt() error {
	x.call.Steer(x.route)
	if x.route.Only != nil || !x.c.balanced || x.cc != x.c.conn.Load() {
		err := x.invoker(x.ctx, x.method, x.req, x.reply, x.cc, x.opts...)
		x.call.Answered(0, false)
		return err
	}

	ctx := x.ctx
	_, bounded := ctx.Deadline()
	switch {
	case !x.c.monitored || bounded && !x.reads(): // nothing would cancel it
	case len(x.c.cfg.DialOptions) == 0:
		ctx = x.canceler.begin(ctx)
		x.cancel = x.canceler.cancel
		defer x.canceler.end()
	default:
		ctx, x.cancel = context.WithCancel(ctx)
		defer x.cancel()
	}
	if err := x.invokeWatched(ctx); err != nil || x.hedge != nil {
		return x.settle(err)
	}
	return x.answered()
}

// answered takes a reply, and turns it away if a stray gave it to a read.
func (x *exchange) answered() error {
	cluster := clusterIn(x.reply)
	x.call.Answered(cluster, takesQuorum(x.route.Kind, x.req))
	if own := x.c.pool.Cluster(); cluster == own || cluster == 0 || own == 0 || !x.reads() || len(x.c.endpoints()) == 1 {
		return nil
	}
	return errStrayMember
}

func (r *request) reads() bool {
	return r.route.Kind == balancer.Read || r.route.Kind == balancer.LightRead
}

func (x *exchange) invokeWatched(ctx context.Context) error {
	x.c.pool.Begin(&x.flight, x.call, x)
	defer x.c.pool.End(&x.flight) // also if an interceptor panics
	return x.invoker(ctx, x.method, x.req, x.reply, x.cc, x.opts...)
}

// settle returns the result of an attempt that has failed, or has had a hedge.
func (x *exchange) settle(err error) error {
	if h := x.hedge; h != nil {
		x.hedge = nil
		h.cancel()
		<-h.done
		if err != nil && h.answered {
			reflect.ValueOf(x.reply).Elem().Set(reflect.ValueOf(h.reply).Elem())
			return h.err
		}
	}
	if ctxErr := x.ctx.Err(); ctxErr != nil && status.Code(err) == codes.Canceled && errclass.Of(err) == errclass.Canceled {
		err = status.FromContextError(ctxErr).Err() // a canceler hides a deadline
	}
	switch v := errclass.Inspect(err); {
	case err == nil:
		return x.answered()
	case v.ServerText() != "" && v.Class != errclass.LeaderChange:
		x.call.Answered(0, false)
	case v.Class == errclass.LeaderChange:
		x.call.Doubt()
	case x.abandoned && x.ctx.Err() == nil:
		return errAbandoned
	case v.Expired:
		x.c.tokens.suspect.Store(true)
	}
	if x.flight.ServerTimeout() && !pastDeadline(x.ctx) {
		// This is the server's own limit on a proposal, which it usually words so.
		return rpctypes.ErrGRPCTimeout
	}
	return err
}

// clusterIn returns the cluster ID in a response's header, or zero.
func clusterIn(resp any) uint64 {
	if resp, ok := resp.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		return resp.GetHeader().GetClusterId()
	}
	return 0
}

func pastDeadline(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}

// Abandon implements balancer.Handler.
func (x *exchange) Abandon() {
	if _, bounded := x.ctx.Deadline(); !bounded && x.cancel != nil {
		x.abandoned = true
		x.cancel()
	}
}

// A hedge is a second copy of a read. The first goes on, and whichever is answered
// first is used.
type hedge struct {
	cancel context.CancelFunc
	done   chan struct{}
	// These are set when done is closed.
	answered bool
	reply    any
	err      error
}

// Move implements balancer.Handler.
func (x *exchange) Move(from *balancer.Conn) {
	if x.cancel == nil || x.hedges == maxHedges || reflect.TypeOf(x.reply).Kind() != reflect.Pointer {
		return
	}
	second := &exchange{request: x.request}
	second.hedges++
	second.route.Avoid = from
	second.reply = reflect.New(reflect.TypeOf(x.reply).Elem()).Interface()
	// These options are written to when a call ends, so only one copy may have them.
	second.opts = slices.DeleteFunc(slices.Clone(x.opts), func(opt grpc.CallOption) bool {
		switch opt.(type) {
		case grpc.PeerCallOption, grpc.HeaderCallOption, grpc.TrailerCallOption:
			return true
		default:
			return false
		}
	})

	ctx, cancel := context.WithCancel(x.ctx)
	second.ctx, second.call = balancer.Claim(&balancer.Call{Context: ctx, Internal: x.call.Internal})
	h, cancelFirst := &hedge{cancel: cancel, done: make(chan struct{}), reply: second.reply}, x.cancel
	x.hedge = h
	go func() {
		defer close(h.done)
		second.reportRetry(from, errReadMoved)
		var backoff stream.Backoff
		for h.err = second.attempt(); memberFailed(h.err); h.err = second.attempt() {
			if !stream.Sleep(ctx, backoff.Next(h.err, 0, maxResendBackoff)) {
				return
			}
		}
		// Only etcd's own word ends the first copy. An interceptor may have a timeout.
		if h.answered = h.err == nil || ctx.Err() == nil && errclass.Inspect(h.err).ServerText() != ""; h.answered {
			cancelFirst()
		}
	}()
}

func (r *request) reportRetry(from *balancer.Conn, err error) {
	if !r.call.Internal {
		r.c.report(event.Event{Kind: event.CallRetried, Endpoint: r.c.endpointOf(from), Method: r.method, Err: err})
	}
}
