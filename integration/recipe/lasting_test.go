package recipe_test

import (
	"context"
	"errors"
	"fmt"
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
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// aFewChecks is long enough for the readers of a client to check on etcd twice.
const aFewChecks = 5 * time.Second

var errUnheardOf = status.Error(codes.Unknown, "something new went wrong")

// A mirror runs a ListWatch in the background.
type mirror struct {
	e        *env
	copy     atomic.Value // a string
	listings atomic.Int64
	last     chan error // the error that ended the loop
}

func (e *env) startMirror(cli *client) *mirror {
	m := &mirror{e: e, last: make(chan error, 1)}
	ctx, cancel := context.WithCancel(e.ctx)
	go func() {
		defer close(m.last)
		r := &reader{copy: make(map[string]string)}
		for u, err := range recipe.ListWatch(ctx, cli.Client, e.name) {
			if err != nil && !etcdx.IsTransient(err) {
				m.last <- err
			}
			if u.Listed {
				m.listings.Add(1)
			}
			if err == nil {
				r.apply(u)
				m.copy.Store(fmt.Sprint(r.copy))
			}
		}
	}()
	e.Cleanup(func() {
		cancel()
		for range m.last {
		}
	})
	m.awaitCurrent()
	return m
}

func (m *mirror) awaitCurrent() {
	m.e.Helper()
	want := make(map[string]string)
	for _, kv := range m.e.list(m.e.name) {
		want[string(kv.Key)] = describe(kv)
	}
	m.e.eventually(func() error {
		if len(m.last) > 0 {
			m.e.Fatalf("the loop ended with %v", <-m.last)
		}
		if got := m.copy.Load(); got != fmt.Sprint(want) {
			return fmt.Errorf("the copy is\n%.500v\nwant\n%.500v", got, fmt.Sprint(want))
		}
		return nil
	})
}

// The password is changed back, since writing the client's field would be a data race.
func TestRecipesOutlastAPasswordThatIsWrongForAWhile(t *testing.T) {
	kit.SkipBehindProxy(t, "cannot renew a lease with auth on")
	t.Parallel()
	for name, disturb := range map[string]func(*client){
		"on the same connection": func(*client) {},
		"on a new connection":    func(cli *client) { cli.links[0].Reset() },
	} {
		t.Run(name, func(t *testing.T) {
			e, c := onOwn(t, cluster.Config{Auth: true})
			cli := e.newClientWith(c.AddUser("app", "password", e.name, cluster.ReadWrite))
			e.put(e.name+"/a", "host:1")
			m, res := e.startMirror(cli), e.resolve(cli)
			res.await("host:1")
			term := e.lock(cli, e.name+"lock", longTTL)
			e.register(cli, e.name+"service", "here", longTTL)

			e.check(kit.ErrOf(e.admin.UserChangePassword(e.ctx, "app", "another")))
			disturb(cli)
			time.Sleep(aFewChecks)
			e.check(kit.ErrOf(e.admin.UserChangePassword(e.ctx, "app", "password")))

			e.put(e.name+"/a", "host:2")
			e.delete(e.name + "service")
			e.awaitValue(e.name+"service", "here")
			m.awaitCurrent()
			res.await("host:2")
			e.check(context.Cause(term.Context()))
			e.check(term.Resign(e.ctx))
		})
	}
}

func TestListWatchOutlastsItsPermissionUntilItsWatchIsRefused(t *testing.T) {
	kit.SkipBehindProxy(t, "keeps its own watch when a client's connection breaks")
	e, c := onOwn(t, cluster.Config{Auth: true})
	cli := e.newClientWith(c.AddUser("former", "password", e.name, cluster.Read))
	m := e.startMirror(cli)
	e.put(e.name+"a", "")
	m.awaitCurrent()

	e.check(kit.ErrOf(e.admin.UserRevokeRole(e.ctx, "former", "former")))
	time.Sleep(aFewChecks)
	e.put(e.name+"b", "")
	m.awaitCurrent()

	cli.links[0].Reset()
	if err := receive(e, m.last, "the refusal"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Fatalf("got %v", err)
	}
}

func TestRecipesWorkAfterTheContextInTheConfigHasEnded(t *testing.T) {
	e := onShared(t)
	signaled, signal := context.WithCancel(e.ctx)
	cfg := e.cluster.ClientConfig()
	cfg.Context = signaled
	cli := e.newClientWith(cfg)
	m, res, once := e.startMirror(cli), e.resolve(cli), e.newOnce(cli)
	term, reg := e.lock(cli, e.name+"lock", longTTL), e.register(cli, e.name+"service", "here", longTTL)
	signal()

	cli.loseFirstReplies()
	e.mustCount(once, "key")
	e.check(term.Resign(e.ctx))
	e.wantNoKeys(e.name + "lock")
	e.revoke(e.get(e.name + "service").Lease)
	e.awaitValue(e.name+"service", "here")
	e.check(errors.Join(e.lock(cli, e.name+"lock", longTTL).Resign(e.ctx), reg.Close(), once.Close()))
	e.put(e.name+"/a", "host:1")
	m.awaitCurrent()
	res.await("host:1")

	_ = cli.Close()
	if err := receive(e, m.last, "the loop to end"); etcdx.Classify(err) != etcdx.ClassClosed {
		t.Fatalf("after Close, got %v", err)
	}
}

// A refusingWatcher ends each watch at once, for a reason that etcdx does not know.
type refusingWatcher struct {
	clientv3.Watcher
	refusing *atomic.Bool
	refusals *atomic.Int64
}

func (w refusingWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if !w.refusing.Load() {
		return w.Watcher.Watch(ctx, key, opts...)
	}
	w.refusals.Add(1)
	ch := make(chan clientv3.WatchResponse, 1)
	ch <- clientv3.WatchResponse{Canceled: true, CancelReason: errUnheardOf.Error()}
	close(ch)
	return ch
}

// refuseWatches has c's watches fail until the result is called, which first waits
// for several to have been tried.
func (e *env) refuseWatches(c *client) (relent func()) {
	w := refusingWatcher{c.Watcher, new(atomic.Bool), new(atomic.Int64)}
	w.refusing.Store(true)
	c.Watcher = w
	return func() {
		e.Helper()
		e.eventually(func() error {
			if n := w.refusals.Load(); n < 4 {
				return fmt.Errorf("only %d watches were tried", n)
			}
			return nil
		})
		w.refusing.Store(false)
	}
}

func TestATermOutlastsAGuardThatFails(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	relent := e.refuseWatches(cli)
	term := e.lead(cli, longTTL)
	cli.setHook(func(context.Context, any, func() error) error { return errUnheardOf })
	relent()
	e.check(context.Cause(term.Context()))

	cli.hook.Store(nil)
	e.delete(e.name+"/", clientv3.WithPrefix())
	receive(e, term.Context().Done(), "the term to end with its key")
}

func TestListWatchResumesAWatchThatFailedWithoutListing(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	relent := e.refuseWatches(cli)
	m := e.startMirror(cli)
	e.put(e.name+"a", "")
	relent()
	m.awaitCurrent()
	if n := m.listings.Load(); n != 1 {
		t.Fatalf("there were %d listings", n)
	}
}

func TestRegisterWritesNothingForAWatchThatFailed(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	relent := e.refuseWatches(cli)
	reg := e.register(cli, e.name, "here", longTTL)
	writes := cli.countTxns() // which a space alarm would refuse
	relent()
	if writes.Load() > 0 || len(reg.Changed()) > 0 {
		t.Fatalf("there were %d writes and %d signals", writes.Load(), len(reg.Changed()))
	}
	e.delete(e.name)
	e.awaitValue(e.name, "here")
}

func TestResignTriesAgainWhenCalledAfterARefusal(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	term := e.lead(cli, longTTL)
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		if _, ok := req.(*pb.LeaseRevokeRequest); ok {
			return rpctypes.ErrGRPCPermissionDenied
		}
		return send()
	})
	if err := term.Resign(e.ctx); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Fatalf("got %v", err)
	}
	cli.hook.Store(nil)
	e.check(term.Resign(e.ctx))
	e.wantNoKeys(e.name)
}
