package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const idleClients = 1000

// BenchmarkIdleClients gives the cost of 1,000 clients of three members, each with
// one idle watch. One op is a second of idleness.
//
// The yardstick for etcdx's quorum reads is the cheapest probe there is: a gRPC
// health check each second, from a client with member health off. The client's CPU
// includes the relay of the members' heartbeats, which is the same for all.
func BenchmarkIdleClients(b *testing.B) {
	b.Run("client=clientv3", func(b *testing.B) { benchmarkIdleClients(b, kit.Clientv3, false) })
	b.Run("client=healthcheck", func(b *testing.B) {
		benchmarkIdleClients(b, func(cfg clientv3.Config) (*clientv3.Client, error) {
			return etcdx.New(cfg, etcdx.WithHealthInterval(0))
		}, true)
	})
	b.Run("client=etcdx", func(b *testing.B) { benchmarkIdleClients(b, kit.Etcdx, false) })
}

func benchmarkIdleClients(b *testing.B, k kit.Kind, healthChecks bool) {
	c := cluster.Start(b, cluster.Config{Size: 3})
	probes := func() float64 { return c.MetricSum("grpc_server_started_total", "grpc_type", "unary") }
	memory := liveMemory()
	for i := range idleClients {
		cli := connect(b, k, c)
		cli.Watch(b.Context(), fmt.Sprint(key, i))
		if healthChecks {
			go checkEachSecond(b.Context(), cli)
		}
	}
	time.Sleep(3 * time.Second) // until all have been idle for a cycle of probes

	start, probed := time.Now(), probes()
	served, m := serverCPU(b, c), startMeter(b)
	for b.Loop() {
		time.Sleep(time.Second)
	}
	m.reportLoad()
	b.ReportMetric(float64(serverCPU(b, c)-served)/time.Since(m.start).Seconds(), "server-cpu-ns/s")
	b.ReportMetric((probes()-probed)/time.Since(start).Seconds(), "probes/s")
	b.ReportMetric((liveMemory()-memory)/idleClients, "B/client")
	requireWatches(b, c, idleClients)
}

func checkEachSecond(ctx context.Context, cli *clientv3.Client) {
	for ctx.Err() == nil {
		_, _ = healthpb.NewHealthClient(cli.ActiveConnection()).Check(clientv3.WithRequireLeader(ctx), &healthpb.HealthCheckRequest{})
		time.Sleep(time.Second)
	}
}
