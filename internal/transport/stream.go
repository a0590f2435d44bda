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
	own := findOption[*ownStream](opts)
	route := balancer.Route{Kind: kindOf(method, nil)}
	if own != nil {
		if err := ctx.Err(); err != nil {
			return nil, status.FromContextError(err).Err()
		}
		if err := own.ensureLogin(ctx); err != nil {
			return nil, err
		}
		own.token.Store(c.tokens.current.Load())
		route = own.route
	}
	route.Identified = own == nil || c.tokens.current.Load().isSet()
	ctx, call := balancer.Claim(ctx) // and it stays claimed, for as long as the stream lives
	call.Steer(route, time.Now())
	s := &observedStream{c: c, call: call, movable: route.Kind == balancer.Watch || route.Kind == balancer.KeepAlive}
	if !c.monitored || cc != c.conn.Load() {
		defer s.release()
		return streamer(ctx, desc, cc, method, opts...)
	}

	s.ctx, s.cancel = context.WithCancelCause(ctx)
	var err error
	if s.ClientStream, err = streamer(s.ctx, desc, cc, method, opts...); err != nil {
		return nil, s.ended(err)
	}
	switch {
	case own != nil:
		s.advised = own.advised
	case route.Kind == balancer.Watch:
		s.advised, s.justLoggedIn = foreignStream{s, cutWatchAfter}, true
	case route.Kind == balancer.KeepAlive:
		s.advised = foreignStream{s, 0}
	}
	s.attach()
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
	// movable is set for one that can be opened again elsewhere. Any other, such as a
	// snapshot, is watched as a call is.
	movable bool
	flight  balancer.Flight

	// advised gets the advice for the connection attached, until detach is called.
	advised  balancer.Stream
	attached *balancer.Conn
	detach   context.CancelFunc
	// justLoggedIn is set until the first response, on a watch stream of clientv3's own.
	justLoggedIn bool
}

// attach follows the stream to its connection. gRPC may open it again on another, if the
// first was closing.
func (s *observedStream) attach() {
	conn := s.call.Conn()
	if s.advised == nil || conn == nil || conn == s.attached {
		return
	}
	if s.detach != nil {
		s.detach()
	}
	ctx, detach := context.WithCancel(s.ctx)
	s.attached, s.detach = conn, detach
	conn.Attach(ctx, s.advised)
}

func (s *observedStream) RecvMsg(m any) error {
	if !s.movable {
		s.flight.Await(s.call, s)
		defer s.flight.End()
	}
	if err := s.ClientStream.RecvMsg(m); err != nil {
		return s.ended(err)
	}
	s.call.Answered(headerOf(m), false)
	s.attach()
	if resp, ok := m.(*pb.WatchResponse); ok && s.justLoggedIn {
		s.justLoggedIn = false
		if s.c.tokenTooNew(resp) {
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
	refusal := errors.New(first.CancelReason)
	if first.Canceled && errclass.Is(refusal, rpctypes.ErrInvalidAuthToken) && c.needsLogin(refusal) {
		if refusals := c.freshRefusals.Add(1); refusals <= maxFreshRefusals {
			return true
		}
	}
	c.freshRefusals.Store(0)
	return false
}

// Copy implements balancer.Owner. A stream is not a read that can be repeated.
func (s *observedStream) Copy(*balancer.Conn) {}

// Abandon implements balancer.Owner.
func (s *observedStream) Abandon() {
	if _, bounded := s.ctx.Deadline(); !bounded {
		s.cancel(cut{errAbandoned})
	}
}

// A cut is the cause with which etcdx ends a stream. It holds the stream's error.
type cut struct{ error }

func (s *observedStream) ended(err error) error {
	s.cancel(nil)
	s.release()
	if why, ok := errors.AsType[cut](context.Cause(s.ctx)); ok && !errors.Is(err, io.EOF) {
		return why.error
	}
	return err
}

// release frees the record of a stream that clientv3 may open again under it.
func (s *observedStream) release() {
	if !s.movable {
		s.call.Release()
	}
}

// A foreignStream belongs to a watcher or lessor of clientv3's. Those cannot open
// a second stream beside the first, so theirs is ended for them, after patience.
type foreignStream struct {
	s        *observedStream
	patience time.Duration
}

func (f foreignStream) Move(badFor time.Duration, _ bool) {
	if badFor >= f.patience {
		f.s.cancel(cut{errMoved})
	}
}

func (foreignStream) ClusterChosen() {}
