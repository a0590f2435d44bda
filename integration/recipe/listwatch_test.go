package recipe_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// A reader pulls from a ListWatch, which stands still between pulls.
type reader struct {
	e      *env
	prefix string
	pull   func() (recipe.Update, error, bool)
	copy   map[string]string
}

func (e *env) newReader(ctx context.Context, cli *client, prefix string) *reader {
	return e.readerOf(recipe.ListWatch(ctx, cli.Client, prefix), prefix)
}

// readerOf holds updates to the keys under prefix.
func (e *env) readerOf(updates iter.Seq2[recipe.Update, error], prefix string) *reader {
	pull, stop := iter.Pull2(updates)
	e.Cleanup(stop)
	return &reader{e, prefix, pull, make(map[string]string)}
}

// drain runs a ListWatch to its end.
func (e *env) drain(ctx context.Context, cli *client) {
	for _, err := range recipe.ListWatch(ctx, cli.Client, e.name) {
		if err != nil && ctx.Err() == nil && !etcdx.IsTransient(err) {
			e.Error(err)
		}
	}
}

func describe(kv *mvccpb.KeyValue) string {
	return fmt.Sprintf("%q, created at %d and modified at %d", kv.Value, kv.CreateRevision, kv.ModRevision)
}

// next applies the next update, and holds the copy to etcd's at its revision.
// A loaded machine can put an outage before it.
func (r *reader) next() recipe.Update {
	r.e.Helper()
	u, err, ok := r.pull()
	if etcdx.IsTransient(err) {
		u, err, ok = r.pull()
	}
	if !ok || err != nil {
		r.e.Fatalf("got %v, %t, want an update", err, ok)
	}
	r.apply(u)
	want := make(map[string]string)
	for _, kv := range r.e.list(r.prefix, clientv3.WithRev(u.Revision)) {
		want[string(kv.Key)] = describe(kv)
	}
	if !maps.Equal(r.copy, want) {
		r.e.Fatalf("at revision %d the copy is\n%.1000s\nwant\n%.1000s", u.Revision, fmt.Sprint(r.copy), fmt.Sprint(want))
	}
	return u
}

func (r *reader) apply(u recipe.Update) {
	for _, ev := range u.Events {
		if ev.Type == clientv3.EventTypeDelete {
			delete(r.copy, string(ev.Kv.Key))
		} else {
			r.copy[string(ev.Kv.Key)] = describe(ev.Kv)
		}
	}
}

func (r *reader) readTo(revision int64) {
	r.e.Helper()
	for r.next().Revision < revision {
	}
}

// wantListing takes events as "PUT name" or "DELETE name".
func (r *reader) wantListing(want ...string) {
	r.e.Helper()
	u := r.next()
	var got []string
	for _, ev := range u.Events {
		got = append(got, fmt.Sprint(ev.Type, " ", strings.TrimPrefix(string(ev.Kv.Key), r.prefix)))
	}
	if !u.Listed || !slices.Equal(got, want) {
		r.e.Fatalf("got %q with Listed=%t, want a listing of %q", got, u.Listed, want)
	}
}

func (r *reader) wantOutage() {
	r.e.Helper()
	if _, err, _ := r.pull(); !etcdx.IsTransient(err) {
		r.e.Fatalf("got %v, want a transient error", err)
	}
}

// isHeartbeat reports whether req is one of the quorum reads that a client makes at rest.
func isHeartbeat(req any) bool {
	r, ok := req.(*pb.RangeRequest)
	return ok && r.CountOnly && strings.Contains(string(r.Key), "etcdx")
}

// byHand returns c's services as a program might put them together. The readers on such
// a client share no read with it, and so make their own.
func (c *client) byHand() *client {
	return &client{Client: &clientv3.Client{KV: c.KV, Watcher: c.Watcher}}
}

// holdProbes leaves it to the watch of a reader on c.byHand to hear from the cluster.
func (c *client) holdProbes(prefix string) {
	c.setHook(func(ctx context.Context, req any, send func() error) error {
		if r, ok := req.(*pb.RangeRequest); ok && isHeartbeat(r) && strings.HasPrefix(string(r.Key), prefix) {
			<-ctx.Done()
		}
		return send()
	})
}

func (r *reader) wantEnd(class etcdx.Class) {
	r.e.Helper()
	if _, err, _ := r.pull(); etcdx.Classify(err) != class {
		r.e.Fatalf("got %v, want an error of class %v", err, class)
	}
	if u, err, ok := r.pull(); ok {
		r.e.Fatalf("the loop went on with %v, %v", u, err)
	}
}

// fill writes keys from 0000 on.
func (e *env) fill(prefix string, n int, value string) {
	e.Helper()
	var ops []clientv3.Op
	for i := range n {
		ops = append(ops, clientv3.OpPut(fmt.Sprintf("%s%04d", prefix, i), value))
	}
	for batch := range slices.Chunk(ops, 100) {
		_, err := e.admin.Txn(e.ctx).Then(batch...).Commit()
		e.check(err)
	}
}

func (e *env) compact() {
	e.Helper()
	_, err := e.admin.Compact(e.ctx, e.put("elsewhere", ""))
	e.check(err)
}

// beforeSecondPage runs f once, and returns the count of pages asked for.
func (c *client) beforeSecondPage(f func()) *atomic.Int64 {
	var pages atomic.Int64
	c.setHook(func(_ context.Context, req any, send func() error) error {
		if r, ok := req.(*pb.RangeRequest); ok && r.Limit > 1 && pages.Add(1) == 2 {
			f()
		}
		return send()
	})
	return &pages
}

func TestListWatchListsInPagesAtOneRevisionAndWatchesFromThere(t *testing.T) {
	e := onShared(t)
	e.fill(e.name, 600, "old")
	e.put(strings.TrimSuffix(e.name, ".")+"/", "just past the prefix")
	cli := e.newClient()
	pages := cli.beforeSecondPage(func() {
		e.put(e.name+"0000", "new")
		e.put(e.name+"0599", "new")
		e.delete(e.name + "0598")
	})
	r := e.newReader(e.ctx, cli, e.name)
	if u := r.next(); !u.Listed || len(u.Events) != 600 || pages.Load() != 2 {
		t.Fatalf("got %d events in %d pages with Listed=%t, want a listing of 600 in 2", len(u.Events), pages.Load(), u.Listed)
	}
	e.delete(e.name + "0001")
	last := e.put(e.name+"0001", "old")
	for u := (recipe.Update{}); u.Revision < last; {
		if u = r.next(); u.Listed {
			t.Fatal("it listed again for no reason")
		}
	}
}

func TestListWatchAfterCompaction(t *testing.T) {
	_, c := onOwn(t, cluster.Config{})

	t.Run("between pages it starts again", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		e.fill(e.name, 600, "old")
		cli := e.newClient()
		cli.beforeSecondPage(func() {
			e.delete(e.name + "0000")
			e.put(e.name+"0599", "new")
			e.compact()
		})
		if u := e.newReader(e.ctx, cli, e.name).next(); len(u.Events) != 599 {
			t.Fatalf("got %d events, want 599", len(u.Events))
		}
	})

	t.Run("before every later page it still finishes", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		e.fill(e.name, 1100, "")
		cli := e.newClient()
		cli.setHook(func(_ context.Context, req any, send func() error) error {
			if r, ok := req.(*pb.RangeRequest); ok && r.Revision > 0 {
				e.compact()
			}
			return send()
		})
		e.newReader(e.ctx, cli, e.name).next()
	})

	t.Run("it yields only the difference", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		for _, key := range []string{"changed", "deleted", "recreated", "same"} {
			e.put(e.name+key, "old")
		}
		r := e.newReader(e.ctx, e.newClient(), e.name)
		r.next() // it opens its watch only with the next pull
		e.put(e.name+"added", "new")
		e.put(e.name+"changed", "new")
		e.delete(e.name + "deleted")
		e.delete(e.name + "recreated")
		e.put(e.name+"recreated", "old")
		e.compact()
		r.wantListing("PUT added", "PUT changed", "PUT recreated", "DELETE deleted")
		r.readTo(e.put(e.name+"later", ""))
	})
}

func TestListWatchReportsAnOutageAndItsEnd(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"listed", "")
	e.put(e.name+"deleted", "")
	cli := e.newClient()
	r := e.newReader(e.ctx, cli, e.name)
	r.next()
	e.delete(e.name + "deleted")
	r.readTo(e.put(e.name+"watched", ""))

	cli.cutOff()
	start := time.Now()
	if _, err, _ := r.pull(); !etcdx.IsTransient(err) || time.Since(start) < 3*time.Second || time.Since(start) > kit.Patience {
		t.Fatalf("got %v after %v, want a transient error after about 5 s", err, time.Since(start))
	}
	cli.reconnect()
	if u := r.next(); u.Listed || len(u.Events) > 0 {
		t.Fatalf("got %+v, want an empty update", u)
	}
	r.readTo(e.put(e.name+"later", ""))
}

func TestListWatchReportsAnOutageBeforeItsFirstListing(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"a", "")
	cli := e.newClient()
	cli.cutOff()
	r := e.newReader(e.ctx, cli, e.name)
	r.wantOutage()
	cli.reconnect()
	r.wantListing("PUT a")
}

func TestListWatchIsSilentWhileNothingChanges(t *testing.T) {
	e := onShared(t)
	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	r := e.newReader(ctx, e.newClient(), e.name)
	r.wantListing()
	defer time.AfterFunc(aFewChecks, cancel).Stop()
	r.wantEnd(etcdx.ClassCanceled)
}

func TestListWatchFollowsARestoredCluster(t *testing.T) {
	t.Parallel()
	// Each case leaves "same" alone, and loses the writes of "a" and "b".
	startOn := func(t *testing.T, view func(*client) *client) (*env, *client, *reader, func()) {
		e, c := onOwn(t, cluster.Config{})
		e.put(e.name+"same", "")
		backup := c.CopyFolders()
		cli := e.newClient()
		r := e.newReader(e.ctx, view(cli), e.name)
		r.next()
		e.put(e.name+"a", "before")
		r.readTo(e.put(e.name+"b", "before"))
		return e, cli, r, func() { c.RestoreFolders(backup); c.Leader() }
	}
	start := func(t *testing.T) (*env, *client, *reader, func()) {
		return startOn(t, func(cli *client) *client { return cli })
	}
	t.Run("that is behind", func(t *testing.T) {
		e, _, r, restore := start(t)
		restore()
		e.put(e.name+"a", "after") // at the revision that it had before
		r.wantListing("PUT a", "DELETE b")
		r.readTo(e.put(e.name+"later", ""))
	})
	t.Run("that has passed the same revisions again", func(t *testing.T) {
		e, cli, r, restore := start(t)
		cli.cutOff()
		restore()
		e.put(e.name+"a", "after")
		e.put(e.name+"c", "after")
		e.put("elsewhere", "")
		r.wantOutage()
		cli.reconnect()
		r.wantListing("PUT a", "PUT c", "DELETE b")
	})
	t.Run("that has as many keys, at the same revisions", func(t *testing.T) {
		e, cli, r, restore := start(t)
		cli.cutOff()
		restore()
		e.put(e.name+"a", "after")
		e.put(e.name+"b", "after")
		r.wantOutage()
		cli.reconnect()
		r.wantListing("PUT a", "PUT b")
	})
	t.Run("that has overwritten a key older than the newest", func(t *testing.T) {
		e, c := onOwn(t, cluster.Config{})
		e.put(e.name+"old", "")
		e.put(e.name+"newest", "")
		backup := c.CopyFolders()
		e.put("elsewhere", "")
		cli := e.newClient()
		r := e.newReader(e.ctx, cli, e.name)
		r.next()
		cli.cutOff()
		c.RestoreFolders(backup)
		c.Leader()
		e.put(e.name+"old", "after") // at a revision that the watch will not ask for
		r.wantOutage()
		cli.reconnect()
		r.wantListing("PUT old")
	})
	t.Run("while events from before wait for a slow reader", func(t *testing.T) {
		e, c := onOwn(t, cluster.Config{})
		cli := e.newClient()
		slow, quick := e.newReader(e.ctx, cli, e.name), e.newReader(e.ctx, cli, e.name)
		slow.next()
		quick.next()
		slow.readTo(e.put(e.name+"kept", ""))
		backup := c.CopyFolders()
		quick.readTo(e.put(e.name+"lost", ""))

		cli.cutOff()
		c.RestoreFolders(backup)
		c.Leader()
		for range 10 {
			e.put("elsewhere", "")
		}
		quick.wantOutage()
		cli.reconnect()
		quick.wantListing("DELETE lost")

		// The lost key may come, as the history that it was. Then it must go again.
		ctx, cancel := context.WithTimeout(e.ctx, kit.Patience)
		defer cancel()
		defer context.AfterFunc(ctx, func() { _ = cli.Close() })()
		for u := (recipe.Update{}); !u.Listed; {
			var err error
			if u, err, _ = slow.pull(); !etcdx.IsTransient(err) {
				e.check(err)
			}
			slow.apply(u)
		}
		if len(slow.copy) != 1 {
			t.Fatalf("the copy is %v", slow.copy)
		}
	})
	t.Run("whose watch brings events that do not follow from the copy", func(t *testing.T) {
		e, cli, r, restore := startOn(t, (*client).byHand)
		cli.cutOff()
		restore()
		e.put("elsewhere", "")
		e.put("elsewhere", "")
		e.put(e.name+"c", "after")
		r.wantOutage()
		cli.holdProbes(e.name)
		cli.reconnect()
		r.wantListing("PUT c", "DELETE a", "DELETE b")
	})
}

func TestListWatchFollowsAClusterRebuiltBeforeItsWatchOpened(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	e.put(e.name+"a", "before")
	cli := e.newClient()
	r := e.newReader(e.ctx, cli, e.name)
	r.next()
	cli.cutOff()
	c.Rebuild()
	e.put(e.name+"b", "after")
	cli.reconnect()
	r.wantListing("PUT b", "DELETE a")
}

func TestListWatchAppliesNoEventOfAnotherClusterToItsListing(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	e.put(e.name+"a", "before")
	cli := e.newClient()
	cli.holdProbes(e.name)
	r := e.newReader(e.ctx, cli.byHand(), e.name)
	r.next()
	c.Rebuild()
	e.put(e.name+"b", "after")
	e.put(e.name+"c", "after")
	e.eventually(func() error { _, err := cli.Get(e.ctx, "absent"); return err })
	r.wantListing("PUT b", "PUT c", "DELETE a")
}

func TestListWatchKeepsWithinTheLimitOnAMessage(t *testing.T) {
	e := onShared(t)
	value := strings.Repeat("v", 10_000)
	e.fill(e.name, 40, value)
	cfg := e.cluster.ClientConfig()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 100_000, 100_000
	r := e.newReader(e.ctx, e.newClientWith(cfg), e.name)
	r.next()
	e.fill(e.name, 40, value+"in one revision")
	r.next()
	e.put(e.name+"huge", strings.Repeat(value, 11))
	r.wantEnd(etcdx.ClassInvalid)
}

func TestListWatchKeyFollowsOneKeyThroughACompactionAndAnOutage(t *testing.T) {
	e, _ := onOwn(t, cluster.Config{})
	cli := e.newClient()
	key := e.name + "key"
	r := e.readerOf(recipe.ListWatchKey(e.ctx, cli.Client, key), key)
	r.wantListing()
	e.put(key, "first")
	e.compact()
	r.wantListing("PUT ")

	e.put(key+"/neighbor", "")
	e.delete(key + "/neighbor")
	e.put(key, "second")
	if u := r.next(); len(u.Events) != 1 || string(u.Events[0].Kv.Value) != "second" {
		t.Fatalf("got %+v", u)
	}

	cli.cutOff()
	r.wantOutage()
	e.delete(key)
	cli.reconnect()
	if r.next(); len(r.copy) > 0 {
		t.Fatalf("the copy is %v", r.copy)
	}
}

func TestListWatchEndsWithItsClient(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	r := e.newReader(e.ctx, cli, e.name)
	r.next()
	r.readTo(e.put(e.name+"a", ""))
	_ = cli.Close()
	r.wantEnd(etcdx.ClassClosed)
}

func TestListWatchKeepsNoValues(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"listed", strings.Repeat("v", 1000))
	ctx, cancel := context.WithCancel(e.ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	values := make(chan weak.Pointer[byte], 10)
	updates := recipe.ListWatch(ctx, e.newClient().Client, e.name)
	running.Go(func() {
		for u, err := range updates {
			if err != nil && ctx.Err() == nil && !etcdx.IsTransient(err) {
				t.Error(err)
			}
			for _, ev := range u.Events {
				values <- weak.Make(&ev.Kv.Value[0])
			}
		}
	})
	listed := receive(e, values, "the listing")
	e.put(e.name+"watched", strings.Repeat("v", 1000))
	watched := receive(e, values, "an event")
	e.put(e.name+"last", "which the client may hold on to")
	e.eventually(func() error {
		if runtime.GC(); listed.Value() != nil || watched.Value() != nil {
			return errors.New("a value is still reachable")
		}
		return nil
	})
}

// It is not parallel, so that it can count goroutines.
func TestRecipesLeaveNothingRunningOnAClientThatStaysOpen(t *testing.T) {
	e := newEnv(t, shared.Get(t))
	cli := e.newClient()
	use := func() {
		for u, err := range recipe.ListWatch(e.ctx, cli.Client, e.name) {
			if e.check(err); !u.Listed {
				break
			}
			e.put(e.name+"a", "")
		}
		reg := e.register(cli, e.name+"service", "", longTTL)
		term, err := recipe.Campaign(e.ctx, cli.Client, e.name+"election", "", longTTL)
		e.check(err)
		once := e.newOnce(cli)
		lock := e.lock(cli, e.name+"lock", longTTL)
		e.check(reg.Set(e.ctx, "new"))
		for _, err := range recipe.Leaders(e.ctx, cli.Client, e.name+"lock") {
			e.check(err)
			break
		}
		e.resolve(cli).Close()
		e.check(errors.Join(reg.Close(), term.Resign(e.ctx), lock.Resign(e.ctx), once.Close()))
	}
	use() // the client starts some goroutines of its own on first use
	before := goleak.IgnoreCurrent()
	use()
	e.eventually(func() error { return goleak.Find(before) })
}
