package recipe

import (
	"context"
	"errors"
	"fmt"
	"iter"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// An Update is one step of a [ListWatch]. The reader owns its events.
type Update struct {
	// Events, applied in order, make the reader's copy equal etcd's at Revision.
	// There are none if the update only says that the copy is current again.
	Events []*clientv3.Event
	// Revision goes back only if the cluster was restored or replaced.
	Revision int64
	// Listed is set if the events come from a listing, not from history. They
	// are then the difference from the previous update, and may be none. Its
	// deletes carry the listing's revision.
	Listed bool
}

// ListWatch yields the keys under prefix, and then every change to them. An
// empty prefix means all keys. The first update is a listing at one revision.
// If history is lost or in doubt, as after a compaction or a restore, it lists
// again and yields the difference, deletes included.
//
// An error for which etcdx.IsTransient is true means that etcd has been out of
// touch for about 5 s, so that the copy may be stale. The loop carries on, and
// the next update says that it is current again. A failed login is such an outage.
// Any other error is the last: the end of ctx or c, say, or a listing or a watch
// that the user has no permission for. A watch that is running outlives that permission.
//
// It keeps each key with a hash of its revisions and value, but not the value.
// Leaving the loop frees everything, and each range starts from nothing.
func ListWatch(ctx context.Context, c *clientv3.Client, prefix string) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		follow(ctx, c, prefix, prefixSpan(prefix), yield)
	}
}

// ListWatchKey is [ListWatch] for one key, and needs permission to read that key
// alone. If the key is absent, the first update has no events.
func ListWatchKey(ctx context.Context, c *clientv3.Client, key string) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		if key == "" {
			yield(Update{}, emptyKeyError("the key to follow"))
			return
		}
		follow(ctx, c, key, span{start: key}, yield)
	}
}

func follow(ctx context.Context, c *clientv3.Client, name string, s span, yield func(Update, error) bool) {
	if err := checkClient(c, needs{watcher: true}); err != nil {
		yield(Update{}, err)
		return
	}
	named := func(u Update, err error) bool {
		if err != nil {
			err = fmt.Errorf("recipe: following %q: %w", name, err)
		}
		return yield(u, err)
	}
	f := &follower{c: c, keys: newKeySet(s), yield: named}
	if err := f.run(ctx); !errors.Is(err, errLoopLeft) {
		named(Update{}, err)
	}
}
