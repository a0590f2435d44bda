package recipe_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

func (e *env) register(cli *client, key, value string, ttl time.Duration) *recipe.Registration {
	e.Helper()
	reg, err := recipe.Register(e.ctx, cli.Client, key, value, ttl)
	e.check(err)
	return reg
}

// awaitErr relies on Changed alone, so it fails if a change is not signaled.
func (e *env) awaitErr(reg *recipe.Registration, want error) {
	e.Helper()
	for !errors.Is(reg.Err(), want) {
		receive(e, reg.Changed(), fmt.Sprintf("Err to go from %v to %v", reg.Err(), want))
	}
}

func (e *env) awaitValue(key, want string) {
	e.Helper()
	e.eventually(func() error {
		if kv := e.get(key); kv == nil || string(kv.Value) != want {
			return fmt.Errorf("%s is %v, want %q", key, kv, want)
		}
		return nil
	})
}

func TestRegisterPutsTheKeyBackAndReportsTheGap(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		remove    func(e *env, lease int64)
		sameLease bool
	}{
		"deleted":      {func(e *env, _ int64) { e.delete(e.name) }, true},
		"value edited": {func(e *env, _ int64) { e.put(e.name, "other", clientv3.WithIgnoreLease()) }, true},
		"revoked":      {func(e *env, lease int64) { e.revoke(lease) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			reg := e.register(cli, e.name, "mine", longTTL)
			before := e.get(e.name)
			if before == nil || reg.Err() != nil || len(reg.Changed()) > 0 {
				t.Fatalf("at first the key is %v, Err is %v, and there are %d signals", before, reg.Err(), len(reg.Changed()))
			}
			proceed := make(chan struct{})
			cli.onTxn(func(ctx context.Context, _ int, _ *pb.TxnRequest, send func() error) error {
				select {
				case <-proceed:
				case <-ctx.Done():
				}
				return send()
			})
			tc.remove(e, before.Lease)
			if receive(e, reg.Changed(), "the gap"); reg.Err() == nil {
				t.Fatal("Err is nil during the gap")
			}
			close(proceed)
			e.awaitErr(reg, nil)
			if after := e.get(e.name); after == nil || string(after.Value) != "mine" || (after.Lease == before.Lease) != tc.sameLease {
				t.Fatalf("the key went from %v to %v", before, after)
			}
			e.check(reg.Close())
			e.wantNoKeys(e.name)
		})
	}
}

func TestRegisterSaysSoBeforeItsLeaseExpiresAndGrantsAnother(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	reg := e.register(cli, e.name, "", shortTTL)
	cli.cutOff()
	e.awaitKeys(e.name, 0)
	if err := reg.Err(); !errors.Is(err, etcdx.ErrLeaseUncertain) {
		t.Fatalf("the key has expired, and Err is %v", err)
	}
	cli.reconnect()
	e.awaitErr(reg, nil)
	e.awaitKeys(e.name, 1)
}

func TestRegisterKeepsALeaseThatSurvivedAnOutage(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	reg := e.register(e.newClient(), e.name, "", 2*shortTTL)
	before := e.get(e.name)
	c.Members[0].Kill()
	e.awaitErr(reg, etcdx.ErrLeaseUncertain)
	c.Restart(c.Members[0]) // which starts the TTL again
	e.awaitErr(reg, nil)
	if after := e.get(e.name); after == nil || after.ModRevision != before.ModRevision {
		t.Fatalf("the key went from %v to %v", before, after)
	}
}

func TestRegisterPutsTheKeyIntoARestoredCluster(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	backup := c.CopyFolders()
	reg := e.register(e.newClient(), e.name, "mine", shortTTL)
	c.RestoreFolders(backup)
	c.Leader()
	e.awaitValue(e.name, "mine")
	receive(e, reg.Changed(), "the gap")
	e.awaitErr(reg, nil)
}

func TestRegisterPutsTheKeyIntoARebuiltCluster(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	reg := e.register(e.newClient(), e.name, "mine", longTTL)
	c.Rebuild()
	e.awaitValue(e.name, "mine")
	e.awaitErr(reg, nil)
}

func TestRegisterPutsTheKeyBackWhenARestoreKeepsOnlyItsLease(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	cli := e.newClient()
	restore := e.backUpBeforeFirstTxn(c, cli)
	reg := e.register(cli, e.name, "mine", longTTL)
	restore()
	receive(e, reg.Changed(), "the gap")
	e.awaitValue(e.name, "mine")
}

func TestRegisterWaitsForAnotherRegistrationOfTheKey(t *testing.T) {
	e := onShared(t)
	first := e.register(e.newClient(), e.name, "first", longTTL)
	before := e.get(e.name)
	second := e.register(e.newClient(), e.name, "second", longTTL)
	third := e.register(e.newClient(), e.name, "third", longTTL)
	if err := second.Err(); !errors.Is(err, recipe.ErrKeyTaken) {
		t.Fatalf("the second has Err %v", err)
	}
	e.check(third.Close())
	if after := e.get(e.name); after == nil || after.ModRevision != before.ModRevision || first.Err() != nil {
		t.Fatalf("the key went from %v to %v, and the first has Err %v", before, after, first.Err())
	}
	e.check(first.Close())
	e.awaitErr(second, nil)
	e.awaitValue(e.name, "second")
}

func TestRegisterLeavesAKeyThatSomeoneOverwrote(t *testing.T) {
	e := onShared(t)
	reg := e.register(e.newClient(), e.name, "mine", longTTL)
	revision := e.put(e.name, "theirs")
	e.awaitErr(reg, recipe.ErrKeyTaken)
	e.check(reg.Close())
	if kv := e.get(e.name); kv == nil || kv.ModRevision != revision {
		t.Fatalf("the key is %v, want it as written at %d", kv, revision)
	}
}

func TestRegistrationCloseRemovesTheKeyAfterTheContextHasEnded(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	cli.loseFirstReplies()
	ctx, cancel := context.WithCancel(e.ctx)
	reg, err := recipe.Register(ctx, cli.Client, e.name, "", longTTL)
	cancel()
	e.check(err)
	e.check(reg.Close())
	e.wantNoKeys(e.name)
	e.check(reg.Close())
	for range reg.Changed() { // it is closed
	}
	if err := reg.Err(); !errors.Is(err, context.Canceled) {
		t.Fatalf("Err is %v", err)
	}
}

func TestRegistrationCloseReportsAnOutageAndRemovesTheKeyLater(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	reg := e.register(cli, e.name, "", longTTL)
	cli.cutOff()
	if err := reg.Close(); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("Close returned %v", err)
	}
	cli.reconnect()
	e.awaitKeys(e.name, 0)
}

func TestRegisterIsNotUndoneByALatePut(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	sent := cli.recordFirstTxn()
	e.check(e.register(cli, e.name, "", longTTL).Close())
	if err := e.replay(<-sent); etcdx.Classify(err) != etcdx.ClassLeaseNotFound {
		t.Fatalf("the late put got %v", err)
	}
	e.wantNoKeys(e.name)
}
