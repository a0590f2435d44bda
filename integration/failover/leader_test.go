package failover

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

func TestWatchAndLeaseSurviveTheDeathOfTheLeaderThatServesThem(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		displacing := c.ClientConfig()
		displacing.DialOptions = append(displacing.DialOptions, grpc.WithUnaryInterceptor(kit.PassThrough))
		variants := []struct {
			name  string
			ctx   context.Context
			cfg   clientv3.Config
			opts  []etcdx.Option
			watch clientv3.WatchChan
			lease kit.Renewals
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
			cli, spread := kit.StartOn(t, c, leader, v.cfg, v.opts...)
			v.watch = cli.Watch(v.ctx, "key")
			_, v.lease = kit.Hold(v.ctx, t, cli, 9) // enough for an election that takes a second round
			spread()
		}
		kit.Put(t, c, "key", "before")
		for _, v := range variants {
			kit.ExpectEvent(t, v.watch, "before")
		}

		leader.Kill()
		killed := time.Now()
		c.Leader()
		kit.Put(t, c, "key", "after")
		for _, v := range variants {
			t.Run(v.name, func(t *testing.T) {
				kit.ExpectEvent(t, v.watch, "after")
				kit.ExpectKept(t, killed, v.lease)
			})
		}
	})
}

func TestWhoRequiresALeaderHearsThatThereIsNone(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for _, f := range []kit.Fault{kit.Killed, kit.Frozen} {
		t.Run(f.Name, func(t *testing.T) {
			kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
				ctx := clientv3.WithRequireLeader(t.Context())
				var strict, lenient []clientv3.WatchChan
				var leases []kit.Renewals
				for _, m := range c.Members[1:] { // one that goes and one that stays
					cli, spread := kit.StartOn(t, c, m, c.ClientConfig())
					strict = append(strict, cli.Watch(ctx, "key"))
					lenient = append(lenient, cli.Watch(t.Context(), "key"))
					_, lease := kit.Hold(ctx, t, cli, 600)
					leases = append(leases, lease)
					spread()
				}

				f.Inflict(c, c.Members[0])
				f.Inflict(c, c.Members[1])
				for i := range strict {
					if err := kit.ExpectEnd(t, strict[i]); !errors.Is(err, rpctypes.ErrNoLeader) {
						t.Errorf("watch %d ended with %v, want ErrNoLeader", i, err)
					}
					kit.ExpectClosed(t, leases[i])
				}

				f.Undo(c, c.Members[0])
				c.Leader()
				kit.Put(t, c, "key", "value")
				for _, watch := range lenient {
					kit.ExpectEvent(t, watch, "value")
				}
			})
		})
	}
}
