package recipe_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/recipe"
)

func (e *env) lock(cli *client, prefix string, ttl time.Duration) *recipe.Term {
	e.Helper()
	term, err := recipe.Lock(e.ctx, cli.Client, prefix, ttl)
	e.check(err)
	return term
}

func (e *env) queueForLock(ctx context.Context, cli *client) <-chan campaignResult {
	done := make(chan campaignResult, 1)
	go func() {
		term, err := recipe.Lock(ctx, cli.Client, e.name, longTTL)
		done <- campaignResult{term, err}
	}()
	return done
}

func TestALockIsRenewedAfterItsContextHasEnded(t *testing.T) {
	e := onShared(t)
	ctx, cancel := context.WithCancel(e.ctx)
	term, err := recipe.Lock(ctx, e.newClient().Client, e.name, 2*shortTTL)
	cancel()
	e.check(err)

	clock, err := e.admin.Grant(e.ctx, int64(2*shortTTL.Seconds())+1)
	e.check(err)
	e.put(e.name+"clock", "", clientv3.WithLease(clock.ID))
	e.awaitKeys(e.name+"clock", 0)
	if cause := context.Cause(term.Context()); cause != nil || !e.fenceHolds(term) {
		t.Fatalf("the lock is lost, with cause %v", cause)
	}
	e.check(term.Resign(e.ctx))
	e.wantNoKeys(e.name)
}

func TestALockEndsBeforeTheNextHolderHasIt(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lock(cli, e.name, shortTTL)
	cli.cutOff()
	second := e.lock(e.newClient(), e.name, longTTL)
	if cause := context.Cause(first.Context()); !errors.Is(cause, etcdx.ErrLeaseUncertain) || second.Revision() <= first.Revision() {
		t.Fatalf("the first has cause %v and revision %d, and the second %d", cause, first.Revision(), second.Revision())
	}
}

func TestLockGivesUpOnTimeAndLeavesNoKey(t *testing.T) {
	t.Parallel()
	for name, away := range map[string]bool{"with etcd there": false, "with etcd away": true} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			e.lock(e.newClient(), e.name, longTTL)
			cli := e.newClient()
			ctx, cancel := context.WithCancel(e.ctx)
			defer cancel()
			waiter := e.queueForLock(ctx, cli)
			e.awaitKeys(e.name, 2)
			if away {
				cli.cutOff()
			}
			cancel()
			if res := receive(e, waiter, "Lock to return"); !errors.Is(res.err, context.Canceled) {
				t.Fatalf("got %+v", res)
			}
			cli.reconnect()
			e.awaitKeys(e.name, 1)
		})
	}
	t.Run("with etcd away from the start", func(t *testing.T) {
		e := onShared(t)
		cli := e.newClient()
		cli.cutOff()
		ctx, cancel := context.WithTimeout(e.ctx, time.Second)
		defer cancel()
		if res := receive(e, e.queueForLock(ctx, cli), "Lock to return"); !errors.Is(res.err, context.DeadlineExceeded) {
			t.Fatalf("got %+v", res)
		}
	})
}

func TestLockSharesAQueueWithUpstreamsMutex(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lock(cli, e.name, longTTL)
	mutex := concurrency.NewMutex(e.newSession(cli), e.name)
	if err := mutex.TryLock(e.ctx); !errors.Is(err, concurrency.ErrLocked) {
		t.Fatalf("TryLock gave %v", err)
	}
	second := make(chan error, 1)
	go func() { second <- mutex.Lock(e.ctx) }()
	e.awaitKeys(e.name, 2)
	third := e.queueForLock(e.ctx, cli)
	queue := e.awaitKeys(e.name, 3)

	e.check(first.Resign(e.ctx))
	e.check(receive(e, second, "upstream's turn"))
	e.wantNoWin(third, windDown)
	e.check(mutex.Unlock(e.ctx))
	if term := e.awaitWin(third); first.Revision() != queue[0].CreateRevision || term.Revision() != queue[2].CreateRevision {
		t.Fatalf("the revisions are %d and %d in the queue %v", first.Revision(), term.Revision(), queue)
	}
}

// wantLocked has TryLock fail for the key ahead, and leave neither a key nor a lease.
func (e *env) wantLocked(cli *client) {
	e.Helper()
	queue := e.awaitKeys(e.name, 1)
	sent := cli.recordFirstTxn()
	_, err := recipe.TryLock(e.ctx, cli.Client, e.name, longTTL)
	if !errors.Is(err, recipe.ErrLocked) || !strings.Contains(err.Error(), string(queue[0].Key)) {
		e.Fatalf("got %v, want ErrLocked with the key %s", err, queue[0].Key)
	}
	lease, err := e.admin.TimeToLive(e.ctx, clientv3.LeaseID((<-sent).Success[0].GetRequestPut().Lease))
	if e.check(err); lease.TTL > 0 || len(e.list(e.name)) != 1 {
		e.Fatalf("its lease has a TTL of %d, and the keys are %v", lease.TTL, e.list(e.name))
	}
}

func (e *env) tryLock(cli *client) *recipe.Term {
	e.Helper()
	term, err := recipe.TryLock(e.ctx, cli.Client, e.name, longTTL)
	e.check(err)
	return term
}

func TestTryLockSharesAQueueWithUpstreamsMutex(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	cli.links[0].Delay(100 * time.Millisecond) // so that the removal takes a while
	mutex := concurrency.NewMutex(e.newSession(cli), e.name)
	e.check(mutex.Lock(e.ctx))
	e.wantLocked(cli)
	e.check(mutex.Unlock(e.ctx))

	term := e.tryLock(cli)
	e.wantLocked(cli)
	if err := mutex.TryLock(e.ctx); !errors.Is(err, concurrency.ErrLocked) {
		t.Fatalf("upstream's TryLock gave %v", err)
	}
	e.check(term.Resign(e.ctx))
	e.check(mutex.TryLock(e.ctx))
}

func TestTryLockGivesTheSameAnswersAfterLostReplies(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	cli.loseFirstReplies()
	e.tryLock(cli)
	cli.loseFirstReplies()
	if _, err := recipe.TryLock(e.ctx, cli.Client, e.name, longTTL); !errors.Is(err, recipe.ErrLocked) || len(e.list(e.name)) != 1 {
		t.Fatalf("got %v, and the keys %v", err, e.list(e.name))
	}
}

func TestTryLockTellsAnAbsentEtcdFromAHeldLock(t *testing.T) {
	e := onShared(t)
	e.tryLock(e.newClient())
	cli := e.newClient()
	cli.cutOff()
	ctx, cancel := context.WithTimeout(e.ctx, time.Second)
	defer cancel()
	if _, err := recipe.TryLock(ctx, cli.Client, e.name, longTTL); errors.Is(err, recipe.ErrLocked) || !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v", err)
	}
}

func TestAKeyOnATermsLeaseGoesWithTheTerm(t *testing.T) {
	e := onShared(t)
	ctx, cancel := context.WithCancel(e.ctx)
	term, err := recipe.TryLock(ctx, e.newClient().Client, e.name, longTTL)
	cancel()
	e.check(err)
	if kv := e.awaitKeys(e.name, 1)[0]; string(kv.Key) != term.Key() || clientv3.LeaseID(kv.Lease) != term.Lease() {
		t.Fatalf("the term has the key %q and the lease %d, and etcd has %v", term.Key(), term.Lease(), kv)
	}
	e.put(e.name+"owner", "", clientv3.WithLease(term.Lease()))
	e.check(context.Cause(term.Context()))
	e.check(term.Resign(e.ctx))
	e.wantNoKeys(e.name)
}
