package harm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// checkRunsAs requires calls and new watches to have the rights of a confined user, and no more.
func checkRunsAs(ctx context.Context, t *testing.T, cli *clientv3.Client, user string) {
	t.Helper()
	if _, err := cli.Put(ctx, "forbidden", "v"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("a Put of a key that %s may not write returned %v", user, err)
	}
	put, err := cli.Put(ctx, user, "v")
	if err != nil {
		t.Fatalf("a Put of %s's own key: %v", user, err)
	}
	kit.ExpectEvent(t, cli.Watch(ctx, user, clientv3.WithRev(put.Header.Revision)), "v")
	refusal := kit.Receive(t, cli.Watch(ctx, "forbidden", clientv3.WithCreatedNotify()))
	if etcdx.Classify(refusal.Err()) != etcdx.ClassDenied {
		t.Errorf("a watch of a key that %s may not read gave %v", user, refusal.Err())
	}
}

func withToken(ctx context.Context, token string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, token)
}

// forwarded returns ctx as a service would pass it on from a caller that uses clientv3.
func forwarded(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataClientAPIVersionKey, "3.7")
}

func TestLoggingInForSomeoneElseLeavesTheClientWhoItWas(t *testing.T) {
	t.Parallel()
	authenticate := func(ctx context.Context, cli *clientv3.Client, name, password string) (string, error) {
		resp, err := cli.Authenticate(ctx, name, password)
		return (*pb.AuthenticateResponse)(resp).GetToken(), err
	}
	for how, logIn := range map[string]func(context.Context, *clientv3.Client, string, string) (string, error){
		"plainly": authenticate,
		"with a caller's metadata": func(ctx context.Context, cli *clientv3.Client, name, password string) (string, error) {
			return authenticate(forwarded(ctx), cli, name, password)
		},
		"on the bare connection": func(ctx context.Context, cli *clientv3.Client, name, password string) (string, error) {
			req := &pb.AuthenticateRequest{Name: name, Password: password}
			resp, err := pb.NewAuthClient(cli.ActiveConnection()).Authenticate(forwarded(ctx), req)
			return resp.GetToken(), rpctypes.Error(err)
		},
	} {
		t.Run(how, func(t *testing.T) {
			kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
				c, ctx := secured.Get(t), kit.Bounded(t)
				cfg := kit.ConfinedUser(t, c)
				cli := kind.Start(t, cfg)

				if _, err := logIn(ctx, cli, cfg.Username, "wrong"); !errors.Is(err, rpctypes.ErrAuthFailed) {
					t.Errorf("a wrong password for the client's own user returned %v", err)
				}
				for _, login := range []clientv3.Config{cfg, c.ClientConfig()} {
					token, err := logIn(ctx, cli, login.Username, login.Password)
					if err != nil || token == "" {
						t.Errorf("logging in as %s gave a token of %d bytes, and %v", login.Username, len(token), err)
					}
				}
				checkRunsAs(ctx, t, cli, cfg.Username)
			})
		})
	}
}

// The context of a call in progress has all the marks of clientv3's own login.
func TestAnInterceptorThatLogsInForSomeoneElseLeavesTheClientWhoItWas(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		cfg := kit.ConfinedUser(t, secured.Get(t))
		var (
			self   atomic.Pointer[clientv3.Client]
			tokens kit.Record[string]
		)
		intercept(&cfg, func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == pb.KV_DeleteRange_FullMethodName {
				resp, err := self.Load().Authenticate(ctx, cluster.RootUser, cluster.RootPassword)
				if err != nil {
					return err
				}
				tokens.Add(resp.Token)
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		})
		cli := kind.Start(t, cfg)
		self.Store(cli)

		if _, err := cli.Delete(kit.Bounded(t), "forbidden"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Errorf("a Delete of a forbidden key returned %v", err)
		}
		if got := tokens.All(); len(got) == 0 || slices.Contains(got, "") {
			t.Error("the interceptor got no token")
		}
		checkRunsAs(kit.Bounded(t), t, cli, cfg.Username)
	})
}

func TestAForwardedTokenHoldsForItsOwnCallsAlone(t *testing.T) {
	kit.SkipBehindProxy(t, "shares one token among its clients' watches")
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c, ctx := secured.Get(t), kit.Bounded(t)
		anonymous := c.ClientConfig()
		anonymous.Username, anonymous.Password = "", ""
		users := []clientv3.Config{kit.ConfinedUser(t, c), kit.ConfinedUser(t, c)}
		cli := kind.Start(t, anonymous)

		for _, user := range users {
			login, err := cli.Authenticate(forwarded(ctx), user.Username, user.Password)
			kit.Check(t, err)
			checkRunsAs(withToken(forwarded(ctx), login.Token), t, cli, user.Username)
			if _, err := cli.Put(ctx, user.Username, "v"); !errors.Is(err, rpctypes.ErrUserEmpty) {
				t.Errorf("a Put with no token returned %v", err)
			}
		}
	})
}

func TestAPasswordThatIsSetOnTheClientIsUsedForTheNextLogin(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{Auth: true})
		cfg := kit.ConfinedUser(t, c.Cluster)
		cli := kind.Start(t, cfg)
		cli.Password = "rotated"
		// This voids the user's tokens.
		kit.Check(t, kit.ErrOf(c.Admin().UserChangePassword(kit.Bounded(t), cfg.Username, "rotated")))
		checkRunsAs(kit.Bounded(t), t, cli, cfg.Username)
	})
}

// A request with no token runs as the user that the certificate names, so nothing
// tells the client that it has to log in.
func TestAPasswordOutranksACertificateOnceAuthIsEnabled(t *testing.T) {
	t.Parallel()
	for name, certificate := range map[string]string{"that names no user": "nobody", "that names root": cluster.RootUser} {
		t.Run(name, func(t *testing.T) {
			kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
				c := cluster.Start(t, cluster.Config{ClientCertAuth: true})
				cfg := kit.ConfinedUser(t, c.Cluster)
				presentAs(t, c, &cfg, certificate)
				cli := kind.Start(t, cfg)
				kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), cfg.Username, "before")))

				c.EnableAuth()
				watch := kit.Watch(t, cli, cfg.Username)
				for range 10 {
					kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), cfg.Username, "after")))
					kit.ExpectEvent(t, watch, "after")
				}
				checkRunsAs(kit.Bounded(t), t, cli, cfg.Username)
			})
		})
	}
}

func TestAutoSyncSendsNoPasswordToAnotherCluster(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		other := cluster.Start(t, cluster.Config{}).Members[0]
		c := cluster.Start(t, cluster.Config{Auth: true, AdvertiseClientURL: other.Endpoint()})
		logins := kit.CountRequests(t, "Authenticate", other)
		syncs := kit.CountRequests(t, "MemberList", c.Members[0], other)

		cfg := c.ClientConfig()
		cfg.AutoSyncInterval = 50 * time.Millisecond
		kind.Start(t, cfg)
		kit.Eventually(t, func() error {
			if n := syncs.Total(); n < 8 {
				return fmt.Errorf("the members were listed only %d times", n)
			}
			return nil
		})
		if n := logins.Total(); n > 0 {
			t.Errorf("the other cluster was sent the password %d times", n)
		}
	})
}

func TestAStrayAmongTheEndpointsIsSentNoPassword(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	stray := cluster.Start(t, cluster.Config{}).Members[0]
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true})
	c.DelayClients(20 * time.Millisecond) // the stray answers first
	logins := kit.CountRequests(t, "Authenticate", stray)

	cfg := c.ClientConfig()
	cfg.Endpoints = append([]string{stray.Endpoint()}, cfg.Endpoints...)
	for range 4 {
		kit.CheckWorks(t, subject.Start(t, cfg))
	}
	if n := logins.Total(); n > 0 {
		t.Errorf("the stray was sent the password %d times", n)
	}
}
