package calls

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// crowdPatience is for a call that queues for the CPU behind those of a whole crowd.
const crowdPatience = 2 * time.Minute

// crowd starts n clients at once.
func crowd(t *testing.T, n int, cfg clientv3.Config) []*clientv3.Client {
	t.Helper()
	cfg.DialTimeout = crowdPatience
	clients := make([]*clientv3.Client, n)
	kit.Check(t, together(n, func(i int) (err error) {
		if clients[i], err = subject.New(cfg); err == nil {
			t.Cleanup(func() { _ = clients[i].Close() })
		}
		return err
	}))
	return clients
}

// A login that is canceled still costs the server its bcrypt.
func TestClientsThatStartTogetherLogInOnceEach(t *testing.T) {
	const clients = 20
	kit.NeedsMembers(t)
	// Not parallel, since it keeps the machine busy.
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady, Auth: true, JWT: true, Flags: []string{"--bcrypt-cost=10"}})
	logins := kit.CountRequests(t, "Authenticate", c.Members...)
	crowd(t, clients, c.ClientConfig())
	if n := logins.Total(); n > clients*11/10 {
		t.Errorf("%d clients logged in %d times", clients, n)
	}
}

func TestCostlyRangesOnABusyClusterAreSentOnce(t *testing.T) {
	const clients, callsEach, keys = 40, 10, 128 * 100
	cluster.Long(t)
	kit.NeedsMembers(t)
	// Not parallel, since it keeps the machine busy.
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	for first := 0; first < keys; first += 128 {
		var puts []clientv3.Op
		for i := range 128 {
			puts = append(puts, clientv3.OpPut(fmt.Sprint("key", first+i), fmt.Sprint(i)))
		}
		kit.Check(t, kit.ErrOf(c.Admin().Txn(kit.Bounded(t)).Then(puts...).Commit()))
	}
	var ranges atomic.Int64
	cfg := c.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if !etcdx.IsProbe(ctx) {
				ranges.Add(1)
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}))
	all := crowd(t, clients, cfg)
	for _, cli := range all {
		kit.AwaitStates(t, cli, etcdx.MemberHealthy, etcdx.MemberHealthy, etcdx.MemberHealthy)
	}

	costly := get(clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend), clientv3.WithLimit(1))
	loop := func(calls int) {
		kit.Check(t, together(clients, func(i int) error {
			for range calls {
				if _, err := costly(kit.Within(t, crowdPatience), all[i]); err != nil {
					return err
				}
			}
			return nil
		}))
	}
	// A client's first slow calls look like a fault, and set off probes.
	dialed, first := connections(c), kit.CountRequests(t, kit.AnyMethod, c.Members...)
	loop(callsEach / 2)
	t.Logf("the first %d calls took %d requests", clients*callsEach/2, first.Total())
	requests, began := kit.CountRequests(t, kit.AnyMethod, c.Members...), time.Now()
	loop(callsEach)
	took := time.Since(began)
	t.Logf("the next %d took %d, in %v", clients*callsEach, requests.Total(), took)
	if n, calls := ranges.Load(), int64(clients*(callsEach+callsEach/2)); n > calls*11/10 {
		t.Errorf("%d calls were sent %d times", calls, n)
	}
	// How many calls are late by chance, and so set off probes, is up to the machine.
	// So is how long they take, and a long call has its member probed every 2 s.
	probesEach := max(callsEach, int(took/(2*time.Second)))
	if n := requests.Total(); n > clients*(callsEach+probesEach) {
		t.Errorf("%d calls took %d requests, probes included", clients*callsEach, n)
	}
	if n := connections(c) - dialed; n > 0 {
		t.Errorf("the clients made %d more connections", n)
	}
}

func TestAPauseOfAllMembersStirsUpNoIdleClient(t *testing.T) {
	const (
		clients = 40
		window  = 4 * time.Second
	)
	kit.NeedsMembers(t)
	// Not parallel, since a busy machine would add pauses of its own.
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	streams := kit.CountRequests(t, "Watch", c.Members...)
	var watches []clientv3.WatchChan
	for _, cli := range crowd(t, clients, c.ClientConfig()) {
		watches = append(watches, kit.Watch(t, cli, "key"))
	}
	requestsIn := func(f func()) int {
		requests, end := kit.CountRequests(t, kit.AnyMethod, c.Members...), time.Now().Add(window)
		f()
		time.Sleep(time.Until(end))
		return requests.Total()
	}
	time.Sleep(time.Second) // for the checks of each new connection
	atRest, dialed := requestsIn(func() {}), connections(c)

	// The pause is long enough to hold up a probe of every client.
	paused := requestsIn(func() {
		for _, m := range c.Members {
			m.Proxy.Pause()
		}
		time.Sleep(2 * time.Second)
		for _, m := range c.Members {
			m.Proxy.Resume()
		}
	})
	afterwards := requestsIn(func() {})

	t.Logf("requests in %v: %d at rest, %d with the pause, %d afterwards", window, atRest, paused, afterwards)
	if more := paused + afterwards - 2*atRest; more > 5*clients {
		t.Errorf("the pause cost %d more requests from %d clients", more, clients)
	}
	if afterwards > atRest+clients {
		t.Error("the clients did not calm down")
	}
	if n := streams.Total() - clients; n > 0 {
		t.Errorf("%d watches moved", n)
	}
	if n := connections(c) - dialed; n > 0 {
		t.Errorf("the clients made %d more connections", n)
	}
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "key", "v")))
	for _, watch := range watches {
		kit.ExpectEvent(t, watch, "v")
	}
}
