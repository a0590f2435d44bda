package watch

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// OpenConfig is what Open needs from its client.
type OpenConfig struct {
	Timeout time.Duration
	// Closed ends when the client has been closed.
	Closed context.Context
	// TimedOut returns the error for a watch that did not start in time. last is
	// the latest failure, or nil.
	TimedOut func(ctxErr, last error) error
}

// Open starts a watch through c.Watcher, whatever that is, and returns an error
// if the watch cannot start.
func Open(ctx context.Context, c *clientv3.Client, cfg OpenConfig, key string, opts ...clientv3.OpOption) (clientv3.WatchChan, error) {
	op := compat.ParseWatch(key, opts...)

	life, end := context.WithCancelCause(ctx)
	deadline := time.Now().Add(cfg.Timeout)
	timer := time.AfterFunc(cfg.Timeout, func() { end(context.DeadlineExceeded) })
	slotted, slot := stream.WithCauseSlot(life)

	ch := c.Watch(slotted, key, append(slices.Clip(opts), clientv3.WithCreatedNotify())...)
	created, ok := <-ch
	err := created.Err()
	if !ok {
		err = errclass.ErrWatcherClosed
	}
	inTime := timer.Stop()
	if inTime && err == nil && op.Request.StartRevision > 0 {
		err = checkNotCompacted(life, c, op.Request, deadline)
	}
	if !inTime || ctx.Err() != nil {
		err = cfg.TimedOut(cmp.Or(ctx.Err(), context.DeadlineExceeded), slot.Get())
	}
	if err != nil {
		end(nil)
		return nil, err
	}
	if op.CreatedNotify {
		return prepend(ctx, cfg.Closed, created, ch), nil
	}
	return ch, nil
}

// checkNotCompacted reads at the watch's revision. The server confirms a watch
// at a compacted revision, and cancels it only later; a read fails at once. If the read
// fails otherwise or is late, the watch goes on, and reports a compaction itself.
func checkNotCompacted(ctx context.Context, kv clientv3.KV, req *pb.WatchCreateRequest, deadline time.Time) error {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	_, err := kv.Get(ctx, string(readableKey(req.Key)), clientv3.WithRev(req.StartRevision), clientv3.WithCountOnly())
	if errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	return nil
}

// prepend returns a channel that yields first, and then what rest does.
func prepend(ctx, closed context.Context, first clientv3.WatchResponse, rest clientv3.WatchChan) clientv3.WatchChan {
	out := make(chan clientv3.WatchResponse, 1)
	out <- first
	go func() {
		defer close(out)
		for resp := range rest {
			select {
			case out <- resp:
			case <-ctx.Done():
				return
			case <-closed.Done():
				return
			}
		}
	}()
	return out
}
