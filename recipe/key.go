package recipe

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var (
	errKeyChanged = errors.New("the key was deleted or overwritten")
	errWatchEnded = errors.New("the watch ended")
)

// unchanged is true while key has this ModRevision, which is 0 for an absent key.
// Unlike a version, any other value never comes back once the key has moved on.
func unchanged(key string, modRevision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", modRevision)
}

// A reading is a key as it was at a revision of the store.
type reading struct {
	kv       *mvccpb.KeyValue // nil if there was none
	revision int64
}

// readingOf takes a reading from a transaction whose last operation is a Get.
func readingOf(resp *clientv3.TxnResponse) reading {
	r := reading{revision: resp.Header.Revision}
	if kvs := resp.Responses[len(resp.Responses)-1].GetResponseRange().GetKvs(); len(kvs) > 0 {
		r.kv = kvs[0]
	}
	return r
}

// putIf writes key on l if it has this ModRevision, and reads it either way.
func putIf(ctx context.Context, c *clientv3.Client, key, value string, l *lease, modRevision int64) (reading, error) {
	return retry(ctx, c, func(ctx context.Context) (reading, error) {
		put, get := clientv3.OpPut(key, value, clientv3.WithLease(l.id)), clientv3.OpGet(key)
		resp, err := c.Txn(ctx).If(unchanged(key, modRevision)).Then(put, get).Else(get).Commit()
		if err != nil {
			return reading{}, err
		}
		return readingOf(resp), nil
	})
}

// awaitChange returns errKeyChanged when key changes after revision. Any other
// error means that a change may have been missed. It never returns nil.
func awaitChange(ctx context.Context, c *clientv3.Client, key string, revision int64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for resp := range c.Watch(ctx, key, clientv3.WithRev(revision+1)) {
		if len(resp.Events) > 0 {
			return errKeyChanged
		}
		if err := resp.Err(); err != nil {
			return fmt.Errorf("%w: %w", errWatchEnded, err)
		}
	}
	return errWatchEnded
}
