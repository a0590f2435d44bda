package recipe

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Update reads key, and commits what change makes of its value, provided that the
// key is still as it was read. Otherwise it calls change again with the newer value.
// If the outcome has Succeeded, exactly one of change's results has taken effect.
// Errors are as from [Once.Commit].
//
// old is nil only for a missing key, and change may modify it. If change returns nil,
// nothing is written: Succeeded is false, and Revision is the one that was read. An
// empty slice writes an empty value. An error from change ends Update with nothing
// written, and is returned as it is. The key keeps its lease.
func (o *Once) Update(ctx context.Context, key string, change func(old []byte) ([]byte, error)) (Outcome, error) {
	switch {
	case key == "":
		return Outcome{}, emptyKeyError("the key to update")
	case change == nil:
		return Outcome{}, invalid("the function that changes %q is nil", key)
	}
	if err := o.check(); err != nil {
		return Outcome{}, err
	}
	var outcome Outcome
	for !outcome.Succeeded {
		at, err := o.current(ctx, key, outcome.Response)
		if err != nil {
			return Outcome{}, notApplied(fmt.Errorf("recipe: reading %q: %w", key, err))
		}
		var old []byte
		var opts []clientv3.OpOption
		if at.kv != nil {
			old = append([]byte{}, at.kv.Value...)
		}
		if at.kv != nil && at.kv.Lease != 0 {
			opts = append(opts, clientv3.WithIgnoreLease())
		}
		value, err := change(old)
		if err != nil {
			return Outcome{}, err
		}
		if value == nil {
			return Outcome{Revision: at.revision}, nil
		}
		put, read := clientv3.OpPut(key, string(value), opts...), clientv3.OpGet(key)
		outcome, err = o.commit(ctx, []clientv3.Cmp{unchanged(key, at.modRevision())}, []clientv3.Op{put}, []clientv3.Op{read})
		if err != nil {
			return Outcome{}, commitError(fmt.Sprintf("updating %q", key), err)
		}
	}
	return outcome, nil
}

// current reads key, unless the reply to a commit that met a conflict has it.
func (o *Once) current(ctx context.Context, key string, conflict *clientv3.TxnResponse) (keyState, error) {
	if conflict != nil {
		return keyStateOf(conflict)
	}
	if o.ctx.Err() != nil {
		return keyState{}, errOnceClosed
	}
	resp, err := get(ctx, o.c, key)
	if err != nil {
		return keyState{}, err
	}
	return keyState{firstOf(resp.Kvs), resp.Header.GetRevision()}, nil
}
