package recipe_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

// windDown is how long a program's work takes to stop.
const windDown = time.Second

func (e *env) wantNoWin(campaign <-chan campaignResult, during time.Duration) {
	e.Helper()
	select {
	case res := <-campaign:
		e.Fatalf("a candidate returned %+v out of turn", res)
	case <-time.After(during):
	}
}

func TestALeaderThatShutsDownKeepsItsKeyUntilItResigns(t *testing.T) {
	e := onShared(t)
	ctx, cancel := context.WithCancelCause(e.ctx)
	first := e.awaitWin(e.campaign(ctx, e.newClient(), "first", longTTL))
	second := e.campaign(e.ctx, e.newClient(), "second", longTTL)
	e.awaitQueue("first", "second")

	why := errors.New("shutting down")
	cancel(why)
	if cause := context.Cause(first.Context()); !errors.Is(cause, why) {
		t.Fatalf("the cause is %v", cause)
	}
	e.wantNoWin(second, windDown)
	e.check(first.Resign(e.ctx))
	e.awaitWin(second)
}

func TestALeaderThatShutsDownAndNeverResignsExpires(t *testing.T) {
	e := onShared(t)
	ctx, cancel := context.WithCancel(e.ctx)
	e.awaitWin(e.campaign(ctx, e.newClient(), "first", shortTTL))
	cancel()
	e.lead(e.newClient(), longTTL)
}

// A restart gives the lease its whole TTL again, and the work may need that time.
func TestALeaderThatLostTouchKeepsItsKeyUntilItResigns(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	cli := e.newClient()
	first := e.lead(cli, 2*shortTTL)
	var revokes atomic.Int64
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		if _, ok := req.(*pb.LeaseRevokeRequest); ok {
			revokes.Add(1)
		}
		return send()
	})
	c.Members[0].Kill()
	receive(e, first.Context().Done(), "the term to end")
	c.Restart(c.Members[0])
	e.eventually(func() error { _, err := cli.Get(e.ctx, "absent"); return err })
	if revokes.Load() > 0 {
		t.Fatal("the lease was revoked before Resign")
	}
	e.check(first.Resign(e.ctx))
	e.wantNoKeys(e.name)
}

func TestARegistrationThatShutsDownSaysSoBeforeItsKeyGoes(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	reg, err := recipe.Register(ctx, cli.Client, e.name, "", longTTL)
	e.check(err)
	atRevoke := make(chan error, 10)
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		if _, ok := req.(*pb.LeaseRevokeRequest); ok {
			atRevoke <- reg.Err()
		}
		return send()
	})
	cancel()
	if err := receive(e, atRevoke, "the revocation"); !errors.Is(err, context.Canceled) {
		t.Fatalf("Err was %v", err)
	}
	e.awaitKeys(e.name, 0)
}

func TestOnceCloseLeavesARunningCommitItsReceipt(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	closed, woundDown := make(chan error, 1), make(chan struct{})
	cli.onTxn(func(_ context.Context, nth int, _ *pb.TxnRequest, send func() error) error {
		if nth > 1 {
			<-woundDown
			return send()
		}
		defer close(woundDown)
		_ = send()
		go func() { closed <- once.Close() }()
		time.Sleep(windDown)
		return errReplyLost
	})
	e.mustCount(once, "key")
	e.wantCount("key", 1)
	e.check(receive(e, closed, "Close"))
	e.wantNoKeys(e.receipts())
}

func TestShuttingDownWithNoQuorumIsQuiet(t *testing.T) {
	e, c := onOwn(t, cluster.Config{Size: 3})
	core, warnings := observer.New(zap.WarnLevel)
	cfg := c.ClientConfig()
	cfg.Logger = zap.New(core)
	cli := e.newClientWith(cfg)

	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	var running sync.WaitGroup
	running.Go(func() { e.drain(ctx, cli) })
	reg, term, once := e.register(cli, e.name+"service", "", longTTL), e.lead(cli, longTTL), e.newOnce(cli)

	var revoking sync.Map
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		if revoke, ok := req.(*pb.LeaseRevokeRequest); ok {
			if _, copied := revoking.Swap(revoke.ID, true); copied {
				t.Error("a revocation was sent beside another")
			}
			defer revoking.Delete(revoke.ID)
		}
		return send()
	})
	for _, m := range c.Followers() {
		m.Kill()
	}
	warnings.TakeAll()

	cancel()
	resign := func() error {
		ctx, cancel := context.WithTimeout(e.ctx, 5*time.Second)
		defer cancel()
		return term.Resign(ctx)
	}
	for _, stop := range []func() error{reg.Close, resign, once.Close} {
		running.Go(func() {
			if err := stop(); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v with no quorum", err)
			}
		})
	}
	running.Wait()
	_ = cli.Close()

	var lines string
	retries := warnings.FilterMessageSnippet("retrying").All()
	for _, entry := range retries {
		lines += fmt.Sprintln(entry.ContextMap()["method"], entry.ContextMap()["error"])
	}
	t.Logf("%d warnings of retries, among %d lines", len(retries), warnings.Len())
	if len(retries) > 8 {
		t.Errorf("too many warnings:\n%s", lines)
	}
}
