package watches

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestOpenWatchSaysWhyAWatchCannotStart(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	cfg := c.AddUser("user", "password", "key", cluster.Read)
	old := kit.Put(t, c, "key", "old")
	_, err := c.Admin().Compact(kit.Bounded(t), kit.Put(t, c, "key", "new"))
	kit.Check(t, err)

	kit.EachKindOfClient(t, cfg, func(t *testing.T, cli *clientv3.Client) {
		ch, err := etcdx.OpenWatch(t.Context(), cli, "secret")
		if ch != nil || !errors.Is(err, rpctypes.ErrPermissionDenied) || status.Code(err) != codes.PermissionDenied {
			t.Errorf("without permission, got %v", err)
		}
		ch, err = etcdx.OpenWatch(t.Context(), cli, "key", clientv3.WithPrefix(), clientv3.WithRev(old))
		if ch != nil || !errors.Is(err, rpctypes.ErrCompacted) || status.Code(err) != codes.OutOfRange {
			t.Errorf("at a compacted revision, got %v", err)
		}
	})
	kit.EachKindOfClient(t, c.ClientConfig(), func(t *testing.T, cli *clientv3.Client) {
		ch, err := etcdx.OpenWatch(t.Context(), cli, "b", clientv3.WithRange("a"))
		if ch != nil || err == nil || c.GRPCProxy == nil && etcdx.Classify(err) != etcdx.ClassInvalid {
			t.Errorf("for an empty range, got %v", err)
		}
	})

	plain := subject.Start(t, cfg, etcdx.WithPlainErrors())
	plain.KV = namespace.NewKV(plain.KV, "")
	if _, err := etcdx.OpenWatch(t.Context(), plain, "key", clientv3.WithRev(old)); err != rpctypes.ErrCompacted { //nolint:errorlint // That is the promise.
		t.Errorf("with plain errors, got %#v", err)
	}
}

func TestOpenWatchGivesTheCausesOfHavingNoConnection(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cfg := c.ClientConfig()
	cfg.DialTimeout = time.Second
	kit.Fronts(c)[0].Refuse()

	_, err := etcdx.OpenWatch(t.Context(), subject.Start(t, cfg, etcdx.WithLazyDial()), "key")
	if _, ok := errors.AsType[*etcdx.DialError](err); !ok || !errors.Is(err, syscall.ECONNREFUSED) || !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestOpenWatchStartsWhereItIsAsked(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	kit.EachKindOfClient(t, c.ClientConfig(), func(t *testing.T, cli *clientv3.Client) {
		c := c.For(t)
		prefix := t.Name() + "/"
		cli.KV, cli.Watcher = namespace.NewKV(cli.KV, prefix), namespace.NewWatcher(cli.Watcher, prefix)
		oldest := kit.Put(t, c, prefix+"key", "oldest")
		_, err := c.Admin().Compact(kit.Bounded(t), oldest)
		kit.Check(t, err)
		open := func(opts ...clientv3.OpOption) clientv3.WatchChan {
			ch, err := etcdx.OpenWatch(t.Context(), cli, "", append(opts, clientv3.WithPrefix())...)
			kit.Check(t, err)
			return ch
		}

		kit.ExpectEvent(t, open(clientv3.WithRev(oldest)), "oldest")
		now, future := open(clientv3.WithCreatedNotify()), open(clientv3.WithRev(oldest+2))
		if resp, _ := kit.Next(t, now); !resp.Created {
			t.Fatalf("got %+v, want the created response", resp)
		}
		kit.Put(t, c, prefix+"key", "next")
		if key := kit.ExpectEvent(t, now, "next").Events[0].Kv.Key; string(key) != "key" {
			t.Errorf("got the key %q, want it without the namespace", key)
		}
		kit.Put(t, c, prefix+"key", "future")
		kit.ExpectEvent(t, future, "future")
	})
}
