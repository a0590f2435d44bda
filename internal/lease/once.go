package lease

import (
	"context"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// A lateStream is a KeepAliveOnce call's own stream, when that needs a hedge.
type lateStream struct {
	attempt stream.Attempt
	move    bool // another member is known to be healthy
}

// KeepAliveOnce renews on a stream of its own, as clientv3's does. If that is
// late, the call also joins a renewer that hedges for all late calls with the
// same metadata. The first hedge to be answered then carries all their renewals.
func (l *lessor) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	own := newRenewer(context.WithoutCancel(ctx), l.Config)
	own.once, own.late = true, make(chan lateStream, 1)
	defer own.halt()
	direct := own.listenOnce(ctx, id)

	var shared *renewer
	var hedged onceResult
	for {
		select {
		case resp := <-direct.ch:
			return l.onceResponse(ctx, resp, direct.slot.Get())
		case resp := <-hedged.ch:
			return l.onceResponse(ctx, resp, hedged.slot.Get())
		case late := <-own.late:
			if shared == nil {
				var leave func()
				shared, leave = l.joinShared(ctx, late.attempt)
				defer leave()
				joined, cancel := context.WithCancel(ctx)
				defer cancel()
				hedged = shared.listenOnce(joined, id)
			}
			if late.move {
				shared.update(func(now time.Time) {
					if shared.standby {
						shared.move(late.attempt, now)
					}
				})
			}
		}
	}
}

type onceResult struct {
	ch   <-chan *clientv3.LeaseKeepAliveResponse
	slot *stream.CauseSlot
}

func (r *renewer) listenOnce(ctx context.Context, id clientv3.LeaseID) onceResult {
	ctx, slot := stream.WithCauseSlot(ctx)
	ch, _ := r.listen(ctx, id, 1) // r is not halted while the call lasts
	return onceResult{ch, slot}
}

// answerOnce ends the calls that began before a's renewal was sent.
func (r *renewer) answerOnce(a ack) {
	r.closeListeners(a.lease, nil, func(ln *listener) bool {
		if ln.round <= a.round {
			ln.ch <- toClientv3(a.resp)
		}
		return ln.round <= a.round
	})
}

func (l *lessor) onceResponse(ctx context.Context, resp *clientv3.LeaseKeepAliveResponse, err error) (*clientv3.LeaseKeepAliveResponse, error) {
	switch {
	case resp != nil && resp.TTL > 0:
		return resp, nil
	case resp != nil:
		return resp, l.Client.ToUserError(rpctypes.ErrLeaseNotFound)
	case err != nil:
		return nil, l.Client.ToUserError(errclass.Sentinel(err))
	default:
		return nil, l.Client.WithDialCauses(ctx.Err())
	}
}

type sharedRenewer struct {
	*renewer
	calls int
}

// joinShared returns the renewer for late calls with ctx's metadata. It is
// halted when the last of them has left.
func (l *lessor) joinShared(ctx context.Context, prev stream.Attempt) (_ *renewer, leave func()) {
	md, _ := metadata.FromOutgoingContext(ctx)
	key := fmt.Sprintf("%q", map[string][]string(md))
	l.mu.Lock()
	defer l.mu.Unlock()
	shared := l.shared[key]
	if shared == nil {
		shared = &sharedRenewer{renewer: newRenewer(context.WithoutCancel(ctx), l.Config)}
		shared.once, shared.standby, shared.prev = true, true, prev
		l.shared[key] = shared
	}
	shared.calls++
	return shared.renewer, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if shared.calls--; shared.calls == 0 {
			delete(l.shared, key)
			shared.halt()
		}
	}
}
