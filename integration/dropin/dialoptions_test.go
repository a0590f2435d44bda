package dropin

import (
	"context"
	"errors"
	"net"
	"sync"
	"syscall"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestTheCallersDialerGivesMeaningToABareName(t *testing.T) {
	t.Parallel()
	c := single.Get(t)
	cfg := c.ClientConfig()
	forward := dialerTo(cfg.Endpoints[0])
	cfg.Endpoints = []string{"etcd-pod-0"}
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		if addr != "etcd-pod-0" {
			t.Errorf("the dialer was given %q", addr)
		}
		return forward(ctx, addr)
	})}
	cli := subject.Start(t, cfg)
	kit.CheckWorks(t, cli)
	resp, err := cli.Status(kit.Bounded(t), "etcd-pod-0")
	if err != nil || resp.Leader != c.Members[0].ID {
		t.Errorf("Status returned %v, %v", resp, err)
	}
}

func TestTheErrorOfTheCallersDialerStaysReachable(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cfg.DialTimeout, cfg.DialOptions = kit.Brief, []grpc.DialOption{grpc.WithContextDialer(dialerTo("http://" + proxy.ClosedPort(t)))}
	if err := newFailure(t, cfg); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %v", err)
	}
}

type tokenCredentials string

func (tokenCredentials) RequireTransportSecurity() bool { return true }

func (c tokenCredentials) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{rpctypes.TokenFieldNameGRPC: string(c)}, nil
}

func TestTheCallersCredentialsSecureTheConnectionAndLogIn(t *testing.T) {
	t.Parallel()
	c, ctx := secured.Get(t), kit.Bounded(t)
	user := kit.ConfinedUser(t, c)
	login, err := c.Admin().Authenticate(ctx, user.Username, user.Password)
	kit.Check(t, err)

	cli := subject.Start(t, clientv3.Config{
		Endpoints: []string{kit.HostPort(user.Endpoints[0])}, DialTimeout: kit.Patience, Logger: user.Logger,
		DialOptions: []grpc.DialOption{
			grpc.WithTransportCredentials(credentials.NewTLS(user.TLS)),
			grpc.WithPerRPCCredentials(tokenCredentials(login.Token)),
		},
	})
	kit.Check(t, kit.ErrOf(cli.Put(ctx, user.Username, "v")))
	if _, err := cli.Put(ctx, "forbidden", "v"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("got %v", err)
	}
}

func TestTheCallersInterceptorsSeeCallsAndStreams(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"chained", "in place of clientv3's"} {
		t.Run(how, func(t *testing.T) {
			var seen sync.Map
			unary := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				seen.Store(method, true)
				return invoke(ctx, method, req, reply, cc, opts...)
			}
			stream := func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				seen.Store(method, true)
				return open(ctx, desc, cc, method, opts...)
			}
			cfg := secured.Get(t).ClientConfig()
			cfg.DialOptions = []grpc.DialOption{grpc.WithUnaryInterceptor(unary), grpc.WithStreamInterceptor(stream)}
			if how == "chained" {
				cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(unary), grpc.WithChainStreamInterceptor(stream)}
			}
			cli, ctx := subject.Start(t, cfg), kit.Bounded(t)
			kit.CheckWorks(t, cli)
			kit.Check(t, kit.ErrOf(cli.Status(ctx, cfg.Endpoints[0])))
			for _, method := range []string{
				pb.Auth_Authenticate_FullMethodName, pb.KV_Put_FullMethodName, pb.Maintenance_Status_FullMethodName,
				pb.Watch_Watch_FullMethodName, pb.Lease_LeaseKeepAlive_FullMethodName,
			} {
				if _, ok := seen.Load(method); !ok {
					t.Errorf("%s went past the interceptors", method)
				}
			}
			checkStatus(t, kit.ErrOf(cli.Revoke(ctx, missingLease)), rpctypes.ErrLeaseNotFound)
		})
	}
}

// ownServiceConfig sticks to one member, and lets no Put through.
var ownServiceConfig = grpc.WithDefaultServiceConfig(`{
	"loadBalancingConfig": [{"pick_first": {}}],
	"methodConfig": [{"name": [{"service": "etcdserverpb.KV", "method": "Put"}], "maxRequestMessageBytes": 1}]
}`)

func TestTheCallersServiceConfigIsIgnoredAsClientv3IgnoresIt(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	cfg := kit.Through(c.ClientConfig(), c.Members...)
	cfg.DialOptions = []grpc.DialOption{ownServiceConfig}
	cli := subject.Start(t, cfg)
	kit.CheckWorks(t, cli)
	awaitServedBy(t, cli, c.Members...)
}

func TestTheCallersServiceConfigRulesOnceClientv3sIsDisabled(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	cfg := kit.Through(c.ClientConfig(), c.Members...)
	cfg.DialOptions = []grpc.DialOption{ownServiceConfig, grpc.WithDisableServiceConfig()}
	cli := subject.Start(t, cfg)
	if _, err := cli.Put(kit.Bounded(t), "k", "v"); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("a Put returned %v", err)
	}
	if served, err := servedBy(t, cli); len(served) != 1 || err != nil {
		t.Errorf("served by %v, %v", served, err)
	}
}

func TestNewGivesTheCauseUnderTheCallersBalancer(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cfg.Endpoints, cfg.DialTimeout = []string{proxy.ClosedPort(t)}, kit.Brief
	cfg.DialOptions = []grpc.DialOption{ownServiceConfig, grpc.WithDisableServiceConfig()}
	checkLines(t, newFailure(t, cfg), cfg.Endpoints, "connection refused")
}

func TestADeadlineCarriesTheCauseButNoProofUnderAnotherBalancer(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cfg.Endpoints, cfg.DialTimeout = []string{proxy.ClosedPort(t)}, 0
	onClientv3 := etcdx.NewKV(kit.Clientv3.Start(t, cfg))
	cfg.DialOptions = []grpc.DialOption{ownServiceConfig, grpc.WithDisableServiceConfig()}
	for _, kv := range []clientv3.KV{subject.Start(t, cfg), onClientv3} {
		_, err := kv.Delete(kit.Within(t, kit.Brief), "k")
		checkLines(t, err, cfg.Endpoints, "connection refused")
		if !errors.Is(err, context.DeadlineExceeded) || !etcdx.MaybeApplied(err) {
			t.Errorf("want a deadline that may have been applied, got %v", err)
		}
	}
}
