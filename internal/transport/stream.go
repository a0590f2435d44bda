package transport

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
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
	// cutWatchAfter is how long a watch stream of clientv3's stays on a bad member.
	// It can only be cut, and clientv3 resumes its watches one at a time.
	cutWatchAfter = 3 * time.Second
	// maxFreshRefusals bounds the new streams that tokenTooNew calls for in a row.
	maxFreshRefusals = 3
)

// These are plain Unavailable, on which clientv3 reopens a stream and resumes.
var (
	errMoved       = status.Error(codes.Unavailable, stream.ErrMove.Error())
	errTokenTooNew = status.Error(codes.Unavailable, "etcdx: the member does not know the new token yet")
)

// interceptStream puts a stream under member health. Working at this level
// reaches clientv3's own watcher and lessor too.
func (c *Client) interceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	a := findOption[*attempt](opts)
	if a != nil {
		switch cli := c.cli.Load(); {
		case !a.claimLogin() || c.cfg.Password == "" || cli.Username == "":
		case compat.InsideInterceptor(ctx):
			c.tokens.yield() // clientv3 has logged in, and not through etcdx
		default: // the caller has displaced clientv3's interceptor, which would log in
			if err := c.login(ctx, a.login(cli.Username, cli.Password)); err != nil {
				return nil, err
			}
		}
		a.token.Store(c.tokens.current.Load())
	}
	ctx, call := balancer.Claim(ctx) // and it stays claimed, for as long as the stream lives
	movable := method == compat.MethodWatch || method == compat.MethodLeaseKeepAlive
	var route balancer.Route
	if movable {
		route.Kind = balancer.NewStream
	}
	if a != nil {
		route = a.route
	}
	call.Steer(route)
	if !c.monitored || cc != c.conn.Load() {
		s, err := streamer(ctx, desc, cc, method, opts...)
		if a == nil && !movable {
			call.Release() // clientv3 may open it again
		}
		return s, err
	}

	s := &observedStream{c: c, call: call, method: method, justLoggedIn: a == nil}
	_, bounded := ctx.Deadline()
	s.abandonable = !movable && !bounded
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	if err := s.open(desc, cc, streamer, opts); err != nil {
		return nil, s.ended(err)
	}
	if movable {
		if s.advised = (foreignStream{s}); a != nil {
			s.advised = a
		}
		s.attach()
	}
	return s, nil
}

// An observedStream tells the balancer of its messages, and explains its own end
// if the balancer brought that about.
type observedStream struct {
	grpc.ClientStream
	c      *Client
	ctx    context.Context
	cancel context.CancelCauseFunc
	call   *balancer.Call
	method string

	flight balancer.Flight
	// advised gets the advice for the connection attached, until detach is called.
	advised  balancer.Stream
	attached *balancer.Conn
	detach   context.CancelFunc
	// abandonable is set for one, such as a snapshot, that cannot move and has no
	// deadline.
	abandonable bool
	// justLoggedIn is set until the first response, on a stream of clientv3's own.
	justLoggedIn bool
}

func (s *observedStream) open(desc *grpc.StreamDesc, cc *grpc.ClientConn, streamer grpc.Streamer, opts []grpc.CallOption) (err error) {
	s.c.pool.Begin(&s.flight, s.call, s)
	defer s.c.pool.End(&s.flight)
	s.ClientStream, err = streamer(s.ctx, desc, cc, s.method, opts...)
	return err
}

func (s *observedStream) attach() {
	if s.detach != nil {
		s.detach()
	}
	if s.attached = s.call.Conn(); s.attached != nil {
		var ctx context.Context
		ctx, s.detach = context.WithCancel(s.ctx)
		s.c.pool.Attach(ctx, s.attached, s.advised)
	}
}

func (s *observedStream) RecvMsg(m any) error {
	if s.abandonable {
		s.c.pool.Await(&s.flight, s.call, s)
		defer s.c.pool.End(&s.flight)
	}
	if err := s.ClientStream.RecvMsg(m); err != nil {
		return s.ended(err)
	}
	s.call.Answered(clusterIn(m), false)
	if s.advised != nil && s.call.Conn() != s.attached {
		s.attach() // gRPC has opened it again, since the first connection was closing
	}
	if resp, ok := m.(*pb.WatchResponse); ok && s.justLoggedIn {
		if s.justLoggedIn = false; s.c.tokenTooNew(resp) {
			s.cancel(nil)
			return errTokenTooNew
		}
	}
	return nil
}

// tokenTooNew reports whether the first response on a stream is worth another
// stream. A member can refuse a token that another has only just issued, which
// would end a watch of clientv3's that was moved to save it.
func (c *Client) tokenTooNew(first *pb.WatchResponse) bool {
	if first.Canceled {
		refusal := errors.New(first.CancelReason)
		if errclass.Is(refusal, rpctypes.ErrInvalidAuthToken) && c.needsLogin(refusal) && c.freshRefusals.Add(1) <= maxFreshRefusals {
			return true
		}
	}
	c.freshRefusals.Store(0)
	return false
}

// Move implements balancer.Handler. A stream is not a read that can be repeated.
func (s *observedStream) Move(*balancer.Conn) {}

// Abandon implements balancer.Handler.
func (s *observedStream) Abandon() {
	if s.abandonable {
		s.cancel(cut{errAbandoned})
	}
}

// A cut is the cause with which etcdx ends a stream. It holds the stream's error.
type cut struct{ error }

func (s *observedStream) ended(err error) error {
	s.cancel(nil)
	if s.method != compat.MethodWatch && s.method != compat.MethodLeaseKeepAlive {
		s.call.Release() // clientv3 may open it again
	}
	if why, ok := errors.AsType[cut](context.Cause(s.ctx)); ok && !errors.Is(err, io.EOF) {
		return why.error
	}
	return err
}

// A foreignStream belongs to a watcher or lessor of clientv3's. Those cannot open
// a second stream beside the first, so theirs is ended for them.
type foreignStream struct{ s *observedStream }

func (f foreignStream) Move(badFor time.Duration) {
	if f.s.method != compat.MethodWatch || badFor >= cutWatchAfter {
		f.s.cancel(cut{errMoved})
	}
}

func (foreignStream) NoLeader()      {}
func (foreignStream) ClusterChosen() {}
