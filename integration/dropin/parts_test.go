package dropin

import (
	"context"
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"

	"github.com/etcdx/etcdx"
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
		"fields replaced": func(t *testing.T) *clientv3.Client { return confine(subject.Start(t, cfg), unique()) },
		"clientv3":        func(t *testing.T) *clientv3.Client { return startClientv3(t, cfg) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, start(t))
		})
	}
}

func TestNewKVNewWatcherAndNewLeaseWorkOnAnyClient(t *testing.T) {
	t.Parallel()
	c := secured.get(t)
	eachKindOfClient(t, c.ClientConfig(), func(t *testing.T, cli *clientv3.Client) {
		ctx, key := within(t, ample), unique()
		check(t, etcdx.WaitReady(ctx, cli))
		parts := &clientv3.Client{KV: etcdx.NewKV(cli), Watcher: etcdx.NewWatcher(cli), Lease: etcdx.NewLease(cli)}
		checkWorks(t, parts)
		checkStatus(t, errOf(parts.Put(ctx, "", "v")), rpctypes.ErrEmptyKey)
		checkStatus(t, errOf(parts.Revoke(ctx, missingLease)), rpctypes.ErrLeaseNotFound)

		// Like clientv3's, they build on the connection and not on the fields.
		check(t, errOf(parts.Put(ctx, key, "v")))
		checkValue(t, c.Admin(), key, "v")

		check(t, parts.Watcher.Close())
		check(t, parts.Lease.Close())
		checkWorks(t, cli)
	})
}

func TestWaitReadyGivesTheCauseOnAnyClient(t *testing.T) {
	t.Parallel()
	cfg := single.get(t).ClientConfig()
	cfg.Endpoints, cfg.DialTimeout = []string{proxy.ClosedPort(t)}, 0
	eachKindOfClient(t, cfg, func(t *testing.T, cli *clientv3.Client) {
		err := etcdx.WaitReady(within(t, brief), cli)
		checkLines(t, err, cfg.Endpoints, "connection refused")
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("no deadline in %v", err)
		}
	})
}

func TestPartsKeepTheClientsOptionsAfterItsFieldsWereReplaced(t *testing.T) {
	t.Parallel()
	cli, ctx := confine(subject.Start(t, single.get(t).ClientConfig(), etcdx.WithPlainErrors()), unique()), within(t, ample)
	for _, err := range []error{
		errOf(etcdx.NewKV(cli).Put(ctx, "k", "v", clientv3.WithLease(missingLease))),
		errOf(etcdx.NewLease(cli).KeepAliveOnce(ctx, missingLease)),
	} {
		if !identical(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("got %T %v", err, err)
		}
	}
}

func TestAClientThatBorrowsAnothersContextDoesNotBorrowItsOptions(t *testing.T) {
	t.Parallel()
	cfg := single.get(t).ClientConfig()
	cfg.Context = subject.Start(t, cfg, etcdx.WithPlainErrors()).Ctx()
	checkStatus(t, errOf(etcdx.NewKV(startClientv3(t, cfg)).Put(within(t, ample), "", "v")), rpctypes.ErrEmptyKey)
}
