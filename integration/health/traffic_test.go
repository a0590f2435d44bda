package health

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestIdleClientsSpreadOverMembersThatAreAboutAsNear(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		for _, m := range c.Members[1:] {
			m.Proxy.Delay(5 * time.Millisecond)
		}
		var clients []*clientv3.Client
		for range 60 {
			cli := subject.Start(t, c.ClientConfig())
			cli.ActiveConnection().Connect()
			clients = append(clients, cli)
		}
		time.Sleep(3 * time.Second) // makes them idle

		watches := make(map[*cluster.Member]int)
		for _, cli := range clients {
			_, id := kit.ConfirmedWatch(t.Context(), t, cli)
			watches[c.Member(id)]++
			kit.Check(t, cli.Close())
		}
		t.Logf("the watches went to %v", watches)
		// An even draw puts more than 36 on one member once in 100,000 runs.
		if n := watches[c.Members[0]]; n > 36 {
			t.Errorf("the nearest member got %d of %d watches", n, len(clients))
		}
	})
}

// A requestCounter counts the calls and streams that reach a connection.
type requestCounter struct{ atomic.Int64 }

func (n *requestCounter) HandleRPC(_ context.Context, s stats.RPCStats) {
	if _, ok := s.(*stats.OutHeader); ok {
		n.Add(1)
	}
}

func (*requestCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*requestCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*requestCounter) HandleConn(context.Context, stats.ConnStats)                       {}

func TestAClusterWithNoQuorumGetsLittleMoreTrafficThanFromClientv3(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		const clients, seconds = 9, 20
		var ours, plain requestCounter
		for i := range clients {
			// Both kinds start evenly spread, since a stream's fate depends on its member.
			cfg := c.ClientConfig()
			cfg.Endpoints = []string{c.Members[i%3].Endpoint()}
			cfg.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&plain)}
			theirs, err := clientv3.New(cfg)
			kit.Check(t, err)
			t.Cleanup(func() { _ = theirs.Close() })
			cfg.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&ours)}
			for _, cli := range []*clientv3.Client{theirs, subject.Start(t, cfg)} {
				kit.ConfirmedWatch(t.Context(), t, cli)
				kit.Hold(t.Context(), t, cli, 30)
				cli.SetEndpoints(c.Endpoints()...)
			}
		}

		for _, m := range c.Followers() {
			m.Kill()
		}
		ours.Store(0)
		plain.Store(0)
		time.Sleep(seconds * time.Second) // the length of the outage
		got, theirs := ours.Load(), plain.Load()
		t.Logf("%d requests, and %d from clientv3", got, theirs)
		if most := 2*theirs + clients*seconds; got > most {
			t.Errorf("want at most %d: twice as many, and a probe a second for each client", most)
		}
	})
}

func TestAWatchTakesItsTokenToTheNextMember(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady, Auth: true})
	bad := c.Followers()[0]
	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	var watches []clientv3.WatchChan
	for range 6 {
		cli, spread := kit.StartOn(t, c, bad, cfg)
		watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)
		watches = append(watches, watch)
		spread()
	}
	c.Leader() // so that every member knows the tokens

	before := calls.Of(pb.Auth_Authenticate_FullMethodName)
	bad.Freeze()
	kit.Put(t, c, "key", "value")
	for _, watch := range watches {
		kit.ExpectEvent(t, watch, "value")
	}
	if n := calls.Of(pb.Auth_Authenticate_FullMethodName) - before; n > 0 {
		t.Errorf("moving %d watches took %d logins", len(watches), n)
	}
}

func TestAClientWithNothingOpenSendsNothing(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true})
	const interval = 100 * time.Millisecond
	cli := subject.Start(t, c.ClientConfig(), etcdx.WithHealthInterval(interval))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	watch, _ := kit.ConfirmedWatch(ctx, t, cli)
	if c.GRPCProxy == nil { // which renews with no token
		kit.Hold(ctx, t, cli, 60)
	}
	_, err := cli.Put(ctx, "key", "value")
	kit.Check(t, err)
	kit.ExpectEvent(t, watch, "value")
	cancel()

	var sent int64
	quietSince := time.Now()
	kit.Eventually(t, func() error {
		var now int64
		kit.EachFront(c, func(p *proxy.Proxy) { now += p.Stats().BytesToServer })
		if now != sent {
			sent, quietSince = now, time.Now()
		}
		if time.Since(quietSince) < 30*interval {
			return fmt.Errorf("the client has sent %d bytes, and goes on", sent)
		}
		return nil
	})
}

func TestProbesTripNoStandardAlertOnALearner(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		learner := c.AddLearner()
		cfg := c.ClientConfig()
		cfg.Endpoints = append(cfg.Endpoints, learner.Endpoint())
		cli := subject.Start(t, cfg, etcdx.WithHealthInterval(100*time.Millisecond))
		kit.ConfirmedWatch(t.Context(), t, cli)
		for range 20 {
			// Only the probes matter here, and they are to go on for some intervals.
			_, _ = cli.Put(kit.Bounded(t), "called", "")
			time.Sleep(100 * time.Millisecond)
		}
		if learner.Proxy.Stats().BytesToClient == 0 {
			t.Fatal("the client never reached the learner")
		}

		expectNoAlert(t, c.Members[0], 0)
		if cfg.Username == "" {
			expectNoAlert(t, learner, 0)
		} else {
			// Before its first login, a client can tell a learner only by a refusal. The
			// alert needs failures for five minutes on end.
			expectNoAlert(t, learner, 1)
		}
	})
}

// etcd's standard alert is on each method's share of these codes, on each member.
// Where only probes call these methods, one failure is a large share.
func expectNoAlert(t *testing.T, m *cluster.Member, allowed float64) {
	t.Helper()
	metrics, err := m.Metrics()
	kit.Check(t, err)
	for _, method := range []string{"Check", "Range", "Txn", "Status", "MemberList"} {
		for _, code := range []string{"Unknown", "FailedPrecondition", "ResourceExhausted", "Internal", "Unavailable", "DataLoss", "DeadlineExceeded"} {
			n, err := metrics.Sum("grpc_server_handled_total", "grpc_method", method, "grpc_code", code)
			kit.Check(t, err)
			if allowed -= n; n > 0 && allowed < 0 {
				t.Errorf("%v failed %v calls of %s as %s", m, n, method, code)
			}
		}
	}
}
