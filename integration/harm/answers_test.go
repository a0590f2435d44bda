package harm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// leasing has grpc-proxy answer a read of one key from its cache, with the old header.
const leasing = "--experimental-leasing-prefix=leasing/"

func TestAHealthyClusterBehindACachingProxyIsNeverCalledChanged(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{})
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{c.StartGRPCProxy(leasing).Endpoint()}
		cli := kind.Start(t, cfg)
		kit.Check(t, etcdx.CheckQuorum(kit.Bounded(t), cli))
		watch := kit.Watch(t, cli, "key")

		// The store moves on, while any header in the proxy's cache stays behind.
		kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "key", "before")))
		kit.ExpectEvent(t, watch, "before")
		time.Sleep(idleFor + kit.Brief)
		kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "key", "after")))
		kit.ExpectEvent(t, watch, "after")
	})
}

func TestAProxysCacheProvesNoQuorum(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{c.StartGRPCProxy(leasing).Endpoint()}
	cli := subject.Start(t, cfg)
	kit.Check(t, etcdx.CheckQuorum(kit.Bounded(t), cli))

	c.Members[0].Freeze()
	if etcdx.CheckQuorum(kit.Within(t, kit.Brief), cli) == nil {
		t.Error("CheckQuorum passed, although the only member is frozen")
	}
}

func TestRejectOldClusterGoesByTheMembersThatAnswer(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for name, fault := range map[string]func(*cluster.Member){"killed": (*cluster.Member).Kill, "frozen": (*cluster.Member).Freeze} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
			if !c.AtLeast(3, 6, 0) {
				t.Skipf("etcd %v is itself too old for RejectOldCluster", c.Version)
			}
			fault(c.Followers()[0])
			cfg := c.ClientConfig()
			cfg.RejectOldCluster, cfg.DialTimeout = true, 2*kit.Brief
			kit.CheckWorks(t, subject.Start(t, cfg))

			old := cfg
			intercept(&old, func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				err := invoke(ctx, method, req, reply, cc, opts...)
				if resp, ok := reply.(*pb.StatusResponse); ok && err == nil {
					resp.Version = "3.1.0"
				}
				return err
			})
			if err := newFailure(t, old); !errors.Is(err, clientv3.ErrOldCluster) {
				t.Errorf("with old members, New returned %v", err)
			}

			for _, m := range c.Members {
				m.Kill()
			}
			cfg.DialTimeout = kit.Brief
			if err := newFailure(t, cfg); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("with no member left, New returned %v", err)
			}
		})
	}
}

func newFailure(t *testing.T, cfg clientv3.Config) error {
	t.Helper()
	cli, err := subject.New(cfg)
	if err == nil {
		_ = cli.Close()
	}
	return err
}

func TestACallAfterCloseFailsAtOnceAsClosed(t *testing.T) {
	t.Parallel()
	for name, call := range map[string]func(context.Context, *clientv3.Client) error{
		"Get": func(ctx context.Context, cli *clientv3.Client) error { return kit.ErrOf(cli.Get(ctx, "key")) },
		"Put": func(ctx context.Context, cli *clientv3.Client) error { return kit.ErrOf(cli.Put(ctx, "key", "v")) },
		"Txn": func(ctx context.Context, cli *clientv3.Client) error {
			return kit.ErrOf(cli.Txn(ctx).Then(clientv3.OpGet("key")).Commit())
		},
		"Grant":      func(ctx context.Context, cli *clientv3.Client) error { return kit.ErrOf(cli.Grant(ctx, 5)) },
		"Revoke":     func(ctx context.Context, cli *clientv3.Client) error { return kit.ErrOf(cli.Revoke(ctx, 1)) },
		"MemberList": func(ctx context.Context, cli *clientv3.Client) error { return kit.ErrOf(cli.MemberList(ctx)) },
		"UserList":   func(ctx context.Context, cli *clientv3.Client) error { return kit.ErrOf(cli.UserList(ctx)) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			core, logs := observer.New(zap.InfoLevel)
			cfg := trio.Get(t).ClientConfig()
			// A second attempt would come too late for the context.
			cfg.Logger, cfg.BackoffWaitBetween = zap.New(core), time.Minute
			cli := subject.Start(t, cfg)
			kit.CheckWorks(t, cli)
			kit.Check(t, cli.Close())
			logs.TakeAll()

			ctx := kit.Within(t, kit.Brief)
			if err := call(ctx, cli); etcdx.Classify(err) != etcdx.ClassClosed || ctx.Err() != nil {
				t.Errorf("got %v, of the class %v", err, etcdx.Classify(err))
			}
			if logs.Len() > 1 {
				t.Errorf("%d lines were logged, first: %s", logs.Len(), logs.All()[0].Message)
			}
		})
	}
}

// losingFirstReply returns a client whose first attempt at method reaches etcd, and
// then fails as if the connection had broken.
func losingFirstReply(t *testing.T, c *cluster.Cluster, method string) *clientv3.Client {
	var attempts atomic.Int32
	cfg := c.ClientConfig()
	intercept(&cfg, func(ctx context.Context, called string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		err := invoke(ctx, called, req, reply, cc, opts...)
		if called != method || attempts.Add(1) > 1 {
			return err
		}
		return status.Error(codes.Unavailable, "error reading from server: EOF")
	})
	return subject.Start(t, cfg)
}

// clientv3 resends a Revoke, and the second one finds no lease.
func TestARevokeWhoseReplyIsLostMayHaveBeenApplied(t *testing.T) {
	t.Parallel()
	c, ctx := trio.Get(t), kit.Bounded(t)
	cli := losingFirstReply(t, c, pb.Lease_LeaseRevoke_FullMethodName)
	lease, err := cli.Grant(ctx, 60)
	kit.Check(t, err)

	if _, err := cli.Revoke(ctx, lease.ID); !etcdx.MaybeApplied(err) {
		t.Errorf("the Revoke worked, but %v says that it was not applied", err)
	}
	if _, err := cli.Revoke(ctx, lease.ID); !errors.Is(err, rpctypes.ErrLeaseNotFound) || etcdx.MaybeApplied(err) {
		t.Errorf("a Revoke that was sent once and refused gave %v, maybe applied: %t", err, etcdx.MaybeApplied(err))
	}
}

func TestARemovedEndpointGetsALastEvent(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	var events kit.Record[etcdx.Event]
	cfg := kit.Through(c.ClientConfig(), c.Members...)
	cfg.Endpoints = append(cfg.Endpoints, "http://"+proxy.ClosedPort(t))
	cli := subject.Start(t, cfg, etcdx.WithObserver(events.Add))

	// gauge is what a program that follows the events believes.
	gauge := func(want ...etcdx.MemberState) func() error {
		return func() error {
			_ = etcdx.CheckQuorum(kit.Within(t, kit.Brief), cli)
			got := make([]etcdx.MemberState, len(cfg.Endpoints))
			for _, e := range events.All() {
				if i := slices.Index(cfg.Endpoints, e.Endpoint); i >= 0 && e.Kind == etcdx.EventMemberChanged {
					got[i] = e.State
				}
			}
			if !slices.Equal(got, want) {
				return fmt.Errorf("the events say %v, want %v", got, want)
			}
			return nil
		}
	}
	kit.Eventually(t, gauge(etcdx.MemberHealthy, etcdx.MemberHealthy, etcdx.MemberHealthy, etcdx.MemberUnreachable))
	cli.SetEndpoints(cfg.Endpoints[1:3]...)
	kit.Eventually(t, gauge(etcdx.MemberUnknown, etcdx.MemberHealthy, etcdx.MemberHealthy, etcdx.MemberUnknown))
}
