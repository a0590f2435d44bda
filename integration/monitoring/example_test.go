package monitoring

import (
	"context"
	"net/http"
	"time"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx"
)

// These are the snippets of docs/monitoring.md. libraries_test.go runs them.

func readiness(cli *clientv3.Client) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
		defer cancel()
		if err := etcdx.CheckQuorum(ctx, cli); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	}
}

func withMetrics(reg prometheus.Registerer) etcdx.Option {
	events := promauto.With(reg).NewCounterVec(prometheus.CounterOpts{
		Name: "etcd_client_events_total", Help: "Events in the etcd client.",
	}, []string{"kind"})
	healthy := promauto.With(reg).NewGaugeVec(prometheus.GaugeOpts{
		Name: "etcd_client_member_healthy", Help: "1 if the member was healthy when last checked.",
	}, []string{"endpoint"})

	return etcdx.WithObserver(func(e etcdx.Event) {
		events.WithLabelValues(e.Kind.String()).Inc()
		switch {
		case e.Kind == etcdx.EventMemberChanged && e.State == etcdx.MemberHealthy:
			healthy.WithLabelValues(e.Endpoint).Set(1)
		case e.Kind == etcdx.EventMemberChanged:
			healthy.WithLabelValues(e.Endpoint).Set(0)
		}
	})
}

func skipProbes(next grpc.UnaryClientInterceptor) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any,
		cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if etcdx.IsProbe(ctx) {
			return invoker(ctx, method, req, reply, cc, opts...)
		}
		return next(ctx, method, req, reply, cc, invoker, opts...)
	}
}

func skipStreamProbes(next grpc.StreamClientInterceptor) grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string,
		streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		if etcdx.IsProbe(ctx) {
			return streamer(ctx, desc, cc, method, opts...)
		}
		return next(ctx, desc, cc, method, streamer, opts...)
	}
}

func countCalls(cfg *clientv3.Config, metrics *grpcprom.ClientMetrics) {
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithChainUnaryInterceptor(skipProbes(metrics.UnaryClientInterceptor())),
		grpc.WithChainStreamInterceptor(skipStreamProbes(metrics.StreamClientInterceptor())))
}

type withoutProbes struct{ stats.Handler }

func (h withoutProbes) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	if etcdx.IsProbe(ctx) {
		return ctx
	}
	return h.Handler.TagRPC(ctx, info)
}

func (h withoutProbes) HandleRPC(ctx context.Context, s stats.RPCStats) {
	if !etcdx.IsProbe(ctx) {
		h.Handler.HandleRPC(ctx, s)
	}
}

func traceCalls(cfg *clientv3.Config, provider trace.TracerProvider) {
	handler := otelgrpc.NewClientHandler(otelgrpc.WithTracerProvider(provider))
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(withoutProbes{handler}))
}
