package failover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/gateway"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestAClientWithOneAddressLeavesAnIsolatedMember(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		leader, followers := c.Leader(), c.Followers()
		bad, id := followers[0], c.ClusterID(leader)

		front := c.StartBalancer()
		front.Drop(leader)
		front.Drop(followers[1])
		balanced := c.ClientConfig()
		balanced.Endpoints = []string{front.Endpoint()}

		// The dialer stands in for a name whose record changes.
		var record atomic.Pointer[cluster.Member]
		record.Store(bad)
		named := c.ClientConfig()
		named.Endpoints = []string{"http://etcd.test:2379"}
		named.DialOptions = append(named.DialOptions, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", record.Load().Proxy.Addr())
		}))

		watches, callers := make(map[string]clientv3.WatchChan), make(map[string]clientv3.KV)
		for name, cfg := range map[string]clientv3.Config{"TCP balancer": balanced, "name": named} {
			watches[name], _ = kit.ConfirmedWatch(t.Context(), t, subject.Start(t, cfg))
			callers[name] = subject.Start(t, cfg)
			awaitSteadyCalls(t, callers[name], id)
		}

		bad.Isolate()
		front.Add(leader)
		front.Add(followers[1])
		front.Drop(bad)
		record.Store(leader)
		kit.Put(t, c, "key", "value")
		for name := range watches {
			t.Run(name, func(t *testing.T) {
				kit.ExpectEvent(t, watches[name], "value")
				awaitSteadyCalls(t, callers[name], id)
			})
		}
	})
}

func TestAWatchBehindAGatewayLeavesABadMember(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		for _, f := range []struct {
			kit.Fault
			dropped bool // so that every probe is answered
		}{{kit.Frozen, true}, {kit.Isolated, false}} {
			t.Run(fmt.Sprintf("%s/dropped=%t", f.Name, f.dropped), func(t *testing.T) {
				c := c.For(t)
				g, cfg := c.StartGateway(gateway.Rules{}), c.ClientConfig()
				cfg.Endpoints = []string{g.Endpoint()}
				watch, server := kit.ConfirmedWatch(t.Context(), t, subject.Start(t, cfg))

				bad := c.Member(server)
				if f.dropped {
					g.Drop(bad.Proxy.Addr())
				}
				f.Strike(t, c, bad)
				c.Leader()
				kit.Put(t, c, "key", f.Name)
				kit.ExpectEvent(t, watch, f.Name)
			})
		}
	})
}

func TestAGatewayThatRefusesProbesHoldsNoWrite(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	for name, rules := range map[string]gateway.Rules{
		"by method": {Forbid: []string{pb.KV_Range_FullMethodName, pb.Maintenance_Status_FullMethodName, "/grpc.health.v1.Health/Check"}},
		"by header": {RequireHeader: "tenant"},
	} {
		for _, endpoints := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s/endpoints=%d", name, endpoints), func(t *testing.T) {
				cfg := c.ClientConfig()
				cfg.Endpoints = nil
				var gateways []*gateway.Gateway
				for range endpoints {
					g := c.For(t).StartGateway(rules)
					gateways, cfg.Endpoints = append(gateways, g), append(cfg.Endpoints, g.Endpoint())
				}
				cli := subject.Start(t, cfg, etcdx.WithHealthInterval(100*time.Millisecond))
				ctx := metadata.AppendToOutgoingContext(t.Context(), "tenant", "ours")
				write := func() {
					t.Helper()
					ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
					defer cancel()
					for range 10 {
						_, err := cli.Put(ctx, "called", "")
						kit.Check(t, err)
					}
				}

				write()
				kit.ConfirmedWatch(ctx, t, cli) // keeps the probes coming
				kit.Eventually(t, func() error {
					if !slices.ContainsFunc(gateways, func(g *gateway.Gateway) bool { return g.Refused() > 0 }) {
						return errors.New("no probe has been refused")
					}
					return nil
				})
				write()
			})
		}
	}
}
