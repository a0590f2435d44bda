package monitoring

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	watchMethod     = "/etcdserverpb.Watch/Watch"
	keepAliveMethod = "/etcdserverpb.Lease/LeaseKeepAlive"
)

// openStreams starts a watch, and keeps a lease alive.
func openStreams(t *testing.T, cli *clientv3.Client, ttl int64) clientv3.LeaseID {
	t.Helper()
	kit.Check(t, kit.ErrOf(etcdx.OpenWatch(t.Context(), cli, "key")))
	lease, err := cli.Grant(kit.Bounded(t), ttl)
	kit.Check(t, err)
	_, cancel, err := etcdx.LeaseContext(t.Context(), cli, lease.ID)
	kit.Check(t, err)
	t.Cleanup(cancel)
	return lease.ID
}

func TestResumedStreamsLostLeasesAndANewClusterAreEvents(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	m := c.Members[0]
	var events kit.Record[etcdx.Event]
	cli := start(t, kit.Through(c.ClientConfig(), c.Members...), etcdx.WithObserver(events.Add))
	lease := openStreams(t, cli, 9)
	kit.AwaitStates(t, cli, etcdx.MemberHealthy)

	m.Proxy.Reset()
	for _, method := range []string{watchMethod, keepAliveMethod} {
		events.Await(t, "resumed "+method, func(e etcdx.Event) bool {
			return e.Kind == etcdx.EventStreamResumed && e.Method == method && e.Endpoint == m.Endpoint()
		})
	}

	kit.Check(t, kit.ErrOf(c.Admin().Revoke(kit.Bounded(t), lease)))
	lost := events.Await(t, "lost lease", func(e etcdx.Event) bool { return e.Kind == etcdx.EventLeaseLost })
	if lost.Lease != lease || !errors.Is(lost.Err, rpctypes.ErrLeaseNotFound) {
		t.Errorf("got %+v for lease %d", lost, lease)
	}

	c.Rebuild()
	changed := events.Await(t, "new cluster", func(e etcdx.Event) bool { return e.Kind == etcdx.EventClusterChanged })
	if !errors.Is(changed.Err, etcdx.ErrClusterChanged) {
		t.Errorf("got %+v", changed)
	}
	if i := slices.IndexFunc(events.All(), func(e etcdx.Event) bool { return e.Kind.String() == "unknown" }); i >= 0 {
		t.Errorf("the observer got %+v, which is only for the log", events.All()[i])
	}
}

func TestASilentMemberAndTheStreamThatLeavesItAreEvents(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	// These are two ways to one member, and the watch starts on the first.
	first, second := c.Members[0].Endpoint(), c.Members[0].DirectEndpoint()
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{first}
	var events kit.Record[etcdx.Event]
	cli := start(t, cfg, etcdx.WithObserver(events.Add))
	kit.Check(t, kit.ErrOf(etcdx.OpenWatch(t.Context(), cli, "key")))
	cli.SetEndpoints(first, second)
	kit.AwaitStates(t, cli, etcdx.MemberHealthy, etcdx.MemberHealthy)

	c.Members[0].Proxy.Pause()
	defer c.Members[0].Proxy.Resume()
	events.Await(t, "moved watch", func(e etcdx.Event) bool {
		return e.Kind == etcdx.EventStreamMoved && e.Method == watchMethod && e.Endpoint == second
	})
	kit.AwaitStates(t, cli, etcdx.MemberUnresponsive, etcdx.MemberHealthy)
	events.Await(t, "unresponsive member", func(e etcdx.Event) bool {
		return e.Kind == etcdx.EventMemberChanged && e.State == etcdx.MemberUnresponsive && e.Endpoint == first && e.Err != nil
	})
}

// A callLog notes each call that a stats handler sees, and whether it is a probe.
type callLog struct{ kit.Record[string] }

func describeCall(ctx context.Context, method string) string {
	if etcdx.IsProbe(ctx) {
		return "probe " + path.Base(method)
	}
	return path.Base(method)
}

func (l *callLog) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	l.Add(describeCall(ctx, info.FullMethodName))
	return ctx
}

func (*callLog) HandleRPC(context.Context, stats.RPCStats)                         {}
func (*callLog) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*callLog) HandleConn(context.Context, stats.ConnStats)                       {}

func TestIsProbeIsTrueForEtcdxsOwnCallsAndNoOthers(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	cfg := kit.Through(c.ClientConfig(), c.Members...)
	cfg.AutoSyncInterval, cfg.RejectOldCluster = 100*time.Millisecond, c.AtLeast(3, 6, 0)
	var handled, intercepted callLog
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(&handled), grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			intercepted.Add(describeCall(ctx, method))
			return invoker(ctx, method, req, reply, cc, opts...)
		}))
	cli, ctx := start(t, cfg), kit.Bounded(t)
	openStreams(t, cli, 60)
	kit.Check(t, cli.RequestProgress(ctx))
	kit.Check(t, etcdx.CheckQuorum(ctx, cli))
	// The program makes the very requests that etcdx makes for itself.
	kit.Check(t, kit.ErrOf(cli.Get(ctx, "\x00", clientv3.WithCountOnly())))
	kit.Check(t, kit.ErrOf(cli.Txn(ctx).Commit()))
	kit.Check(t, kit.ErrOf(cli.MemberList(ctx)))
	kit.Check(t, kit.ErrOf(cli.Status(ctx, cfg.Endpoints[0])))

	for name, calls := range map[string]*callLog{"a stats handler": &handled, "an interceptor": &intercepted} {
		for _, probe := range []string{"probe Status", "probe Range", "probe Txn", "probe MemberList"} {
			calls.Await(t, probe, func(call string) bool { return call == probe })
		}
		got := make(map[string]int)
		for _, call := range calls.All() {
			got[call]++
		}
		maps.DeleteFunc(got, func(call string, _ int) bool {
			return slices.Contains([]string{"probe Status", "probe Range", "probe Txn", "probe MemberList", "probe Check"}, call)
		})
		// How often these are made is up to clientv3 and to timing.
		for _, call := range []string{"Authenticate", "Watch", "LeaseKeepAlive"} {
			if got[call] == 0 && calls == &handled {
				t.Errorf("%s saw no %s", name, call)
			}
			delete(got, call)
		}
		if want := map[string]int{"LeaseGrant": 1, "Range": 1, "Txn": 1, "MemberList": 1, "Status": 1}; !maps.Equal(got, want) {
			t.Errorf("%s saw %v as the program's calls, want %v", name, got, want)
		}
	}
	if etcdx.IsProbe(ctx) || etcdx.IsProbe(cli.Ctx()) {
		t.Error("the program's own context is a probe's")
	}
}
