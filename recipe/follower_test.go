package recipe

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// busyKey is one key that is put at every revision. Reads hang while it is down.
type busyKey struct {
	clientv3.KV
	clientv3.Watcher
	revision, scans atomic.Int64
	down            atomic.Bool
	events          chan clientv3.WatchResponse
}

func keyAt(revision int64) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{Key: []byte("p/k"), ModRevision: revision}
}

func (b *busyKey) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	for b.down.Load() {
		time.Sleep(10 * time.Millisecond)
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	op, now := clientv3.OpGet(key, opts...), b.revision.Load()
	at := now
	if op.Rev() > 0 {
		at = op.Rev()
		b.scans.Add(1)
	}
	return &clientv3.GetResponse{Header: &pb.ResponseHeader{Revision: now}, Count: 1, Kvs: []*mvccpb.KeyValue{keyAt(at)}}, nil
}

func (b *busyKey) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan {
	for len(b.events) > 0 {
		<-b.events
	}
	return b.events
}

// The reader is 10 s behind a store that makes 10 changes a second, and keeps that pace.
func TestALaggingReaderDoesNotScanForEachEvent(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		b := &busyKey{events: make(chan clientv3.WatchResponse, 1<<12)}
		b.revision.Store(1)
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		go func() {
			for i := 0; ctx.Err() == nil; i++ {
				time.Sleep(100 * time.Millisecond)
				b.down.Store(i > 200 && i < 280)
				if !b.down.Load() {
					b.events <- clientv3.WatchResponse{Events: []*clientv3.Event{{Kv: keyAt(b.revision.Add(1))}}}
				}
			}
		}()
		n := 0
		for _, err := range ListWatch(ctx, &clientv3.Client{KV: b, Watcher: b}, "p/") {
			if err != nil {
				continue // the outage
			}
			n++
			if n == 2 {
				time.Sleep(10 * time.Second)
			}
			time.Sleep(100 * time.Millisecond)
		}
		time.Sleep(time.Second)
		// Nothing shows that a member serves this watch, so the copy is audited now and then.
		const readsPerCheck, checksAfterOutage = 2, 6
		audits := int64(2 * time.Minute / minAuditGap)
		if got := b.scans.Load(); got > readsPerCheck*(audits+checksAfterOutage) {
			t.Errorf("%d reads of the range for %d updates", got, n)
		}
	})
}

// Probes need no login, so they go on finding a quorum.
func TestAReaderIsToldWhileItsWatchCannotLogIn(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		g := etcdtest.StartGuard(t)
		cli, err := etcdx.New(g.Config())
		etcdtest.Check(t, err)
		defer func() { _ = cli.Close() }()
		g.Set(func(rules *etcdtest.GuardRules) { rules.Certificate = true })
		var updates, outages atomic.Int32
		go func() {
			for _, err := range ListWatch(t.Context(), cli, "p/") {
				if err == nil {
					updates.Add(1)
				} else if etcdx.IsTransient(err) {
					outages.Add(1)
				}
			}
		}()
		expect := func(when string, wantUpdates, wantOutages int32) {
			t.Helper()
			time.Sleep(30 * time.Second)
			if u, o := updates.Load(), outages.Load(); u != wantUpdates || o != wantOutages {
				t.Fatalf("%s: %d updates and %d outages, want %d and %d", when, u, o, wantUpdates, wantOutages)
			}
		}
		expect("at rest", 1, 0)
		g.Disconnect()
		expect("after a reconnection", 1, 0)

		g.On("Authenticate", 0, status.Error(codes.ResourceExhausted, "too many logins"))
		g.Revoke()
		g.Disconnect()
		expect("with no login", 1, 1)
		g.On("Authenticate", 0, nil)
		expect("with logins again", 2, 1)
	})
}
