package etcdx

import (
	"context"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/pool"
)

func TestAProbeReadsEachAnswerAndLogsNone(t *testing.T) {
	for _, tc := range []struct {
		serving healthpb.HealthCheckResponse_ServingStatus
		err     error
		want    pool.Condition
	}{
		{serving: healthpb.HealthCheckResponse_SERVING, want: pool.Healthy},
		{serving: healthpb.HealthCheckResponse_NOT_SERVING, want: pool.NotServing},
		{err: rpctypes.ErrGRPCNoLeader, want: pool.Leaderless},
		{err: rpctypes.ErrGRPCNotSupportedForLearner, want: pool.Learner},
		{err: status.Error(codes.Unavailable, "no healthy upstream"), want: pool.NotServing},
		{err: status.Error(codes.Unimplemented, "unknown service"), want: pool.Proxy},
		{err: status.Error(codes.PermissionDenied, "blocked by a gateway"), want: pool.Healthy},
		{err: status.Error(codes.DeadlineExceeded, "an interceptor's timeout"), want: pool.Silent},
	} {
		core, logs := observer.New(zap.InfoLevel)
		answer := func(ctx context.Context, _ string, _, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, _ ...grpc.CallOption) error {
			if !requiresLeader(ctx) {
				t.Error("the probe does not require a leader")
			}
			reply.(*healthpb.HealthCheckResponse).Status = tc.serving
			return tc.err
		}
		cli, err := New(clientv3.Config{
			Endpoints:   []string{"unix:" + t.TempDir() + "/never-dialled"},
			Logger:      zap.New(core),
			DialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(answer)},
		}, WithHealthInterval(0))
		if err != nil {
			t.Fatal(err)
		}
		if got := clientOf(cli).probe(t.Context()); got != tc.want || logs.Len() > 0 {
			t.Errorf("for %v and %v, got %q and the log %v, want %q", tc.serving, tc.err, got, logs.All(), tc.want)
		}
		_ = cli.Close()
	}
}

func TestPingsAreAddedOnlyWhereTheCallerHasSetNone(t *testing.T) {
	pings := func(cfg clientv3.Config, opts ...Option) bool {
		c := newClient(cfg, opts)
		defer c.pool.Release()
		// Coming first, it yields to a grpc.WithKeepaliveParams of the caller's.
		_, none := c.dialOptions(true, true)[0].(grpc.EmptyDialOption)
		return !none
	}
	if !pings(clientv3.Config{}) {
		t.Error("there are no pings by default")
	}
	if pings(clientv3.Config{DialKeepAliveTime: time.Hour}) || pings(clientv3.Config{}, WithHealthInterval(0)) {
		t.Error("there are pings against the caller's wish")
	}
}
