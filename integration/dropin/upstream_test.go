package dropin

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.etcd.io/etcd/client/v3/leasing"
	"go.etcd.io/etcd/client/v3/mirror"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"go.etcd.io/etcd/client/v3/naming/resolver"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func startSession(t *testing.T, opts ...concurrency.SessionOption) *concurrency.Session {
	t.Helper()
	session, err := concurrency.NewSession(subject.Start(t, single.Get(t).ClientConfig()), opts...)
	kit.Check(t, err)
	return session
}

func TestASessionOutlivesItsTTLAndEndsWhenRevoked(t *testing.T) {
	t.Parallel()
	const ttl = 4
	admin, ctx := single.Get(t).Admin(), kit.Bounded(t)
	session := startSession(t, concurrency.WithTTL(ttl))

	// A lease that nobody renews serves as the clock.
	clock, err := admin.Grant(ctx, ttl+1)
	kit.Check(t, err)
	kit.Eventually(t, func() error {
		if resp, err := admin.TimeToLive(ctx, clock.ID); err != nil || resp.TTL >= 0 {
			return errors.Join(errors.New("the TTL has not passed"), err)
		}
		return nil
	})
	select {
	case <-session.Done():
		t.Fatal("the session has ended")
	default:
	}

	kit.Check(t, kit.ErrOf(admin.Revoke(ctx, session.Lease())))
	select {
	case <-session.Done():
	case <-ctx.Done():
		t.Error("the session outlives its lease")
	}
}

// awaitQueue waits until n sessions hold or want the lock or election.
func awaitQueue(t *testing.T, prefix string, n int64) {
	t.Helper()
	kit.Eventually(t, func() error {
		if resp, err := single.Get(t).Admin().Get(t.Context(), prefix, clientv3.WithPrefix()); err != nil || resp.Count != n {
			return errors.Join(fmt.Errorf("the queue is not %d long", n), err)
		}
		return nil
	})
}

func TestAMutexPassesOnWhenItsSessionCloses(t *testing.T) {
	t.Parallel()
	name, ctx, holder := kit.Unique(), kit.Bounded(t), startSession(t)
	first, second := concurrency.NewMutex(holder, name), concurrency.NewMutex(startSession(t), name)
	kit.Check(t, first.Lock(ctx))
	if err := second.TryLock(ctx); !errors.Is(err, concurrency.ErrLocked) {
		t.Fatalf("TryLock returned %v", err)
	}

	locked := make(chan error, 1)
	go func() { locked <- second.Lock(ctx) }()
	awaitQueue(t, name, 2)
	if len(locked) > 0 {
		t.Fatalf("Lock returned %v while the mutex was held", <-locked)
	}
	kit.Check(t, holder.Close())
	kit.Check(t, kit.Receive(t, locked))
	kit.Check(t, second.Unlock(ctx))
}

func TestAnElectionPassesOnWhenItsLeaderResigns(t *testing.T) {
	t.Parallel()
	name, ctx := kit.Unique(), kit.Bounded(t)
	first, second := concurrency.NewElection(startSession(t), name), concurrency.NewElection(startSession(t), name)
	kit.Check(t, first.Campaign(ctx, "first"))
	leaders := concurrency.NewElection(startSession(t), name).Observe(ctx)
	checkLeader := func(want string) {
		if got := string(kit.Receive(t, leaders).Kvs[0].Value); got != want {
			t.Errorf("the leader is %q, want %q", got, want)
		}
	}
	checkLeader("first")

	elected := make(chan error, 1)
	go func() { elected <- second.Campaign(ctx, "second") }()
	awaitQueue(t, name, 2)
	kit.Check(t, first.Resign(ctx))
	kit.Check(t, kit.Receive(t, elected))
	checkLeader("second")
}

func TestSTMLosesNoUpdate(t *testing.T) {
	t.Parallel()
	cli, key, ctx := subject.Start(t, single.Get(t).ClientConfig()), kit.Unique(), kit.Bounded(t)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			_, err := concurrency.NewSTM(cli, func(stm concurrency.STM) error {
				n, _ := strconv.Atoi(stm.Get(key))
				stm.Put(key, strconv.Itoa(n+1))
				return nil
			}, concurrency.WithAbortContext(ctx))
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	kit.CheckValue(t, cli, key, "8")
}

func TestANamespaceHidesItsPrefixAndKeepsTheStatus(t *testing.T) {
	t.Parallel()
	c, prefix, ctx := single.Get(t), kit.Unique(), kit.Bounded(t)
	cli := confine(subject.Start(t, c.ClientConfig()), prefix)
	lease, err := cli.Grant(ctx, 60)
	kit.Check(t, err)
	put, err := cli.Put(ctx, "k", "v", clientv3.WithLease(lease.ID))
	kit.Check(t, err)

	kit.CheckValue(t, c.Admin(), prefix+"k", "v")
	resp := kit.Receive(t, cli.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(put.Header.Revision)))
	if len(resp.Events) != 1 || string(resp.Events[0].Kv.Key) != "k" {
		t.Errorf("the watch gave %v, %v", resp.Events, resp.Err())
	}
	if ttl, err := cli.TimeToLive(ctx, lease.ID, clientv3.WithAttachedKeys()); err != nil || fmt.Sprintf("%s", ttl.Keys) != "[k]" {
		t.Errorf("the lease has %v, %v", ttl, err)
	}
	checkStatus(t, kit.ErrOf(cli.Put(ctx, "k", "v", clientv3.WithLease(missingLease))), rpctypes.ErrLeaseNotFound)
}

func TestLeasingCachesAKeyUntilAnotherClientWritesIt(t *testing.T) {
	t.Parallel()
	c, owners, key, ctx := single.Get(t), kit.Unique(), kit.Unique(), kit.Bounded(t)
	start := func(cfg clientv3.Config) clientv3.KV {
		kv, stop, err := leasing.NewKV(subject.Start(t, cfg), owners)
		kit.Check(t, err)
		t.Cleanup(stop)
		return kv
	}
	cfg, p := behindProxy(t, c.ClientConfig())
	reader, writer := start(cfg), start(c.ClientConfig())
	kit.Check(t, kit.ErrOf(writer.Put(ctx, key, "old")))
	kit.CheckValue(t, reader, key, "old")

	p.Pause()
	kit.CheckValue(t, reader, key, "old")
	p.Resume()

	kit.Check(t, kit.ErrOf(writer.Put(ctx, key, "new")))
	kit.CheckValue(t, reader, key, "new")
}

func TestMirrorCopiesTheBaseAndThenTheUpdates(t *testing.T) {
	t.Parallel()
	cli, prefix, ctx := subject.Start(t, single.Get(t).ClientConfig()), kit.Unique(), kit.Bounded(t)
	kit.Check(t, kit.ErrOf(cli.Put(ctx, prefix+"a", "base")))
	syncer := mirror.NewSyncer(cli, prefix, 0)
	base, errs := syncer.SyncBase(ctx)
	if resp := kit.Receive(t, base); len(resp.Kvs) != 1 || string(resp.Kvs[0].Value) != "base" {
		t.Errorf("the base is %v", resp.Kvs)
	}
	kit.Check(t, <-errs)

	kit.Check(t, kit.ErrOf(cli.Put(ctx, prefix+"b", "update")))
	if resp := kit.Receive(t, syncer.SyncUpdates(ctx)); len(resp.Events) != 1 || string(resp.Events[0].Kv.Value) != "update" {
		t.Errorf("the updates are %v, %v", resp.Events, resp.Err())
	}
}

func TestNamingResolvesAServiceThatRegistersLater(t *testing.T) {
	t.Parallel()
	c, name, ctx := single.Get(t), kit.Unique(), kit.Bounded(t)
	cli := subject.Start(t, c.ClientConfig())
	builder, err := resolver.NewBuilder(cli)
	kit.Check(t, err)
	conn, err := grpc.NewClient("etcd:///"+name, grpc.WithResolvers(builder), grpc.WithTransportCredentials(insecure.NewCredentials()))
	kit.Check(t, err)
	defer func() { _ = conn.Close() }()
	conn.Connect()

	// The service is etcd itself.
	manager, err := endpoints.NewManager(cli, name)
	kit.Check(t, err)
	kit.Check(t, manager.AddEndpoint(ctx, name+"/0", endpoints.Endpoint{Addr: kit.HostPort(c.Members[0].Endpoint())}))
	resp, err := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{}, grpc.WaitForReady(true))
	if err != nil || resp.Header.MemberId != c.Members[0].ID {
		t.Errorf("got %v, %v", resp, err)
	}
}

func TestTheKubernetesClientWorksWithOursInside(t *testing.T) {
	t.Parallel()
	kc := &kubernetes.Client{Client: subject.Start(t, single.Get(t).ClientConfig())}
	kc.Kubernetes = kc

	prefix, ctx := kit.Unique(), kit.Bounded(t)
	created, err := kc.Kubernetes.OptimisticPut(ctx, prefix+"pod", []byte("v"), 0, kubernetes.PutOptions{})
	if err != nil || !created.Succeeded {
		t.Fatalf("creating: %v, %v", created, err)
	}
	if list, err := kc.Kubernetes.List(ctx, prefix, kubernetes.ListOptions{}); err != nil || list.Count != 1 {
		t.Errorf("listing: %v, %v", list, err)
	}
	if deleted, err := kc.Kubernetes.OptimisticDelete(ctx, prefix+"pod", created.Revision, kubernetes.DeleteOptions{}); err != nil || !deleted.Succeeded {
		t.Errorf("deleting: %v, %v", deleted, err)
	}
	checkStatus(t, kit.ErrOf(kc.Kubernetes.Get(ctx, prefix, kubernetes.GetOptions{Revision: 1 << 40})), rpctypes.ErrFutureRev)
}
