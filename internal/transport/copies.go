package transport

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// maxCopies bounds the copies of one call that are sent because another is late.
	maxCopies = 2
	// copyGap is how soon the second follows, once the first has been found to need it.
	copyGap = 20 * time.Millisecond
)

var errCopied = errors.New("etcdx: the member is late, so the read was also sent to another")

// copies are the further attempts at a call whose member has fallen behind. The first
// attempt goes on, and whichever is answered first is used.
type copies struct {
	first  *exchange
	cancel context.CancelFunc
	done   chan struct{}
	winner *answer // set when done is closed

	avoid  atomic.Pointer[balancer.Conn] // that got the latest one to be late
	wanted atomic.Bool                   // because that one is a copy
}

// Copy implements balancer.Owner.
func (x *exchange) Copy(from *balancer.Conn) {
	if x.race != nil {
		x.race.avoid.Store(from)
		x.race.wanted.Store(true)
		return
	}
	if !isMessage(x.req) || !isMessage(x.reply) {
		return
	}
	ctx, cancel := context.WithCancel(x.ctx)
	x.copies = &copies{first: x, cancel: cancel, done: make(chan struct{})}
	x.copies.avoid.Store(from)
	go x.copies.run(ctx, x.cancel)
}

func (c *copies) run(ctx context.Context, cancelFirst context.CancelFunc) {
	defer close(c.done)
	sent := 1
	c.winner, _ = retry.Race(ctx, retry.Policy{
		Gap: func(elapsed time.Duration) time.Duration { return max(copyGap, elapsed/4) },
		Wanted: func() bool {
			wanted := c.wanted.Swap(false)
			if wanted {
				sent++
			}
			return wanted && sent <= maxCopies
		},
		Retryable: memberFailed,
	}, c.send)
	if c.winner != nil {
		cancelFirst()
	}
}

// stopCopies ends any copies, and returns the one that was answered, or nil.
func (x *exchange) stopCopies() *answer {
	c := x.copies
	if c == nil {
		return nil
	}
	x.copies = nil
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

// send makes one attempt. It fails unless etcd itself has answered, since an interceptor's
// timeout, say, is no reason to end the first.
func (c *copies) send(ctx context.Context) (*answer, error) {
	x := &exchange{request: c.first.request, race: c}
	a := &answer{reply: newLike(x.reply)}
	x.req, x.reply, x.route.Avoid = c.first.originalRequest(), a.reply, c.avoid.Load()
	x.opts = slices.DeleteFunc(slices.Clone(x.opts), isWrittenTo)
	x.opts = append(x.opts, grpc.Peer(&a.peer), grpc.Header(&a.header), grpc.Trailer(&a.trailer))
	x.ctx, x.call = balancer.Claim(&balancer.Call{Context: ctx, Internal: x.call.Internal})

	x.reportRetry(x.route.Avoid, errCopied)
	a.err = x.attempt()
	if a.err != nil && (memberFailed(a.err) || errclass.Inspect(a.err).ServerText() == "") {
		return nil, a.err
	}
	return a, nil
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
func (a *answer) deliverTo(r *request) error {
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
func (x *exchange) originalRequest() any {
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
