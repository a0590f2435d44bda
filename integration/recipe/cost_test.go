package recipe_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// Asked for fragments, etcd takes minutes over this delete. The test is not parallel,
// because it needs the processor.
func TestListWatchTakesAMassDeleteLikeAPlainWatch(t *testing.T) {
	cluster.Long(t)
	e := newEnv(t, cluster.Start(t, cluster.Config{}).Cluster)
	const keys = 50_000
	e.fill(e.name+strings.Repeat("k", 40), keys, "")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for u, err := range recipe.ListWatch(ctx, e.newClient().Client, e.name) {
		switch {
		case etcdx.IsTransient(err):
		case err != nil:
			t.Fatal(err)
		case len(u.Events) == 0:
		case u.Events[0].Type == clientv3.EventTypePut:
			_, err := e.admin.Delete(ctx, e.name, clientv3.WithPrefix())
			e.check(err)
			defer time.AfterFunc(kit.Patience, cancel).Stop()
		case u.Listed || len(u.Events) != keys:
			t.Fatalf("got %d deletes with Listed=%t", len(u.Events), u.Listed)
		default:
			return
		}
	}
}

func TestOnceSendsALargeCommitOnceOverAThinLink(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	sent := cli.countTxns()
	cli.links[0].Throttle(100_000)
	got, err := once.Commit(e.ctx, nil, []clientv3.Op{clientv3.OpPut(e.name+"key", strings.Repeat("v", 500_000))}, nil)
	if err != nil || got.Response == nil || sent.Load() != 1 {
		t.Fatalf("got %+v, %v after %d requests", got, err, sent.Load())
	}
}

func TestOnceSendsNoCopyWhileTheWholeLinkIsSilent(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	sent := cli.countTxns()
	cli.cutOff()
	ctx, cancel := context.WithTimeout(e.ctx, 5*hedgeDelay)
	defer cancel()
	if _, err := e.count(ctx, once, "key"); err == nil || sent.Load() != 1 {
		t.Fatalf("got %v after %d requests", err, sent.Load())
	}
}

// A write that names a lease has etcd check the user's permission on every key of
// that lease. One forbidden key among them shows whether it does.
func TestOnceSparesEtcdACheckOfEveryReceipt(t *testing.T) {
	if cluster.ThroughGRPCProxy() {
		t.Skip("with auth on, grpc-proxy cannot renew a lease")
	}
	e, c := onOwn(t, cluster.Config{Auth: true})
	once := e.newOnce(e.newClientWith(c.AddUser("writer", "password", e.name, cluster.ReadWrite)))
	e.put("forbidden", "", clientv3.WithLease(clientv3.LeaseID(e.awaitKeys(e.receipts(), 1)[0].Lease)))
	e.mustCount(once, "key")
	if kv := e.awaitKeys(e.receipts(), 1)[0]; kv.Lease == 0 {
		t.Fatal("the receipt has left its lease")
	}
}

func TestRecipesOnAnIdleStoreLeaveRequestProgressAnswered(t *testing.T) {
	if cluster.ThroughGRPCProxy() {
		t.Skip("grpc-proxy ignores progress requests")
	}
	t.Parallel()
	for name, start := range map[string]func(*env, *client){
		"Register": func(e *env, cli *client) { e.register(cli, e.name, "", longTTL) },
		"Campaign": func(e *env, cli *client) { e.lead(cli, longTTL) },
		"ListWatch": func(e *env, cli *client) {
			go e.drain(e.ctx, cli)
		},
	} {
		t.Run(name, func(t *testing.T) {
			e, c := onOwn(t, cluster.Config{})
			cli := e.newClient()
			own := cli.Watch(e.ctx, "the program's key")
			start(e, cli)
			e.eventually(func() error {
				if n := c.Metric(c.Members[0], "etcd_debugging_mvcc_watcher_total"); n != 2 {
					return fmt.Errorf("there are %v watches", n)
				}
				return nil
			})
			e.check(cli.RequestProgress(e.ctx))
			if resp := receive(e, own, "progress"); !resp.IsProgressNotify() {
				t.Fatalf("got %+v", resp)
			}
		})
	}
}

func TestManyReadersShareOneReadAndListNothingAfterAnOutage(t *testing.T) {
	e := onShared(t)
	const readers, keys = 50, 10
	e.fill(e.name+"quiet/", keys, "")
	e.fill(e.name+"busy/", keys, "")
	cli := e.newClient()
	var reads, listings atomic.Int64
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		if r, ok := req.(*pb.RangeRequest); ok && strings.HasPrefix(string(r.Key), e.name) {
			reads.Add(1)
			if r.Limit >= keys && !r.KeysOnly {
				listings.Add(1)
			}
		}
		return send()
	})

	ctx, cancel := context.WithCancel(e.ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	var stale, updates, events atomic.Int64
	for i := range readers {
		running.Go(func() {
			for u, err := range recipe.ListWatch(ctx, cli.Client, e.name+[]string{"quiet/", "busy/"}[i%2]) {
				if err != nil {
					stale.Add(1)
					continue
				}
				events.Add(int64(len(u.Events)))
				updates.Add(1)
			}
		})
	}
	await := func(what string, count *atomic.Int64, want int64) {
		t.Helper()
		e.eventually(func() error {
			if got := count.Load(); got < want {
				return fmt.Errorf("%d %s, want %d", got, what, want)
			}
			return nil
		})
	}
	await("updates", &updates, readers)

	reads.Store(0)
	listings.Store(0)
	time.Sleep(aFewChecks / 2)
	cli.cutOff()
	await("reports of the outage", &stale, readers)
	if n := reads.Load(); n >= readers/2 {
		t.Errorf("%d readers made %d reads at rest and in the outage", readers, n)
	}

	e.put(e.name+"busy/new", "")
	cli.reconnect()
	await("updates", &updates, 2*readers)
	await("events", &events, readers*keys+readers/2)
	if n := listings.Load(); n > 0 {
		t.Errorf("there were %d listings", n)
	}
}

// kine takes the range end "\x00" for "no end" only if the range starts there too.
func TestListWatchOfAllKeysDropsNoneWhereLaterPagesComeEmpty(t *testing.T) {
	e, _ := onOwn(t, cluster.Config{})
	e.fill(e.name, 501, "")
	cli := e.newClient()
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		if r, ok := req.(*pb.RangeRequest); ok && string(r.RangeEnd) == "\x00" && string(r.Key) != "\x00" {
			r.RangeEnd = r.Key
		}
		return send()
	})
	if u := e.newReader(e.ctx, cli, "").next(); len(u.Events) != 501 {
		t.Fatalf("got %d keys", len(u.Events))
	}
}
