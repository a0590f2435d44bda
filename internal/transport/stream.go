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
	"github.com/etcdx/etcdx/internal/login"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// cutWatchAfter is how long a watch stream of clientv3's stays on a bad member.
	// It can only be cut, and clientv3 resumes its watches one at a time.
	cutWatchAfter = 3 * time.Second
	// maxNewTokenRefusals bounds the new streams that a refused token calls for in a row.
	maxNewTokenRefusals = 3
)

// These are plain Unavailable, on which clientv3 reopens a stream and resumes.
var (
	errMoved       = status.Error(codes.Unavailable, stream.ErrMove.Error())
	errTokenTooNew = status.Error(codes.Unavailable, "etcdx: the member does not know the new token yet")
)

// An ownStream is the option on a stream that etcdx opens.
type ownStream struct {
	grpc.EmptyCallOption
	route balancer.Route
}

// interceptStream puts a stream under member health. Working at this level
// reaches clientv3's own watcher and lessor too.
func (c *Client) interceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	own := findOption[*ownStream](opts)
	route := balancer.Route{Kind: kindOf(method, nil), Identified: true}
	if own != nil {
		route = own.route
	}
	if ticket := findOption[*login.Ticket](opts); ticket != nil {
		if err := ticket.Prepare(ctx); err != nil {
			return nil, err
		}
		route.Identified = ticket.Token().IsSet()
	}
	ctx, call := balancer.Claim(ctx)
	s := &observedStream{c: c, call: call, movable: route.Kind == balancer.Watch || route.Kind == balancer.KeepAlive}
	if onMain := cc == c.conn.Load(); !onMain || !c.monitored { // clientv3 dials apart for a named endpoint
		call.Steer(route, time.Now())
		defer s.release()
		return streamer(ctx, desc, cc, method, opts...)
	}

	s.ctx, s.cancel = context.WithCancelCause(ctx)
	if own == nil && s.movable {
		route.Stream = s
	}
	s.foreignWatch = own == nil && route.Kind == balancer.Watch
	call.Steer(route, time.Now())
	if !s.movable {
		s.timer.Start(call, s)
		context.AfterFunc(s.ctx, s.timer.Stop)
	}
	var err error
	if s.ClientStream, err = streamer(s.ctx, desc, cc, method, opts...); err != nil {
		return nil, s.ended(err)
	}
	return s, nil
}

// An observedStream tells the balancer of its messages, and acts on its advice.
type observedStream struct {
	grpc.ClientStream
	c      *Client
	ctx    context.Context
	cancel context.CancelCauseFunc
	call   *balancer.Call
	// movable is set for one that can be opened again elsewhere. Any other, such as a
	// snapshot, is watched as a call is.
	movable bool
	timer   balancer.Timer
	// foreignWatch is set for a watch stream of clientv3's own, which has just logged in.
	foreignWatch bool
	answered     bool // a response has arrived; only RecvMsg uses it
}

func (s *observedStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil {
		return s.ended(err)
	}
	s.call.Heard(headerOf(m))
	mayRefuseToken := s.foreignWatch && !s.answered
	s.answered = true
	if resp, ok := m.(*pb.WatchResponse); ok && mayRefuseToken {
		return s.checkNewToken(resp)
	}
	return nil
}

// checkNewToken has clientv3 open another stream if the first response refuses its
// token.
//
// Workaround: a member may refuse a simple token that another member has only just issued.
// clientv3 would then end the watch for good, although etcdx cut its stream only to move it to a
// healthy member.
func (s *observedStream) checkNewToken(first *pb.WatchResponse) error {
	refusal := errors.New(first.CancelReason)
	unknownToken := first.Canceled && errclass.Is(refusal, rpctypes.ErrInvalidAuthToken)
	if unknownToken && s.c.logins.NeedsLogin(refusal) {
		refusals := s.c.newTokenRefusals.Add(1)
		if refusals <= maxNewTokenRefusals {
			s.cancel(nil)
			return errTokenTooNew
		}
	}
	s.c.newTokenRefusals.Store(0)
	return nil
}

// Move implements balancer.Movable for a watcher or lessor of clientv3's. Those cannot
// open a second stream beside the first, so theirs is ended for them.
func (s *observedStream) Move(badFor time.Duration, _ bool) {
	if !s.foreignWatch || badFor >= cutWatchAfter {
		s.cancel(cut{errMoved})
	}
}

// ClusterChosen implements balancer.Movable. clientv3's streams just move.
func (s *observedStream) ClusterChosen() {}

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
	s.timer.Stop() // before the record can be used again
	s.release()
	if why, ok := errors.AsType[cut](context.Cause(s.ctx)); ok && !errors.Is(err, io.EOF) {
		return why.error
	}
	return err
}

// release frees the stream's record, because clientv3 may reopen the stream with the same
// context. The record of a watch or keep-alive stream stays claimed, so that each reopening gets
// a new one.
func (s *observedStream) release() {
	if !s.movable {
		s.call.Release()
	}
}
