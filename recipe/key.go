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
	errBadReply   = errors.New("the reply to a transaction does not answer its operations")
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

func (r reading) modRevision() int64 {
	if r.kv == nil {
		return 0
	}
	return r.kv.ModRevision
}

// after returns the reading that a watch's events lead to. It skips those that r has.
func (r reading) after(events []*clientv3.Event) reading {
	for _, ev := range events {
		switch {
		case ev.Kv.ModRevision <= r.revision:
		case ev.Type == clientv3.EventTypeDelete:
			r = reading{nil, ev.Kv.ModRevision}
		default:
			r = reading{ev.Kv, ev.Kv.ModRevision}
		}
	}
	return r
}

// readingOf takes a reading from a transaction whose last operation is a Get.
func readingOf(resp *clientv3.TxnResponse) (reading, error) {
	if resp.Header == nil || len(resp.Responses) == 0 {
		return reading{}, errBadReply
	}
	last := resp.Responses[len(resp.Responses)-1]
	return reading{firstOf(last.GetResponseRange().GetKvs()), resp.Header.Revision}, nil
}

func firstOf(kvs []*mvccpb.KeyValue) *mvccpb.KeyValue {
	if len(kvs) == 0 {
		return nil
	}
	return kvs[0]
}

// putIf writes key on l if it has this ModRevision, and reads it either way.
func putIf(ctx context.Context, c *clientv3.Client, key, value string, l *lease, modRevision int64) (reading, error) {
	put, get := clientv3.OpPut(key, value, clientv3.WithLease(l.id)), clientv3.OpGet(key)
	return write(ctx, c, len(key)+len(value), func(ctx context.Context) (reading, error) {
		resp, err := c.Txn(ctx).If(unchanged(key, modRevision)).Then(put, get).Else(get).Commit()
		if err != nil {
			return reading{}, err
		}
		at, err := readingOf(resp)
		// Only a key that was deleted before the comparison can be absent.
		mayBeAbsent := modRevision != 0 && !resp.Succeeded
		if err == nil && at.kv == nil && !mayBeAbsent {
			return at, errBadReply
		}
		return at, err
	})
}

// awaitChange returns errKeyChanged when key changes after revision. Any other
// error means that a change may have been missed. It never returns nil.
func awaitChange(ctx context.Context, c *clientv3.Client, key string, revision int64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changes := watchAfter(ctx, c, key, revision)
	for {
		resp, open := <-changes
		if len(resp.Events) > 0 {
			return errKeyChanged
		}
		if err := watchError(&resp, open); err != nil {
			return err
		}
	}
}

// watchError takes what a watch's channel gave, and says why the watch is over, if it is.
func watchError(resp *clientv3.WatchResponse, open bool) error {
	switch {
	case !open:
		return errWatchEnded
	case resp.Err() != nil:
		return fmt.Errorf("%w: %w", errWatchEnded, resp.Err())
	default:
		return nil
	}
}
