package etcdx

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/watch"
)

// NewWatcher is the counterpart of clientv3.NewWatcher: a watcher with streams
// of its own, which ends when it or c is closed.
//
// Its watches deliver every event once and in order, until their context ends,
// the watcher closes, or they report why they cannot go on.
func NewWatcher(c *clientv3.Client) clientv3.Watcher {
	return clientOf(c).newWatcher(c)
}

func (c *client) newWatcher(cli *clientv3.Client) clientv3.Watcher {
	return watch.New(watch.Config{
		Opener:   c.Client,
		Closed:   c.Lifetime(),
		Logger:   c.Logger,
		Upstream: clientv3.NewWatcher(cli),
	})
}

// OpenWatch is like c.Watch, but returns an error if the watch cannot start:
// there is no connection, the user lacks permission, the range is empty or the
// revision is compacted. A future revision is valid. If the read that checks for
// a compaction fails, the watch starts, and reports a compaction itself.
//
// Opening takes at most DialTimeout, or 5 s if that is unset. ctx bounds the
// life of the watch, and must be canceled when it is no longer needed.
// OpenWatch goes through c.Watcher and c.KV, so a namespace must be set on both.
func OpenWatch(ctx context.Context, c *clientv3.Client, key string, opts ...clientv3.OpOption) (clientv3.WatchChan, error) {
	state := clientOf(c)
	ch, err := watch.Open(ctx, c, watch.OpenConfig{
		Timeout:  state.OpenTimeout(),
		Closed:   state.Lifetime(),
		TimedOut: func(ctxErr, last error) error { return state.TimedOut(ctxErr, "opening a watch", last) },
	}, key, opts...)
	if err != nil {
		return nil, state.ToUserError(err)
	}
	return ch, nil
}
