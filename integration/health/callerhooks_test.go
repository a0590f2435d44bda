package health

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/roundrobin"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestAnInterceptorMayCallAnotherClientWithAProbesContext(t *testing.T) {
	t.Parallel()
	c, audit := cluster.Start(t, cluster.Config{}), cluster.Start(t, cluster.Config{})
	other, auditID := subject.Start(t, audit.ClientConfig()), audit.ClusterID(audit.Members[0])

	findings := make(chan error)
	callOther := func(ctx context.Context) error {
		resp, err := other.Put(ctx, "audit", "")
		if err != nil {
			return err
		}
		if got := resp.Header.GetClusterId(); got != auditID {
			return fmt.Errorf("a write for cluster %x was answered by %x", auditID, got)
		}
		if _, err := other.Put(ctx, "audit", "", clientv3.WithLease(404)); err == nil {
			return errors.New("a write under a lease that does not exist returned no error")
		} else if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return err
		}
		return nil
	}
	cfg := c.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			// The values are what matters. A probe may be canceled at any time.
			nested, cancel := context.WithTimeout(context.WithoutCancel(ctx), kit.Patience)
			defer cancel()
			select {
			case findings <- callOther(nested):
			default:
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}))

	// The client only watches, so each of its unary calls is a probe.
	kit.ConfirmedWatch(t.Context(), t, subject.Start(t, cfg, etcdx.WithHealthInterval(100*time.Millisecond)))
	for range 3 {
		err, _ := kit.Next(t, findings)
		kit.Check(t, err)
	}
}

// countingPolicy is round_robin, but counts how often it is told to connect.
type countingPolicy struct{ balancer.Builder }

type countingBalancer struct{ balancer.Balancer }

var connectsAsked atomic.Int64

func init() { balancer.Register(countingPolicy{balancer.Get(roundrobin.Name)}) }

func (countingPolicy) Name() string { return "counting_round_robin" }

func (p countingPolicy) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	return countingBalancer{p.Builder.Build(cc, opts)}
}

func (b countingBalancer) ExitIdle() {
	connectsAsked.Add(1)
	b.Balancer.ExitIdle()
}

func TestCallsDoNotDisturbTheCallersOwnBalancer(t *testing.T) {
	t.Parallel()
	cfg := cluster.Start(t, cluster.Config{}).ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig": [{%q: {}}]}`, countingPolicy{}.Name())))
	cli := subject.Start(t, cfg)
	_, err := cli.Get(kit.Bounded(t), "key")
	kit.Check(t, err)

	const calls = 50
	before := connectsAsked.Load()
	kit.Check(t, readMany(t.Context(), cli, calls, kit.Patience))
	if n := connectsAsked.Load() - before; n > calls/10 {
		t.Errorf("%d calls told the balancer to connect %d times", calls, n)
	}

	// This shows that the balancer is in use, and would have counted.
	cli.ActiveConnection().Connect()
	kit.Eventually(t, func() error {
		if connectsAsked.Load() == before {
			return errors.New("the balancer does not hear of Connect")
		}
		return nil
	})
}
