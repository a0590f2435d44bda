package dropin

import (
	"context"
	"errors"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestNewWaitsOutALeaderChangeDuringLogin(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true})
	leader := c.Leader()
	killBeforeLogin := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if method == pb.Auth_Authenticate_FullMethodName && leader != nil {
			leader.Kill()
			leader = nil
		}
		return invoke(ctx, method, req, reply, cc, opts...)
	}
	cfg := c.ClientConfig()
	cfg.DialTimeout, cfg.DialOptions = kit.Patience, []grpc.DialOption{grpc.WithChainUnaryInterceptor(killBeforeLogin)}
	cli := subject.Start(t, cfg)
	c.Leader()
	kit.CheckWorks(t, cli)
}

func TestAPasswordDecidesWhoTheClientIs(t *testing.T) {
	t.Parallel()
	cfg := kit.ConfinedUser(t, secured.Get(t))
	cli, ctx := subject.Start(t, cfg), kit.Bounded(t)
	kit.Check(t, kit.ErrOf(cli.Put(ctx, cfg.Username, "v")))
	if _, err := cli.Put(ctx, "forbidden", "v"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("got %v", err)
	}
}

func TestAPasswordIsHarmlessBeforeAuthIsOnAndUsedAfterwards(t *testing.T) {
	if cluster.ThroughGRPCProxy() {
		t.Skip("grpc-proxy watches with the token that its own stream opened with")
	}
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = cluster.RootUser, cluster.RootPassword
	cli := subject.Start(t, cfg)
	kit.CheckWorks(t, cli)
	c.EnableAuth()
	kit.CheckWorks(t, cli)
}

func TestACallRenewsATokenThatHasGoneStale(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	cfg := kit.ConfinedUser(t, c)
	cli, ctx := subject.Start(t, cfg), kit.Bounded(t)
	kit.Check(t, kit.ErrOf(c.Admin().UserChangePassword(ctx, cfg.Username, cfg.Password))) // which voids the user's tokens
	kit.Check(t, kit.ErrOf(cli.Put(ctx, cfg.Username, "v")))

	kit.Check(t, kit.ErrOf(c.Admin().UserChangePassword(ctx, cfg.Username, "changed")))
	if _, err := cli.Put(ctx, cfg.Username, "v"); !errors.Is(err, rpctypes.ErrAuthFailed) {
		t.Errorf("with the old password: got %v", err)
	}
}
