package recipe_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

func (e *env) receipts() string { return e.name + "receipts/" }

// newOnce returns a Once that has a receipt, so that a commit is one request.
func (e *env) newOnce(cli *client) *recipe.Once {
	e.Helper()
	once := recipe.NewOnce(cli.Client, e.receipts())
	_, err := once.Commit(e.ctx, nil, nil, nil)
	e.check(err)
	return once
}

// count commits a put, so that the key's version tells how often it was applied.
func (e *env) count(ctx context.Context, once *recipe.Once, key string) (recipe.Outcome, error) {
	return once.Commit(ctx, nil, []clientv3.Op{clientv3.OpPut(e.name+key, "")}, nil)
}

func (e *env) mustCount(once *recipe.Once, key string) recipe.Outcome {
	e.Helper()
	outcome, err := e.count(e.ctx, once, key)
	e.check(err)
	return outcome
}

func (e *env) wantCount(key string, want int64) {
	e.Helper()
	var got int64
	if kv := e.get(e.name + key); kv != nil {
		got = kv.Version
	}
	if got != want {
		e.Fatalf("%s was applied %d times, want %d", key, got, want)
	}
}

// countWithoutReceipt is mustCount for when the receipt has gone unnoticed. An
// attempt that is merely slow then leaves the commit in doubt.
func (e *env) countWithoutReceipt(once *recipe.Once, key string) {
	e.Helper()
	start := time.Now()
	_, err := e.count(e.ctx, once, key)
	if etcdx.MaybeApplied(err) && time.Since(start) >= hedgeDelay {
		_, err = e.count(e.ctx, once, key)
	}
	e.check(err)
}

func TestOnceAnswersLikeATxnInOneRoundTrip(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	calls := cli.countTxns()
	key := e.name + "key"
	ops := []clientv3.Op{clientv3.OpPut(key, "value"), clientv3.OpGet(key)}
	for _, want := range []struct {
		otherwise []clientv3.Op
		succeeded bool
		responses int
	}{{nil, true, 2}, {ops[1:], false, 1}, {ops, false, 2}} {
		var got recipe.Outcome
		e.eventually(func() (err error) {
			calls.Store(0)
			start := time.Now()
			cmp := clientv3.Compare(clientv3.Version("absent"), map[bool]string{true: "=", false: ">"}[want.succeeded], 0)
			got, err = once.Commit(e.ctx, []clientv3.Cmp{cmp}, ops, want.otherwise)
			if e.check(err); time.Since(start) >= hedgeDelay {
				return errors.New("the cluster is too slow to count as healthy")
			}
			return nil
		})
		resp := got.Response
		if calls.Load() != 1 || got.Succeeded != want.succeeded || resp.Succeeded != want.succeeded || resp.Header.Revision != got.Revision || len(resp.Responses) != want.responses {
			t.Fatalf("got %+v in %d requests, want %+v", got, calls.Load(), want)
		}
		if kv := resp.Responses[want.responses-1].GetResponseRange().Kvs[0]; string(kv.Value) != "value" || want.responses == 2 && kv.ModRevision != got.Revision {
			t.Fatalf("at revision %d it read %v", got.Revision, kv)
		}
	}
}

func TestOnceReadsTheOutcomeOfALostReplyFromItsReceipt(t *testing.T) {
	t.Parallel()
	for _, succeeds := range []bool{true, false} {
		t.Run(fmt.Sprint("succeeds=", succeeds), func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			once := e.newOnce(cli)
			cli.loseFirstReplies()
			// Either branch turns the comparison round.
			key, op := e.name+"key", map[bool]string{true: "=", false: ">"}[succeeds]
			put := []clientv3.Op{clientv3.OpPut(key, "")}
			got, err := once.Commit(e.ctx, []clientv3.Cmp{clientv3.Compare(clientv3.Version(key), op, 0)}, put, put)
			e.check(err)
			if want := (recipe.Outcome{Succeeded: succeeds, Revision: e.get(key).ModRevision}); got != want {
				t.Fatalf("got %+v, want %+v", got, want)
			}
			e.wantCount("key", 1)
			e.mustCount(once, "key")
			e.wantCount("key", 2)
		})
	}
}

func TestOnceReadsTheOutcomeOfAReplyThatIsTooLarge(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"large", strings.Repeat("v", 20_000))
	cfg := e.cluster.ClientConfig()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 10_000, 10_000
	ops := []clientv3.Op{clientv3.OpPut(e.name+"key", ""), clientv3.OpGet(e.name + "large")}
	if got, err := e.newOnce(e.newClientWith(cfg)).Commit(e.ctx, nil, ops, nil); err != nil || !got.Succeeded {
		t.Fatalf("got %+v, %v", got, err)
	}
	e.wantCount("key", 1)
}

func TestOnceAppliesNoAttemptThatArrivesLate(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(e *env, once *recipe.Once){
		"at once":             func(*env, *recipe.Once) {},
		"after other commits": func(e *env, once *recipe.Once) { e.mustCount(once, "other") },
		"after Close":         func(e *env, once *recipe.Once) { e.check(once.Close()) },
		"after the receipt has expired": func(e *env, once *recipe.Once) {
			e.revoke(e.awaitKeys(e.receipts(), 1)[0].Lease)
		},
		"after the receipt was deleted": func(e *env, once *recipe.Once) { e.delete(e.receipts(), clientv3.WithPrefix()) },
		"after the receipt was deleted and created again": func(e *env, once *recipe.Once) {
			kv := e.awaitKeys(e.receipts(), 1)[0]
			e.delete(string(kv.Key))
			e.put(string(kv.Key), "", clientv3.WithLease(clientv3.LeaseID(kv.Lease)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			once := recipe.NewOnce(cli.Client, e.receipts())
			// The first attempt hangs, so only one sent beside it can finish.
			var mu sync.Mutex
			var sent []*pb.TxnRequest
			var hung atomic.Bool
			cli.onTxn(func(ctx context.Context, _ int, req *pb.TxnRequest, send func() error) error {
				mu.Lock()
				sent = append(sent, req)
				mu.Unlock()
				if string(req.Success[0].GetRequestPut().GetKey()) == e.name+"key" && !hung.Swap(true) {
					<-ctx.Done()
				}
				return send()
			})
			e.mustCount(once, "key")
			meanwhile(e, once)
			for _, req := range sent { // the receipt's creation as well
				_ = e.replay(req)
			}
			e.wantCount("key", 1)
			if name != "after Close" {
				e.countWithoutReceipt(once, "key")
				e.wantCount("key", 2)
			}
		})
	}
}

func TestOnceReportsFailedComparisonsOnlyIfNoLateAttemptCanPassThem(t *testing.T) {
	t.Parallel()
	for name, overtakes := range map[string]bool{"it comes after the commit": false, "it comes just after the failure": true} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			once := e.newOnce(cli)
			held := make(chan *pb.TxnRequest, 1)
			arrive := sync.OnceFunc(func() {
				_, _ = e.admin.Put(e.ctx, e.name+"ready", "")
				_ = e.replay(<-held)
			})
			cli.onTxn(func(_ context.Context, nth int, req *pb.TxnRequest, send func() error) error {
				if nth == 1 {
					held <- req
					return status.Error(codes.DeadlineExceeded, "an interceptor's own timeout")
				}
				err := send()
				if overtakes {
					arrive()
				}
				return err
			})
			ready := []clientv3.Cmp{clientv3.Compare(clientv3.Version(e.name+"ready"), ">", 0)}
			got, err := once.Commit(e.ctx, ready, []clientv3.Op{clientv3.OpPut(e.name+"key", "")}, nil)
			if e.check(err); got.Succeeded != overtakes {
				t.Fatalf("got %+v", got)
			}
			arrive()
			e.wantCount("key", map[bool]int64{true: 1}[overtakes])
		})
	}
}

func TestOnceAfterACommitWasAbandoned(t *testing.T) {
	t.Parallel()
	for name, arrivesFirst := range map[string]bool{"and arrives before the next": true, "and arrives after the next": false} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			once := e.newOnce(cli)
			ctx, cancel := context.WithCancel(e.ctx)
			defer cancel()
			held := make(chan *pb.TxnRequest, 1)
			cli.onTxn(func(_ context.Context, nth int, req *pb.TxnRequest, send func() error) error {
				if nth > 1 {
					return send()
				}
				cancel()
				held <- req
				return errReplyLost
			})
			if _, err := e.count(ctx, once, "abandoned"); !errors.Is(err, context.Canceled) || !etcdx.MaybeApplied(err) {
				t.Fatalf("got %v, with MaybeApplied=%t", err, etcdx.MaybeApplied(err))
			}
			req := <-held
			var want int64
			if arrivesFirst {
				e.check(e.replay(req))
				want = 1
			}
			e.mustCount(once, "next")
			e.check(e.replay(req))
			e.wantCount("abandoned", want)
			e.wantCount("next", 1)
		})
	}
}

func TestOnceNeverDeniesWhatItMayHaveApplied(t *testing.T) {
	t.Parallel()
	for name, second := range map[string]func(e *env, send func() error) error{
		"the receipt expires before it is read": func(e *env, send func() error) error {
			if kvs := e.list(e.receipts()); len(kvs) > 0 {
				_, _ = e.admin.Revoke(e.ctx, clientv3.LeaseID(kvs[0].Lease))
			}
			return send()
		},
		"a later attempt is refused": func(*env, func() error) error { return rpctypes.ErrGRPCPermissionDenied },
	} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			once := e.newOnce(cli)
			applied := make(chan struct{})
			cli.onTxn(func(_ context.Context, nth int, _ *pb.TxnRequest, send func() error) error {
				if nth > 1 {
					<-applied
					return second(e, send)
				}
				defer close(applied)
				_ = send()
				return errReplyLost
			})
			if _, err := e.count(e.ctx, once, "key"); !etcdx.MaybeApplied(err) {
				t.Fatalf("got %v, want an error that may have been applied", err)
			}
			e.wantCount("key", 1)
		})
	}
}

func TestOncePassesOnARefusal(t *testing.T) {
	e := onShared(t)
	once := e.newOnce(e.newClient())
	_, err := once.Commit(e.ctx, nil, []clientv3.Op{clientv3.OpPut(e.name+"key", "", clientv3.WithLease(1))}, nil)
	if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Fatalf("got %v", err)
	}
	e.mustCount(once, "key")
	e.wantCount("key", 1)
}

func TestOnceTakesAsManyOperationsAsTheDocsSay(t *testing.T) {
	e := onShared(t)
	once := e.newOnce(e.newClient())
	gets := slices.Repeat([]clientv3.Op{clientv3.OpGet(e.name)}, 128)
	deletes := slices.Repeat([]clientv3.Op{clientv3.OpDelete(e.name)}, 27)
	for _, tc := range []struct {
		then, otherwise []clientv3.Op
		want            error
	}{
		{gets[:127], gets[:127], nil},
		{gets, nil, rpctypes.ErrTooManyOps},
		{gets[:100], deletes[:26], nil},
		{gets[:100], deletes, rpctypes.ErrTooManyOps},
	} {
		if _, err := once.Commit(e.ctx, nil, tc.then, tc.otherwise); !errors.Is(err, tc.want) {
			t.Errorf("%d and %d operations: got %v, want %v", len(tc.then), len(tc.otherwise), err, tc.want)
		}
	}
}

func TestOnceKeepsFewReceiptsOnALease(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	for range 20 {
		e.mustCount(once, "key")
	}
	lease, err := e.admin.TimeToLive(e.ctx, clientv3.LeaseID(e.awaitKeys(e.receipts(), 1)[0].Lease))
	if e.check(err); lease.GrantedTTL != 60 {
		t.Fatalf("the receipt's lease is %+v", lease)
	}

	const commits, limit = 300, 256
	full := make(chan struct{})
	cli.onTxn(func(_ context.Context, nth int, _ *pb.TxnRequest, send func() error) error {
		if nth == limit {
			close(full)
		}
		<-full
		return send()
	})
	var running sync.WaitGroup
	for range commits {
		running.Go(func() {
			if _, err := e.count(e.ctx, once, "key"); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	e.wantCount("key", 20+commits)
	if n := len(e.list(e.receipts())); n > limit {
		t.Fatalf("there are %d receipts", n)
	}
	e.check(once.Close())
	e.wantNoKeys(e.receipts())
	if _, err := e.count(e.ctx, once, "key"); err == nil {
		t.Fatal("a commit after Close succeeded")
	}
	e.wantNoKeys(e.receipts())
}

// shortLeases spares a test the minute that receipts last.
type shortLeases struct{ clientv3.Lease }

func (l shortLeases) Grant(ctx context.Context, _ int64) (*clientv3.LeaseGrantResponse, error) {
	return l.Lease.Grant(ctx, int64(shortTTL.Seconds()))
}

func TestOnceRenewsItsReceiptsAndOutlastsTheirExpiry(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	cli.Lease = shortLeases{cli.Lease}
	once := e.newOnce(cli)
	clock, err := e.admin.Grant(e.ctx, int64(shortTTL.Seconds())+1)
	e.check(err)
	e.put(e.name+"clock", "", clientv3.WithLease(clock.ID))
	e.awaitKeys(e.name+"clock", 0)
	e.awaitKeys(e.receipts(), 1)

	cli.cutOff()
	e.awaitKeys(e.receipts(), 0)
	// The commit begins in the outage, where its first request is lost.
	cli.onTxn(func(_ context.Context, nth int, _ *pb.TxnRequest, send func() error) error {
		if nth > 1 {
			return send()
		}
		cli.reconnect()
		return errReplyLost
	})
	e.mustCount(once, "key")
	e.wantCount("key", 1)
}

func TestOnceCarriesOnInARestoredCluster(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	cli := e.newClient()
	once := e.newOnce(cli)
	backup := c.CopyFolders()
	e.mustCount(once, "lost")
	e.mustCount(once, "lost")
	c.RestoreFolders(backup)
	c.Leader()
	e.eventually(func() error { _, err := cli.Get(e.ctx, "absent"); return err })
	e.countWithoutReceipt(once, "key")
	cli.loseFirstReplies()
	e.mustCount(once, "key")
	e.wantCount("key", 2)
	e.wantCount("lost", 0)
}

func TestOnceCommitsEachOnceAcrossLeaderFailures(t *testing.T) {
	e, c := onOwn(t, cluster.Config{Size: 3})
	once := e.newOnce(e.newClient())
	const writers = 4
	var counts [writers]atomic.Int64
	var slowest atomic.Int64
	ctx, stop := context.WithCancel(e.ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	for i := range writers {
		running.Go(func() {
			for tick := time.Tick(50 * time.Millisecond); ctx.Err() == nil; <-tick {
				start := time.Now()
				if _, err := e.count(e.ctx, once, fmt.Sprint(i)); err != nil {
					t.Error(err)
					return
				}
				counts[i].Add(1)
				slowest.Store(max(slowest.Load(), int64(time.Since(start))))
			}
		})
	}
	awaitCommits := func() {
		for i := range writers {
			from := counts[i].Load()
			e.eventually(func() error {
				if counts[i].Load() < from+2 {
					return errors.New("a writer is stuck")
				}
				return nil
			})
		}
	}
	for _, fault := range []struct {
		name        string
		cause, mend func(*cluster.Member)
	}{
		{"frozen", (*cluster.Member).Freeze, (*cluster.Member).Thaw}, // it wakes with attempts in hand
		{"killed", (*cluster.Member).Kill, func(*cluster.Member) {}},
	} {
		awaitCommits()
		leader, start := c.Leader(), time.Now()
		slowest.Store(0)
		fault.cause(leader)
		c.Leader()
		election := time.Since(start)
		awaitCommits()
		t.Logf("leader %s: the election took %v, and the slowest commit %v", fault.name, election, time.Duration(slowest.Load()))
		// A commit that waited for etcd to give up would take 7 s.
		if limit := max(election+4*time.Second, 6500*time.Millisecond); time.Duration(slowest.Load()) > limit {
			t.Errorf("leader %s: a commit took over %v", fault.name, limit)
		}
		fault.mend(leader)
		c.Leader()
	}
	stop()
	running.Wait()
	for i := range writers {
		e.wantCount(fmt.Sprint(i), counts[i].Load())
	}
}
