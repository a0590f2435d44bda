package recipe

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var (
	errKeyChanged = errors.New("the key was deleted or overwritten")
	errWatchEnded = errors.New("the watch ended")
	// A watch's channel closes with no error only if its context ends or its watcher is closed.
	errWatchClosed = fmt.Errorf("%w with no error", errWatchEnded)
	errBadReply    = errors.New("the reply to a transaction does not answer its operations")
)

// unchanged is true while key has this ModRevision, which is 0 for an absent key.
// Unlike a version, any other value never comes back once the key has moved on.
func unchanged(key string, modRevision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", modRevision)
}

// A keyState is a key as it was at a revision of the store.
type keyState struct {
	kv       *mvccpb.KeyValue // nil if there was none
	revision int64
}

func (r keyState) modRevision() int64 {
	if r.kv == nil {
		return 0
	}
	return r.kv.ModRevision
}

// after returns the state that a watch's events lead to. It skips those that r has.
func (r keyState) after(events []*clientv3.Event) keyState {
	for _, ev := range events {
		switch {
		case ev.Kv.ModRevision <= r.revision:
		case ev.Type == clientv3.EventTypeDelete:
			r = keyState{nil, ev.Kv.ModRevision}
		default:
			r = keyState{ev.Kv, ev.Kv.ModRevision}
		}
	}
	return r
}

// keyStateOf takes a key's state from a transaction whose last operation is a Get.
func keyStateOf(resp *clientv3.TxnResponse) (keyState, error) {
	if resp.Header == nil || len(resp.Responses) == 0 {
		return keyState{}, errBadReply
	}
	last := resp.Responses[len(resp.Responses)-1]
	return keyState{firstOf(last.GetResponseRange().GetKvs()), resp.Header.Revision}, nil
}

func firstOf(kvs []*mvccpb.KeyValue) *mvccpb.KeyValue {
	if len(kvs) == 0 {
		return nil
	}
	return kvs[0]
}

// readKey asks for a range of one key, because grpc-proxy can answer a plain read of a
// key from its cache.
func readKey(ctx context.Context, c *clientv3.Client, key string) (keyState, error) {
	resp, err := get(ctx, c, key, clientv3.WithRange(key+"\x00"))
	if err != nil {
		return keyState{}, err
	}
	return keyState{firstOf(resp.Kvs), resp.Header.GetRevision()}, nil
}

func get(ctx context.Context, c *clientv3.Client, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return persist(ctx, c, func(ctx context.Context) (*clientv3.GetResponse, error) { return c.Get(ctx, key, opts...) })
}

// putIf writes key on l if it has this ModRevision, and reads it either way.
func putIf(ctx context.Context, c *clientv3.Client, key, value string, l *lease, modRevision int64) (keyState, error) {
	resp, err := putAndRead(ctx, c, key, value, l, modRevision)
	if err != nil {
		return keyState{}, err
	}
	return keyStateOf(resp)
}

// putAndRead is putIf with further reads, which run after the write if that does.
// Their responses come between those of the write and of the key.
func putAndRead(ctx context.Context, c *clientv3.Client, key, value string, l *lease, modRevision int64, reads ...clientv3.Op) (*clientv3.TxnResponse, error) {
	put, readBack := clientv3.OpPut(key, value, clientv3.WithLease(l.id)), clientv3.OpGet(key)
	then := slices.Concat([]clientv3.Op{put}, reads, []clientv3.Op{readBack})
	return write(ctx, c, len(key)+len(value), func(ctx context.Context) (*clientv3.TxnResponse, error) {
		resp, err := c.Txn(ctx).If(unchanged(key, modRevision)).Then(then...).Else(readBack).Commit()
		if err != nil {
			return nil, err
		}
		at, err := keyStateOf(resp)
		// Only a key that was deleted before the comparison can be absent.
		mayBeAbsent := modRevision != 0 && !resp.Succeeded
		if err == nil && at.kv == nil && !mayBeAbsent {
			return nil, errBadReply
		}
		return resp, err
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
		return errWatchClosed
	case resp.Err() != nil:
		return fmt.Errorf("%w: %w", errWatchEnded, resp.Err())
	default:
		return nil
	}
}
