package recipe_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

// recordProbes returns the results of the readers' own quorum reads that mention name.
func (c *client) recordProbes(name string) <-chan error {
	probed := make(chan error, 100)
	c.setHook(func(_ context.Context, req any, send func() error) error {
		err := send()
		if r, ok := req.(*pb.RangeRequest); ok && r.CountOnly && strings.Contains(string(r.Key), name) {
			probed <- err
		}
		return err
	})
	return probed
}

func TestRecipesWithPermissionOnOnePrefix(t *testing.T) {
	if cluster.ThroughGRPCProxy() {
		t.Skip("with auth on, grpc-proxy cannot renew a lease")
	}
	_, c := onOwn(t, cluster.Config{Auth: true})

	t.Run("work in a namespace", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		const ns = "tenant/"
		cli := e.newClientWith(c.For(t).AddUser("tenant", "password", ns, cluster.ReadWrite))
		cli.KV, cli.Watcher, cli.Lease = namespace.NewKV(cli.KV, ns), namespace.NewWatcher(cli.Watcher, ns), namespace.NewLease(cli.Lease, ns)
		inside := newEnv(t, c.Cluster)
		inside.admin = cli.Client

		inside.fill("page/", 600, "")
		all := inside.newReader(e.ctx, cli, "")
		all.next()

		reg := e.register(cli, "service", "here", longTTL)
		e.delete(ns + "service")
		e.awaitValue(ns+"service", "here")

		first := e.lead(cli, longTTL)
		second := e.campaign(e.ctx, cli, "second", longTTL)
		e.awaitKeys(ns+e.name+"/", 2)
		e.check(first.Resign(e.ctx))
		term := e.awaitWin(second)

		once := e.newOnce(cli)
		cli.loseFirstReplies()
		got, err := once.Commit(e.ctx, []clientv3.Cmp{term.Fence()}, []clientv3.Op{clientv3.OpPut("fenced", "")}, nil)
		if kv := e.get(ns + "fenced"); err != nil || !got.Succeeded || kv == nil || kv.Version != 1 {
			t.Fatalf("got %+v, %v, and the key is %v", got, err, kv)
		}
		got, err = once.Commit(e.ctx, []clientv3.Cmp{first.Fence()}, nil, []clientv3.Op{clientv3.OpGet("fenced")})
		if err != nil || got.Succeeded || got.Response != nil && string(got.Response.Responses[0].GetResponseRange().Kvs[0].Key) != "fenced" {
			t.Fatalf("got %+v, %v", got, err)
		}

		e.check(errors.Join(reg.Close(), term.Resign(e.ctx), once.Close()))
		all.readTo(inside.put("last", ""))
		if n := len(all.copy); n != 602 {
			t.Fatalf("%d keys are left, want the pages and two more", n)
		}
	})

	t.Run("refuse other keys and leave nothing", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		cli := e.newClientWith(c.For(t).AddUser("reader", "password", "readable/", cluster.Read))
		leases := func() int {
			resp, err := e.admin.Leases(e.ctx)
			e.check(err)
			return len(resp.Leases)
		}
		revision, leasesBefore, start := e.put("mark", ""), leases(), time.Now()

		e.newReader(e.ctx, cli, "secret/").wantEnd(etcdx.ClassDenied)
		_, registerErr := recipe.Register(e.ctx, cli.Client, "readable/key", "", longTTL)
		_, campaignErr := recipe.Campaign(e.ctx, cli.Client, "readable/election", "", longTTL)
		_, commitErr := recipe.NewOnce(cli.Client, "readable/receipts/").Commit(e.ctx, nil, nil, nil)
		_, lockErr := recipe.Lock(e.ctx, cli.Client, "readable/lock", longTTL)
		_, updateErr := recipe.NewOnce(cli.Client, "readable/receipts/").Update(e.ctx, "readable/key", increment)
		for _, err := range []error{registerErr, campaignErr, commitErr, lockErr, updateErr} {
			if !errors.Is(err, rpctypes.ErrPermissionDenied) || etcdx.MaybeApplied(err) || !strings.Contains(err.Error(), `"readable/`) {
				t.Errorf("got %v, want a refusal that names the key", err)
			}
		}
		// A Grant that was sent twice leaves an empty lease.
		if now, n := e.put("mark", ""), leases(); now != revision+1 || n > leasesBefore && time.Since(start) < hedgeDelay {
			t.Errorf("%d revisions were written, and %d leases left", now-revision-1, n-leasesBefore)
		}
	})

	t.Run("tell who leads with permission only to read", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		e.put(e.name+"/1", "leader")
		e.observe(e.newClientWith(c.For(t).AddUser("observer", "password", e.name+"/", cluster.Read))).want("leader")
	})

	t.Run("follow a key with permission on it alone", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		cfg := c.For(t).AddUser("single", "password", "unused/", cluster.Read)
		_, err := e.admin.RoleGrantPermission(e.ctx, "single", e.name, "", cluster.Read)
		e.check(err)
		cli := e.newClientWith(cfg)
		probed := cli.recordProbes(e.name)
		r := e.readerOf(recipe.ListWatchKey(e.ctx, cli.byHand().Client, e.name), e.name)
		r.wantListing()
		e.check(receive(e, probed, "a probe"))
		r.readTo(e.put(e.name, ""))
	})

	t.Run("follow a prefix that starts with a zero byte", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		prefix := "\x00" + e.name
		cli := e.newClientWith(c.For(t).AddUser("zero", "password", prefix, cluster.Read))
		probed := cli.recordProbes(e.name)
		e.newReader(e.ctx, cli.byHand(), prefix).wantListing()
		e.check(receive(e, probed, "a probe"))
	})

	t.Run("resolve once the permission is given", func(t *testing.T) {
		e := newEnv(t, c.Cluster)
		e.put(e.name+"/a", "host:1")
		res := e.resolve(e.newClientWith(c.For(t).AddUser("late", "password", "unused/", cluster.Read)))
		if err := receive(e, res.errs, "the refusal"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Fatalf("got %v", err)
		}
		_, err := e.admin.RoleGrantPermission(e.ctx, "late", e.name, clientv3.GetPrefixRangeEnd(e.name), cluster.Read)
		e.check(err)
		res.await("host:1")
	})
}
