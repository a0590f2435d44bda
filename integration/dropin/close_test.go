package dropin

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// closeLimit is the second that Close may take, with room for a crowded machine.
const closeLimit = 4 * time.Second

// A lineage is the goroutines that descend from some calls. They are known by
// an inherited profiler label, which sets them apart from those of other tests.
type lineage string

func (l lineage) run(f func()) {
	pprof.Do(context.Background(), pprof.Labels("lineage", string(l)), func(context.Context) { f() })
}

// alive returns an error with the stacks of those that still run.
func (l lineage) alive() error {
	var profile strings.Builder
	errs := []error{pprof.Lookup("goroutine").WriteTo(&profile, 1)}
	for stack := range strings.SplitSeq(profile.String(), "\n\n") {
		if strings.Contains(stack, fmt.Sprintf(`"lineage":%q`, l)) {
			errs = append(errs, errors.New(stack))
		}
	}
	return errors.Join(errs...)
}

func awaitClosed[T any](t *testing.T, ch <-chan T) {
	t.Helper()
	for timeout := time.After(kit.Patience); ; {
		select {
		case _, ok := <-ch:
			if !ok {
				return
			}
		case <-timeout:
			t.Fatalf("a %T is still open", ch)
		}
	}
}

func TestCloseEndsEveryGoroutineAlthoughAMemberIsFrozen(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	cfg := c.ClientConfig()
	cfg.Endpoints, cfg.AutoSyncInterval = []string{c.Members[0].Endpoint()}, 100*time.Millisecond
	// Nothing but Close may end what is started here.
	ctx, family := context.Background(), lineage(kit.Unique())

	var (
		cli      *clientv3.Client
		watches  []clientv3.WatchChan
		renewals []<-chan *clientv3.LeaseKeepAliveResponse
	)
	family.run(func() {
		cli = subject.Start(t, cfg)
		watches = append(watches, cli.Watch(ctx, "k"), cli.Watch(clientv3.WithRequireLeader(ctx), "k"), etcdx.NewWatcher(cli).Watch(ctx, "k"))
		for _, leases := range []clientv3.Lease{cli, etcdx.NewLease(cli)} {
			lease, err := leases.Grant(ctx, 60)
			kit.Check(t, err)
			ch, err := leases.KeepAlive(ctx, lease.ID)
			kit.Check(t, err)
			kit.Receive(t, ch)
			renewals = append(renewals, ch)
		}
		for range 20 { // events that nobody reads
			kit.Check(t, kit.ErrOf(cli.Put(ctx, "k", "v")))
		}
	})
	if family.alive() == nil {
		t.Fatal("the client's goroutines cannot be told from others")
	}

	c.Members[0].Freeze()
	stuck := make(chan error, 2)
	family.run(func() {
		sent := c.Members[0].Proxy.Stats().BytesToServer
		go func() { stuck <- kit.ErrOf(cli.Put(ctx, "k", strings.Repeat("v", 10_000))) }()
		go func() { stuck <- kit.ErrOf(cli.KeepAliveOnce(ctx, missingLease)) }()
		kit.Eventually(t, func() error {
			if c.Members[0].Proxy.Stats().BytesToServer < sent+10_000 {
				return errors.New("the Put is not on its way")
			}
			return nil
		})

		began := time.Now()
		kit.Check(t, cli.Close())
		took := time.Since(began)
		if t.Logf("Close took %v", took); took > closeLimit {
			t.Errorf("that is more than %v", closeLimit)
		}
	})
	cluster.Eventually(t, closeLimit, family.alive)

	for range cap(stuck) {
		if err := kit.Receive(t, stuck); err == nil {
			t.Error("a call to the frozen member succeeded")
		}
	}
	for _, ch := range watches {
		awaitClosed(t, ch)
	}
	for _, ch := range renewals {
		awaitClosed(t, ch)
	}
}

func TestASecondCloseDoesWhatClientv3sDoes(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	ours, theirs := subject.Start(t, cfg), kit.Clientv3.Start(t, cfg)
	kit.CheckWorks(t, ours)
	for range 2 {
		if got, want := ours.Close(), theirs.Close(); !identical(got, want) {
			t.Errorf("Close returned %v, want %v", got, want)
		}
	}
}

func TestAFailedNewLeavesNoGoroutine(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cfg.Endpoints, cfg.DialTimeout = []string{proxy.SilentPort(t), proxy.ClosedPort(t)}, 300*time.Millisecond
	cfg.Username, cfg.AutoSyncInterval = "app", time.Hour
	for _, cfg.Password = range []string{"", "password"} {
		family := lineage(kit.Unique())
		family.run(func() { _ = newFailure(t, cfg) })
		cluster.Eventually(t, closeLimit, family.alive)
	}
}
