package transport

import (
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/health"
)

func TestAProbeReadsEachAnswerAndLogsNone(t *testing.T) {
	for _, tc := range []struct {
		err  error
		want health.Outcome
	}{
		{nil, health.Quorum},
		{rpctypes.ErrGRPCUserEmpty, health.Quorum},
		{rpctypes.ErrGRPCPermissionDenied, health.Quorum},
		{rpctypes.ErrGRPCInvalidAuthToken, health.Quorum},
		{rpctypes.ErrGRPCNoLeader, health.Leaderless},
		{rpctypes.ErrGRPCLeaderChanged, health.NewLeader},
		{rpctypes.ErrGRPCTimeout, health.TimedOut},
		{compat.ErrGRPCNotSupportedForLearner, health.NotVoter},
		{status.Error(codes.Unavailable, "no healthy upstream"), health.Failed},
		{status.Error(codes.PermissionDenied, "blocked by a gateway"), health.Unsupported},
		{status.Error(codes.DeadlineExceeded, "an interceptor's timeout"), health.NoAnswer},
	} {
		core, logs := observer.New(zap.InfoLevel)
		withRig(t, "a", func(r *rig) {
			call := balancer.NewCall(r.t.Context())
			r.use()
			if _, err := get(call, r.cli.KV); err != nil {
				r.t.Fatal(err)
			}
			r.set("a", refuseProbes(tc.err))
			sent := 0
			got := r.c.probe(r.t.Context(), call.Conn(), health.ReadQuorum, func() { sent++ })
			if got.Outcome != tc.want || sent == 0 || logs.Len() > 0 {
				r.t.Errorf("for %v, got %v after %d requests and the log %v, want %v", tc.err, got, sent, logs.All(), tc.want)
			}
		}, func(cfg *clientv3.Config, _ *Options) { cfg.Logger = zap.New(core) })
	}
}
