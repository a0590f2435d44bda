package forward

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
)

// KV returns next with its errors passed through finish.
func KV(next clientv3.KV, finish Finish) clientv3.KV {
	return &kv{compat.HookKV(next, finish.hook), finish}
}

type kv struct {
	clientv3.KV
	Finish
}

func (w *kv) Put(ctx context.Context, key, val string, opts ...clientv3.OpOption) (*clientv3.PutResponse, error) {
	call := begin(ctx)
	resp, err := w.KV.Put(call, key, val, opts...)
	return resp, w.end(call, err)
}

func (w *kv) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	call := begin(ctx)
	resp, err := w.KV.Get(call, key, opts...)
	return resp, w.end(call, err)
}

func (w *kv) Delete(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.DeleteResponse, error) {
	call := begin(ctx)
	resp, err := w.KV.Delete(call, key, opts...)
	return resp, w.end(call, err)
}

func (w *kv) Compact(ctx context.Context, rev int64, opts ...clientv3.CompactOption) (*clientv3.CompactResponse, error) {
	call := begin(ctx)
	resp, err := w.KV.Compact(call, rev, opts...)
	return resp, w.end(call, err)
}

func (w *kv) Do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	call := begin(ctx)
	resp, err := w.KV.Do(call, op)
	return resp, w.end(call, err)
}

func (w *kv) Txn(ctx context.Context) clientv3.Txn {
	t := &txn{finish: w.Finish, call: balancer.Call{Context: ctx}}
	t.Txn = w.KV.Txn(&t.call)
	return t
}

type txn struct {
	clientv3.Txn
	finish Finish
	call   balancer.Call
}

// clientv3's Txn builds in place, and returns itself.

func (t *txn) If(cs ...clientv3.Cmp) clientv3.Txn   { t.Txn.If(cs...); return t }
func (t *txn) Then(ops ...clientv3.Op) clientv3.Txn { t.Txn.Then(ops...); return t }
func (t *txn) Else(ops ...clientv3.Op) clientv3.Txn { t.Txn.Else(ops...); return t }

func (t *txn) Commit() (*clientv3.TxnResponse, error) {
	growStack(false)
	resp, err := t.Txn.Commit()
	return resp, t.finish.end(&t.call, err)
}
