package transport

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
)

// maxCopies limits the replacing of copies that are late too: with 2, the first copy is replaced
// once. A copy that its member fails is repeated, and does not count.
const maxCopies = 2

var errCopied = errors.New("etcdx: the member is late, so the read was also sent to another")

// A copier sends copies of a call whose member has fallen behind, one at a time. The first
// attempt goes on beside them, since a member that has only stalled answers that one first.
type copier struct {
	cancel context.CancelFunc
	done   chan struct{}
	winner *answer // set when done is closed; nil if etcd answered no copy
}

// Copy implements balancer.Owner.
func (x *invocation) Copy(from *balancer.Conn) {
	if x.onCopy != nil {
		x.onCopy()
		return
	}
	if !isMessage(x.req) || !isMessage(x.reply) {
		return
	}
	ctx, cancel := context.WithCancel(x.ctx)
	c := &copier{cancel: cancel, done: make(chan struct{})}
	x.copier = c
	go func() {
		defer close(c.done)
		if c.winner = x.sendCopies(ctx, from); c.winner != nil {
			x.cancel()
		}
	}()
}

// sendCopies returns etcd's answer to a copy, or nil. Any other failure, such as an
// interceptor's timeout, is no reason to end the first attempt.
func (x *invocation) sendCopies(ctx context.Context, avoid *balancer.Conn) *answer {
	var backoff retry.Backoff
	for late := 1; ; {
		y, a := x.newCopy(ctx, avoid)
		replaced := false
		y.onCopy = func() {
			if replaced = late < maxCopies; replaced {
				y.cancel()
			}
		}
		y.reportRetry(avoid, errCopied)
		a.err = y.attempt()
		avoid = cmp.Or(y.call.Conn(), avoid)
		switch {
		case memberFailed(a.err):
			if !retry.Sleep(ctx, backoff.Next()) {
				return nil
			}
		case a.err == nil, errclass.Inspect(a.err).ServerText() != "":
			return a
		case replaced:
			late++
		default:
			return nil
		}
	}
}

// stopCopies ends any copies, and returns the one that was answered, or nil.
func (x *invocation) stopCopies() *answer {
	c := x.copier
	if c == nil {
		return nil
	}
	x.copier = nil
	c.cancel()
	<-c.done
	return c.winner
}

// An answer is all that one copy got. The program's interceptors may write to a request
// and to its options, so no copy shares them.
type answer struct {
	reply           any
	err             error
	peer            peer.Peer
	header, trailer metadata.MD
}

// newCopy returns a copy of x, and the answer that it will fill in.
func (x *invocation) newCopy(ctx context.Context, avoid *balancer.Conn) (*invocation, *answer) {
	y, a := &invocation{arguments: x.arguments}, &answer{reply: newLike(x.reply)}
	y.req, y.reply, y.route.Avoid = x.originalRequest(), a.reply, avoid
	y.opts = slices.DeleteFunc(slices.Clone(x.opts), isWrittenTo)
	y.opts = append(y.opts, grpc.Peer(&a.peer), grpc.Header(&a.header), grpc.Trailer(&a.trailer))
	y.ctx, y.call = balancer.Claim(&balancer.Call{Context: ctx, Internal: balancer.IsInternal(x.ctx)})
	return y, a
}

func isWrittenTo(opt grpc.CallOption) bool {
	switch opt.(type) {
	case grpc.PeerCallOption, grpc.HeaderCallOption, grpc.TrailerCallOption:
		return true
	default:
		return false
	}
}

// deliverTo makes a the result of r, whose own attempt has returned.
func (a *answer) deliverTo(r *arguments) error {
	reflect.ValueOf(r.reply).Elem().Set(reflect.ValueOf(a.reply).Elem())
	for _, opt := range r.opts {
		switch opt := opt.(type) {
		case grpc.PeerCallOption:
			*opt.PeerAddr = a.peer
		case grpc.HeaderCallOption:
			*opt.HeaderAddr = a.header
		case grpc.TrailerCallOption:
			*opt.TrailerAddr = a.trailer
		}
	}
	return a.err
}

// mayIntercept reports whether the program can have interceptors of its own.
func (c *Client) mayIntercept() bool { return len(c.cfg.DialOptions) > 0 }

// originalRequest returns a new request that equals the one that x was given.
func (x *invocation) originalRequest() any {
	encoded, req := x.saved, newLike(x.req)
	if !x.c.mayIntercept() {
		encoded = encode(nil, x.req)
	}
	_ = proto.Unmarshal(encoded, protoadapt.MessageV2Of(req)) // it has been encoded from this very type
	return req
}

func encode(buf []byte, req any) []byte {
	if m, ok := req.(protoadapt.MessageV1); ok {
		buf, _ = proto.MarshalOptions{}.MarshalAppend(buf, protoadapt.MessageV2Of(m)) // if this fails, so does the call
	}
	return buf
}

// isMessage is false for the raw frames of a program that brings a codec of its own.
func isMessage(m any) bool {
	_, ok := m.(protoadapt.MessageV1)
	return ok && reflect.TypeOf(m).Kind() == reflect.Pointer
}

func newLike(m any) protoadapt.MessageV1 {
	return reflect.New(reflect.TypeOf(m).Elem()).Interface().(protoadapt.MessageV1)
}
