package monitoring

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	oldgrpcprom "github.com/grpc-ecosystem/go-grpc-prometheus"
	"github.com/prometheus/client_golang/prometheus"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// series returns the values of a counter or a gauge, summed by one label.
func series(t *testing.T, reg *prometheus.Registry, name, label string) map[string]float64 {
	t.Helper()
	families, err := reg.Gather()
	kit.Check(t, err)
	values := make(map[string]float64)
	for _, family := range families {
		for _, m := range family.Metric {
			for _, l := range m.Label {
				if family.GetName() == name && l.GetName() == label {
					values[l.GetValue()] += m.GetCounter().GetValue() + m.GetGauge().GetValue()
				}
			}
		}
	}
	return values
}

func TestTheReadinessHandlerAndTheMetricsFollowAnOutage(t *testing.T) {
	t.Parallel()
	c, reg := cluster.Start(t, cluster.Config{}), prometheus.NewRegistry()
	m := c.Members[0]
	handler := readiness(start(t, kit.Through(c.ClientConfig(), c.Members...), withMetrics(reg)))
	await := func(code int, body string, gauge float64) {
		t.Helper()
		kit.Eventually(t, func() error {
			w := httptest.NewRecorder()
			handler(w, httptest.NewRequest(http.MethodGet, "/readyz", nil))
			healthy := series(t, reg, "etcd_client_member_healthy", "endpoint")
			if w.Code != code || !strings.Contains(w.Body.String(), body) || !maps.Equal(healthy, map[string]float64{m.Endpoint(): gauge}) {
				return fmt.Errorf("got %d %q, and the gauge %v", w.Code, w.Body, healthy)
			}
			return nil
		})
	}

	await(http.StatusOK, "", 1)
	m.Kill()
	await(http.StatusServiceUnavailable, m.Endpoint()+": connection refused", 0)
	c.Restart(m)
	await(http.StatusOK, "", 1)
	if events := series(t, reg, "etcd_client_events_total", "kind"); events["member_changed"] < 3 {
		t.Errorf("the events are %v, want at least 3 changes", events)
	}
}

func TestProbesStayOutOfMetricsAndTraces(t *testing.T) {
	t.Parallel()
	cfg := cluster.Start(t, cluster.Config{}).ClientConfig()
	current, archived, unfiltered := grpcprom.NewClientMetrics(), oldgrpcprom.NewClientMetrics(), grpcprom.NewClientMetrics()
	spans := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	countCalls(&cfg, current)
	traceCalls(&cfg, provider)
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithChainUnaryInterceptor(skipProbes(archived.UnaryClientInterceptor()), unfiltered.UnaryClientInterceptor()))

	cli := start(t, cfg)
	kit.AwaitStates(t, cli, etcdx.MemberHealthy)
	kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "key", "value")))
	kit.Check(t, kit.ErrOf(cli.Get(kit.Bounded(t), "key")))

	// A quorum check is no part of the caller's trace, and must not end its span.
	ctx, parent := provider.Tracer("test").Start(kit.Bounded(t), "parent")
	kit.Check(t, etcdx.CheckQuorum(ctx, cli))
	if !parent.IsRecording() {
		t.Error("the quorum check ended the caller's span")
	}

	want := map[string]float64{"Put": 1, "Range": 1}
	for name, got := range map[string]map[string]float64{"go-grpc-middleware": started(t, current), "go-grpc-prometheus": started(t, archived)} {
		if !maps.Equal(got, want) {
			t.Errorf("%s counted %v, want %v", name, got, want)
		}
	}
	if got := started(t, unfiltered); got["Range"] < 3 || got["Status"] < 1 {
		t.Errorf("there were no probes to leave out: %v", got)
	}
	traced := make(map[string]float64)
	for _, span := range spans.Started() {
		traced[strings.TrimPrefix(span.Name(), "etcdserverpb.KV/")]++
	}
	if want["parent"] = 1; !maps.Equal(traced, want) {
		t.Errorf("otelgrpc traced %v, want %v", traced, want)
	}
}

func TestALeasesQuorumReadsStayOutOfMetrics(t *testing.T) {
	t.Parallel()
	cfg := cluster.Start(t, cluster.Config{}).ClientConfig()
	filtered, unfiltered := grpcprom.NewClientMetrics(), grpcprom.NewClientMetrics()
	countCalls(&cfg, filtered)
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(unfiltered.StreamClientInterceptor()))
	cli := start(t, cfg)
	grant, err := cli.Grant(kit.Bounded(t), 6)
	kit.Check(t, err)
	renewals, err := cli.KeepAlive(kit.Bounded(t), grant.ID)
	kit.Check(t, err)

	for len(started(t, unfiltered)) < 2 { // until there is a stream that is not the keep-alive
		if <-renewals == nil {
			t.Fatal("no quorum read was sent as a stream")
		}
	}
	if got := slices.Sorted(maps.Keys(started(t, filtered))); !slices.Equal(got, []string{"LeaseGrant", "LeaseKeepAlive"}) {
		t.Errorf("counted %v", got)
	}
}

// started counts the calls of each method.
func started(t *testing.T, metrics prometheus.Collector) map[string]float64 {
	reg := prometheus.NewRegistry()
	reg.MustRegister(metrics)
	return series(t, reg, "grpc_client_started_total", "grpc_method")
}
