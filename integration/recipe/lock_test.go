package recipe_test

import (
	"context"
	"errors"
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
