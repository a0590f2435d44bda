package etcdx

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
)

// OpenWatch is like c.Watch, but returns an error if the watch cannot start:
// there is no connection, the user lacks permission, the range is empty or the
// revision is compacted. A future revision is valid.
//
// Opening takes at most DialTimeout, or 5 s if that is unset. ctx bounds the
// life of the watch, and must be canceled when it is no longer needed.
// OpenWatch goes through c.Watcher and c.KV, so a namespace must be set on both.
func OpenWatch(ctx context.Context, c *clientv3.Client, key string, opts ...clientv3.OpOption) (clientv3.WatchChan, error) {
	state := clientOf(c)
	op := clientv3.OpWatch(key, opts...)

	life, end := context.WithCancelCause(ctx)
	timer := time.AfterFunc(state.openTimeout(), func() { end(context.DeadlineExceeded) })
	slotted, slot := withCauseSlot(life)

	ch := c.Watch(slotted, key, append(slices.Clip(opts), clientv3.WithCreatedNotify())...)
	created, ok := <-ch
	err := created.Err()
	if !ok {
		err = errclass.ErrWatcherClosed
	}
	if err == nil && op.Rev() > 0 {
		err = checkNotCompacted(life, c, op)
	}
	if inTime := timer.Stop(); !inTime || ctx.Err() != nil {
		ctxErr := ctx.Err()
		if ctxErr == nil {
			ctxErr = context.DeadlineExceeded
		}
		err = state.timedOut(ctxErr, "opening a watch", slot.get())
	}
	if err != nil {
		end(nil)
		return nil, state.present(err)
	}
	if op.IsCreatedNotify() {
		return prepend(ctx, state, created, ch), nil
	}
	return ch, nil
}

// checkNotCompacted reads at the watch's revision. The server confirms a watch
// at a compacted revision, and cancels it only later; a read fails at once.
func checkNotCompacted(ctx context.Context, kv clientv3.KV, watch clientv3.Op) error {
	key := string(watch.KeyBytes())
	if key == "" {
		key = "\x00" // as the server reads a watch's empty key
	}
	_, err := kv.Get(ctx, key, clientv3.WithRev(watch.Rev()), clientv3.WithCountOnly())
	if errors.Is(err, rpctypes.ErrFutureRev) {
		return nil
	}
	return err
}

// prepend returns a channel that yields first, and then what rest does.
func prepend(ctx context.Context, c *client, first clientv3.WatchResponse, rest clientv3.WatchChan) clientv3.WatchChan {
	out := make(chan clientv3.WatchResponse, 1)
	out <- first
	go func() {
		defer close(out)
		for resp := range rest {
			select {
			case out <- resp:
			case <-ctx.Done():
				return
			case <-c.closed.Done():
				return
			}
		}
	}()
	return out
}
