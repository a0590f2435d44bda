package dropin

import (
	"context"
	"errors"
	"maps"
	"net"
	"testing"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// service is a program's own gRPC service, which returns etcd's errors as they
// come. Any API would do.
type service struct {
	healthpb.UnimplementedHealthServer
	etcd *clientv3.Client
}

func (s service) Check(ctx context.Context, _ *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	_, err := s.etcd.Put(clientv3.WithRequireLeader(ctx), "k", "v")
	return &healthpb.HealthCheckResponse{}, err
}

// callService makes one call, and returns the service's own counts by code.
func callService(t *testing.T, etcd *clientv3.Client) (map[string]float64, error) {
	metrics, registry := grpcprom.NewServerMetrics(), prometheus.NewRegistry()
	kit.Check(t, registry.Register(metrics))
	server := grpc.NewServer(grpc.UnaryInterceptor(metrics.UnaryServerInterceptor()))
	healthpb.RegisterHealthServer(server, service{etcd: etcd})
	l, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Check(t, err)
	go func() { _ = server.Serve(l) }()
	defer server.Stop()

	conn, err := grpc.NewClient("passthrough:///"+l.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	kit.Check(t, err)
	defer func() { _ = conn.Close() }()
	_, callErr := healthpb.NewHealthClient(conn).Check(kit.Bounded(t), &healthpb.HealthCheckRequest{})

	families, err := registry.Gather()
	kit.Check(t, err)
	counts := make(map[string]float64)
	for _, family := range families {
		for _, series := range family.GetMetric() {
			for _, label := range series.GetLabel() {
				if family.GetName() == "grpc_server_handled_total" && label.GetName() == "grpc_code" {
					counts[label.GetValue()] += series.GetCounter().GetValue()
				}
			}
		}
	}
	return counts, callErr
}

func TestAServiceCountsALeaderChangeAsUnavailableAndNotUnknown(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 2})
	cfg := kit.Through(c.ClientConfig(), c.Members...) // grpc-proxy drops the demand for a leader from a Put
	cfg.Endpoints = cfg.Endpoints[:1]
	ours, theirs := subject.Start(t, cfg), kit.Clientv3.Start(t, cfg)

	c.Members[1].Kill()
	kit.Eventually(t, func() error {
		if c.Metric(c.Members[0], "etcd_server_has_leader") != 0 {
			return errors.New("the survivor still has a leader")
		}
		return nil
	})

	for code, cli := range map[string]*clientv3.Client{"Unavailable": ours, "Unknown": theirs} {
		counts, err := callService(t, cli)
		if !maps.Equal(counts, map[string]float64{code: 1}) || !etcdx.IsLeaderChange(err) {
			t.Errorf("the service counted %v and returned %v, want one %s", counts, err, code)
		}
	}
}
