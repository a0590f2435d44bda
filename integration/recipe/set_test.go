package recipe_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/recipe"
)

func TestSetChangesTheValueInOneWriteAndForGood(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	reg := e.register(cli, e.name, "old", longTTL)
	before := e.get(e.name)
	cli.loseFirstReplies()
	e.check(reg.Set(e.ctx, "new"))
	after := e.get(e.name)
	if string(after.Value) != "new" || after.Version != 2 || after.Lease != before.Lease || len(reg.Changed()) > 0 {
		t.Fatalf("the key went from %v to %v, with %d signals", before, after, len(reg.Changed()))
	}
	e.revoke(after.Lease)
	e.awaitValue(e.name, "new")

	e.check(reg.Close())
	if err := reg.Set(e.ctx, "late"); err == nil || !strings.Contains(err.Error(), "closed") {
		t.Fatalf("after Close, got %v", err)
	}
	e.wantNoKeys(e.name)
}

func TestSetTakesTheKeyOverWithNoDelete(t *testing.T) {
	e := onShared(t)
	first := e.register(e.newClient(), e.name, "first", longTTL)
	before := e.get(e.name)
	second := e.register(e.newClient(), e.name, "second", longTTL)
	e.awaitErr(second, recipe.ErrKeyTaken)
	e.check(second.Set(e.ctx, "second"))
	e.check(second.Err())
	e.awaitErr(first, recipe.ErrKeyTaken)
	e.check(first.Close())
	if after := e.get(e.name); after == nil || string(after.Value) != "second" || after.CreateRevision != before.CreateRevision || after.Version != 2 {
		t.Fatalf("the key went from %v to %v", before, after)
	}
	e.check(second.Close())
	e.wantNoKeys(e.name)
}

func TestSetIsNotUndoneByALateCopyOfAnEarlierOne(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	reg := e.register(cli, e.name, "", longTTL)
	sent := cli.recordFirstTxn()
	e.check(reg.Set(e.ctx, "earlier"))
	e.check(reg.Set(e.ctx, "later"))
	e.check(e.replay(<-sent))
	if kv := e.get(e.name); string(kv.Value) != "later" || kv.Version != 3 {
		t.Fatalf("the key is %v", kv)
	}
}

func TestSetWaitsForANewLease(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	reg := e.register(cli, e.name, "old", longTTL)
	lease := clientv3.LeaseID(e.get(e.name).Lease)
	cli.onTxn(func(_ context.Context, nth int, _ *pb.TxnRequest, send func() error) error {
		if nth == 1 {
			_, _ = e.admin.Revoke(e.ctx, lease)
		}
		return send()
	})
	e.check(reg.Set(e.ctx, "new"))
	if kv := e.get(e.name); kv == nil || string(kv.Value) != "new" {
		t.Fatalf("the key is %v", kv)
	}
}

func TestASetThatFailsLeavesTheOldValue(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	reg := e.register(cli, e.name, "old", longTTL)
	if err := reg.Set(e.ctx, strings.Repeat("v", 3<<20)); etcdx.Classify(err) != etcdx.ClassInvalid || reg.Err() != nil {
		t.Fatalf("got %v for a value that is too large, and Err is %v", err, reg.Err())
	}

	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	cli.onTxn(func(_ context.Context, _ int, req *pb.TxnRequest, send func() error) error {
		err := send()
		if string(req.Success[0].GetRequestPut().Value) == "old" {
			return err
		}
		cancel()
		return errReplyLost
	})
	if err := reg.Set(ctx, "abandoned"); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	e.awaitValue(e.name, "old")
	e.awaitErr(reg, nil)
}
