package integration

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestWatchAndLeaseSurviveTheDeathOfTheLeaderThatServesThem(t *testing.T) {
	kit.NeedsMembers(t)
	withAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		displacing := c.ClientConfig()
		displacing.DialOptions = append(displacing.DialOptions, grpc.WithUnaryInterceptor(passThrough))
		variants := []struct {
			name  string
			ctx   context.Context
			cfg   clientv3.Config
			opts  []etcdx.Option
			watch clientv3.WatchChan
			lease renewals
		}{
			{name: "as it comes", ctx: t.Context(), cfg: c.ClientConfig()},
			{name: "own unary interceptor", ctx: t.Context(), cfg: displacing},
			{name: "leader required", ctx: clientv3.WithRequireLeader(t.Context()), cfg: c.ClientConfig()},
			{name: "plain errors and no health", ctx: t.Context(), cfg: c.ClientConfig(),
				opts: []etcdx.Option{etcdx.WithPlainErrors(), etcdx.WithHealthInterval(0)}},
		}
		leader := c.Leader()
		for i := range variants {
			v := &variants[i]
			cli, spread := startOn(t, c, leader, v.cfg, v.opts...)
			v.watch = cli.Watch(v.ctx, "key")
			_, v.lease = hold(v.ctx, t, cli, 9) // enough for an election that takes a second round
			spread()
		}
		put(t, c, "key", "before")
		for _, v := range variants {
			kit.ExpectEvent(t, v.watch, "before")
		}

		leader.Kill()
		killed := time.Now()
		c.Leader()
		put(t, c, "key", "after")
		for _, v := range variants {
			t.Run(v.name, func(t *testing.T) {
				kit.ExpectEvent(t, v.watch, "after")
				expectKept(t, killed, v.lease)
			})
		}
	})
}

func TestWatchOutlastsLoginsThatKeepMeetingALeaderChange(t *testing.T) {
	t.Parallel()
	kit.SkipBehindProxy(t, "watches with the token that its own stream opened with")
	c := cluster.Start(t, cluster.Config{Auth: true, JWT: true})
	var until atomic.Pointer[time.Time]
	var refused atomic.Int32
	cfg := c.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if end := until.Load(); method == pb.Auth_Authenticate_FullMethodName && end != nil && time.Now().Before(*end) {
				refused.Add(1)
				return rpctypes.ErrGRPCLeaderChanged
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}))
	core, logs := observer.New(zap.InfoLevel)
	cfg.Logger = zap.New(core)
	watch := subject.Start(t, cfg).Watch(t.Context(), "key")

	c.AddUser("new", "password", "x", cluster.Read) // so that the next stream needs a login
	until.Store(new(time.Now().Add(4 * time.Second)))
	eachFront(c, (*proxy.Proxy).Reset)
	put(t, c, "key", "value")
	kit.ExpectEvent(t, watch, "value")

	if n := refused.Load(); n < 2 || n > 50 {
		t.Errorf("%d logins were refused in 4 s, want a few a second", n)
	}
	if logs.Len() > 4 {
		t.Errorf("%d lines were logged, want one for each change of state: %v", logs.Len(), logs.All())
	}
}

func TestKeepAliveOnceWaitsForALeader(t *testing.T) {
	cluster.Long(t)
	withAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		kit.SkipBehindProxy(t, "renews with a clientv3 of its own, which gives up")
		cli := subject.Start(t, c.ClientConfig())
		grant, err := cli.Grant(kit.Bounded(t), 60)
		kit.Check(t, err)
		for _, m := range c.Members {
			m.Isolate()
		}
		awaitNoLeader(t, c, c.Members...)

		rejoin := time.AfterFunc(9*time.Second, func() {
			for _, m := range c.Members {
				m.Rejoin()
			}
		})
		defer rejoin.Stop()
		if _, err := cli.KeepAliveOnce(clientv3.WithRequireLeader(kit.Bounded(t)), grant.ID); !errors.Is(err, rpctypes.ErrNoLeader) {
			t.Errorf("with a leader required, got %v, want ErrNoLeader", err)
		}
		resp, err := cli.KeepAliveOnce(kit.Bounded(t), grant.ID)
		kit.Check(t, err)
		if resp.TTL != 60 {
			t.Errorf("got a TTL of %d, want 60", resp.TTL)
		}
	})
}

func awaitNoLeader(t *testing.T, c *cluster.Fixture, members ...*cluster.Member) {
	t.Helper()
	kit.Eventually(t, func() error {
		for _, m := range members {
			if c.Metric(m, "etcd_server_has_leader") != 0 {
				return fmt.Errorf("%v has a leader", m)
			}
		}
		return nil
	})
}

func TestWhoRequiresALeaderHearsThatThereIsNone(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for _, f := range []fault{kill, freeze} {
		t.Run(f.name, func(t *testing.T) {
			withAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
				ctx := clientv3.WithRequireLeader(t.Context())
				var strict, lenient []clientv3.WatchChan
				var leases []renewals
				for _, m := range c.Members[1:] { // one that goes and one that stays
					cli, spread := startOn(t, c, m, c.ClientConfig())
					strict = append(strict, cli.Watch(ctx, "key"))
					lenient = append(lenient, cli.Watch(t.Context(), "key"))
					_, lease := hold(ctx, t, cli, 600)
					leases = append(leases, lease)
					spread()
				}

				f.inflict(c.Members[0])
				f.inflict(c.Members[1])
				for i := range strict {
					if err := expectEnd(t, strict[i]); !errors.Is(err, rpctypes.ErrNoLeader) {
						t.Errorf("watch %d ended with %v, want ErrNoLeader", i, err)
					}
					expectClosed(t, leases[i])
				}

				kit.Check(t, f.undo(c.Members[0]))
				c.Leader()
				put(t, c, "key", "value")
				for _, watch := range lenient {
					kit.ExpectEvent(t, watch, "value")
				}
			})
		})
	}
}

// Servers before 3.7 count a canceled keep-alive stream as Unavailable.
func TestKeepAliveStreamsEndCleanly(t *testing.T) {
	kit.SkipBehindProxy(t, "has keep-alive streams of its own")
	const clients = 50
	withAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		handled := func(labels ...string) float64 {
			return c.MetricSum("grpc_server_handled_total", append(labels, "grpc_method", "LeaseKeepAlive")...)
		}
		expectAllOK := func(t *testing.T, want float64) {
			kit.Eventually(t, func() error {
				if n := handled(); n < want {
					return fmt.Errorf("%v streams have ended, want %v", n, want)
				}
				return nil
			})
			if ok, all := handled("grpc_code", "OK"), handled(); ok != all {
				t.Errorf("%v of %v streams ended OK, and %v Unavailable", ok, all, handled("grpc_code", "Unavailable"))
			}
		}

		t.Run("sessions", func(t *testing.T) {
			for i := range clients {
				cli := subject.Start(t, c.ClientConfig())
				session, err := concurrency.NewSession(cli)
				kit.Check(t, err)
				lease := cli.Lease
				if i%10 == 0 {
					lease = etcdx.NewLease(cli) // which nobody closes
				}
				ch, err := lease.KeepAlive(t.Context(), session.Lease())
				kit.Check(t, err)
				if i%2 == 0 { // the others close while their stream is opening
					kit.Next(t, ch)
				}
				kit.Check(t, cli.Close())
			}
			expectAllOK(t, clients)
		})
		t.Run("single renewals", func(t *testing.T) {
			before := handled()
			cli := subject.Start(t, c.ClientConfig())
			grant, err := cli.Grant(kit.Bounded(t), 60)
			kit.Check(t, err)
			for range clients {
				ctx, cancel := context.WithCancel(t.Context())
				_, err := cli.KeepAliveOnce(ctx, grant.ID)
				cancel()
				kit.Check(t, err)
			}
			kit.Check(t, cli.Close())
			expectAllOK(t, before+clients)
		})
	})
}
