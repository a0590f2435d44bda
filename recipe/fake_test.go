package recipe_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/recipe"
)

// fake is as careless as a unit test's: it has one key, its responses have no
// header, and its transactions do nothing.
type fake struct {
	clientv3.KV
	clientv3.Watcher
	clientv3.Lease
}

func (fake) Close() error { return nil }

func (fake) Get(context.Context, string, ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return &clientv3.GetResponse{Kvs: []*mvccpb.KeyValue{{Key: []byte("key"), Value: []byte("host:1")}}}, nil
}

func (fake) Txn(context.Context) clientv3.Txn { return fakeTxn{} }

func (fake) Watch(ctx context.Context, _ string, _ ...clientv3.OpOption) clientv3.WatchChan {
	ch := make(chan clientv3.WatchResponse)
	context.AfterFunc(ctx, func() { close(ch) })
	return ch
}

func (fake) Grant(_ context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	return &clientv3.LeaseGrantResponse{ID: 1, TTL: ttl}, nil
}

func (fake) Revoke(context.Context, clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	return &clientv3.LeaseRevokeResponse{}, nil
}

func (fake) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	ch := make(chan *clientv3.LeaseKeepAliveResponse, 1)
	ch <- &clientv3.LeaseKeepAliveResponse{ID: id, TTL: 60}
	context.AfterFunc(ctx, func() { close(ch) })
	return ch, nil
}

type fakeTxn struct{}

func (t fakeTxn) If(...clientv3.Cmp) clientv3.Txn  { return t }
func (t fakeTxn) Then(...clientv3.Op) clientv3.Txn { return t }
func (t fakeTxn) Else(...clientv3.Op) clientv3.Txn { return t }
func (fakeTxn) Commit() (*clientv3.TxnResponse, error) {
	return &clientv3.TxnResponse{Succeeded: true}, nil
}

func errorsOfWriters(ctx context.Context, c *clientv3.Client) map[string]error {
	errs := make(map[string]error)
	once := recipe.NewOnce(c, "receipts/")
	defer func() { _ = once.Close() }()
	_, errs["Register"] = recipe.Register(ctx, c, "key", "", time.Minute)
	_, errs["Campaign"] = recipe.Campaign(ctx, c, "prefix", "", time.Minute)
	_, errs["Commit"] = once.Commit(ctx, nil, nil, nil)
	return errs
}

func TestAClientThatLacksAPartIsRefused(t *testing.T) {
	for want, c := range map[string]*clientv3.Client{"the client is nil": nil, "the client has no ": {KV: fake{}}} {
		errs := errorsOfWriters(t.Context(), c)
		for _, errs["ListWatch"] = range recipe.ListWatch(t.Context(), c, "prefix") {
		}
		for name, err := range errs {
			if etcdx.Classify(err) != etcdx.ClassInvalid || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want an invalid argument that says %q", name, err, want)
			}
		}
	}
}

func TestListWatchRunsOnFakes(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		events := 0
		for u, err := range recipe.ListWatch(ctx, &clientv3.Client{KV: fake{}, Watcher: fake{}}, "") {
			if err != nil && ctx.Err() == nil {
				t.Fatal(err)
			}
			events += len(u.Events)
		}
		if events != 1 {
			t.Errorf("got %d events", events)
		}
	})
}

func TestATxnThatAFakeLeavesUnansweredIsAnError(t *testing.T) {
	for name, err := range errorsOfWriters(t.Context(), &clientv3.Client{KV: fake{}, Watcher: fake{}, Lease: fake{}}) {
		if err == nil || !strings.Contains(err.Error(), "does not answer its operations") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// away is a cluster that grants a lease, and is then out of reach for a minute.
type away struct{ fake }

func (away) KeepAlive(ctx context.Context, _ clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func (a away) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	time.Sleep(time.Minute)
	return a.fake.Revoke(ctx, id)
}

func TestLockReturnsOnTimeWhileEtcdIsAway(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		_, err := recipe.Lock(ctx, &clientv3.Client{KV: fake{}, Watcher: fake{}, Lease: away{}}, "prefix", time.Minute)
		if took := time.Since(start); !errors.Is(err, context.DeadlineExceeded) || took > 1100*time.Millisecond {
			t.Errorf("got %v after %v", err, took)
		}
		time.Sleep(2 * time.Minute) // for the revocation
	})
}
