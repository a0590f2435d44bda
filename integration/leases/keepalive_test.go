package leases

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestKeepAliveOnceWaitsForALeader(t *testing.T) {
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		kit.SkipBehindProxy(t, "renews with a clientv3 of its own, which gives up")
		cli := subject.Start(t, c.ClientConfig())
		grant, err := cli.Grant(kit.Bounded(t), 60)
		kit.Check(t, err)
		for _, m := range c.Members {
			m.Isolate()
		}
		kit.AwaitNoLeader(t, c, c.Members...)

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

// Servers before 3.7 count a canceled keep-alive stream as Unavailable.
func TestKeepAliveStreamsEndCleanly(t *testing.T) {
	kit.SkipBehindProxy(t, "has keep-alive streams of its own")
	const clients = 50
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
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
