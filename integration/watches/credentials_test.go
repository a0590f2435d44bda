package watches

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// A rotatedToken is a program's own credentials.
type rotatedToken struct{ atomic.Pointer[string] }

func (r *rotatedToken) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{rpctypes.TokenFieldNameGRPC: *r.Load()}, nil
}

func (*rotatedToken) RequireTransportSecurity() bool { return false }

func TestANewWatchUsesTheTokenThatTheProgramHasRotated(t *testing.T) {
	kit.SkipBehindProxy(t, "keeps the token of its first watch")
	t.Parallel()
	const tokenTTL = 3 * time.Second
	c := cluster.Start(t, cluster.Config{Auth: true, JWT: true, TokenTTL: tokenTTL})
	var token rotatedToken
	rotate := func() {
		resp, err := c.Admin().Authenticate(kit.Bounded(t), cluster.RootUser, cluster.RootPassword)
		kit.Check(t, err)
		token.Store(&resp.Token)
	}
	rotate()
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = "", ""
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithPerRPCCredentials(&token))
	cli := subject.Start(t, cfg)
	rotate()
	running := kit.Watch(t, cli, "key")

	time.Sleep(tokenTTL + time.Second)
	rotate()
	added := kit.Watch(t, cli, "key")
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "key", "v")))
	kit.ExpectEvent(t, running, "v")
	kit.ExpectEvent(t, added, "v")
}

func TestNoWatchIsRefusedWhileAScriptAddsRoles(t *testing.T) {
	cluster.Long(t)
	kit.SkipBehindProxy(t, "keeps the token of its first watch")
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true, JWT: true})
	if !c.AtLeast(3, 5, 6) {
		t.Skip("this server may refuse a stale token as permission denied")
	}
	cli := subject.Start(t, c.AddUser("user", "password", "mine", cluster.ReadWrite))
	watches := []clientv3.WatchChan{kit.Watch(t, cli, "mine")}

	ctx, stop := context.WithCancel(t.Context())
	var script sync.WaitGroup
	defer script.Wait()
	defer stop()
	script.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(30 * time.Millisecond) {
			_, _ = c.Admin().RoleAdd(ctx, kit.Unique())
		}
	})
	for range 30 {
		time.Sleep(100 * time.Millisecond)
		watches = append(watches, kit.Watch(t, cli, "mine"))
	}
	stop()
	script.Wait()
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "mine", "v")))
	for _, ch := range watches {
		kit.ExpectEvent(t, ch, "v")
	}
}
