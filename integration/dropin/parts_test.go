package dropin

import (
	"context"
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func confine(cli *clientv3.Client, prefix string) *clientv3.Client {
	cli.KV = namespace.NewKV(cli.KV, prefix)
	cli.Watcher = namespace.NewWatcher(cli.Watcher, prefix)
	cli.Lease = namespace.NewLease(cli.Lease, prefix)
	return cli
}

// eachKindOfClient runs test on every client that the functions which take one
// must accept.
func eachKindOfClient(t *testing.T, cfg clientv3.Config, test func(*testing.T, *clientv3.Client)) {
	for name, start := range map[string]func(*testing.T) *clientv3.Client{
		"etcdx":           func(t *testing.T) *clientv3.Client { return subject.Start(t, cfg) },
		"fields replaced": func(t *testing.T) *clientv3.Client { return confine(subject.Start(t, cfg), kit.Unique()) },
		"clientv3":        func(t *testing.T) *clientv3.Client { return kit.Clientv3.Start(t, cfg) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, start(t))
		})
	}
}

func TestNewKVNewWatcherAndNewLeaseWorkOnAnyClient(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	eachKindOfClient(t, c.ClientConfig(), func(t *testing.T, cli *clientv3.Client) {
		ctx, key := kit.Bounded(t), kit.Unique()
		kit.Check(t, etcdx.WaitReady(ctx, cli))
		parts := &clientv3.Client{KV: etcdx.NewKV(cli), Watcher: etcdx.NewWatcher(cli), Lease: etcdx.NewLease(cli)}
		kit.CheckWorks(t, parts)
		checkStatus(t, kit.ErrOf(parts.Put(ctx, "", "v")), rpctypes.ErrEmptyKey)
		checkStatus(t, kit.ErrOf(parts.Revoke(ctx, missingLease)), rpctypes.ErrLeaseNotFound)

		// Like clientv3's, they build on the connection and not on the fields.
		kit.Check(t, kit.ErrOf(parts.Put(ctx, key, "v")))
		kit.CheckValue(t, c.Admin(), key, "v")

		kit.Check(t, parts.Watcher.Close())
		kit.Check(t, parts.Lease.Close())
		kit.CheckWorks(t, cli)
	})
}

func TestWaitReadyGivesTheCauseOnAnyClient(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cfg.Endpoints, cfg.DialTimeout = []string{proxy.ClosedPort(t)}, 0
	eachKindOfClient(t, cfg, func(t *testing.T, cli *clientv3.Client) {
		err := etcdx.WaitReady(kit.Within(t, kit.Brief), cli)
		checkLines(t, err, cfg.Endpoints, "connection refused")
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("no deadline in %v", err)
		}
	})
}

func TestPartsKeepTheClientsOptionsAfterItsFieldsWereReplaced(t *testing.T) {
	t.Parallel()
	cli, ctx := confine(subject.Start(t, single.Get(t).ClientConfig(), etcdx.WithPlainErrors()), kit.Unique()), kit.Bounded(t)
	for _, err := range []error{
		kit.ErrOf(etcdx.NewKV(cli).Put(ctx, "k", "v", clientv3.WithLease(missingLease))),
		kit.ErrOf(etcdx.NewLease(cli).KeepAliveOnce(ctx, missingLease)),
	} {
		if !identical(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("got %T %v", err, err)
		}
	}
}

func TestAClientThatBorrowsAnothersContextDoesNotBorrowItsOptions(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cfg.Context = subject.Start(t, cfg, etcdx.WithPlainErrors()).Ctx()
	checkStatus(t, kit.ErrOf(etcdx.NewKV(kit.Clientv3.Start(t, cfg)).Put(kit.Bounded(t), "", "v")), rpctypes.ErrEmptyKey)
}
