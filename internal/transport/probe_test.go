package transport

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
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
		{rpctypes.ErrGRPCTimeout, health.NoAnswer},
		{compat.ErrGRPCNotSupportedForLearner, health.NotVoter},
		{status.Error(codes.Unavailable, "no healthy upstream"), health.Failed},
		{status.Error(codes.Internal, "closed without trailers"), health.Failed},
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
			got := r.c.probe(r.t.Context(), call.Conn(), health.ReadQuorum)
			if got.Outcome != tc.want || logs.Len() > 0 {
				r.t.Errorf("for %v, got %v and the log %v, want %v", tc.err, got, logs.All(), tc.want)
			}
		}, func(cfg *clientv3.Config, _ *Options) { cfg.Logger = zap.New(core) })
	}
}

func TestProbesCostLittle(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		probes := func(f func()) string { return tally(r.during(f), true) }
		r.load(get, time.Second)
		if got := probes(aMinute); got != "" {
			r.t.Errorf("an idle client probed %q", got)
		}
		if got := probes(func() { r.load(get, time.Minute); r.load(put, time.Minute) }); len(got) > 3*120/5 {
			r.t.Errorf("a client whose calls prove its members probed %q, more than each once in 5 s", got)
		}
		r.set("c", becomeLearner)
		if got := probes(func() { r.load(get, time.Minute) }); strings.Count(got, "c") > 10 {
			r.t.Errorf("with c a learner, the client probed %q", got)
		}
		r.expectLoad(get, time.Second, "ab")
		r.set("c", heal)
		r.watch(r.t.Context(), "a")
		if got := probes(aMinute); strings.Trim(got, "a") != "" || len(got) < 28 || len(got) > 31 {
			r.t.Errorf("a client with one stream probed %q", got)
		}
		r.set("abc", freeze)
		if got := probes(aMinute); len(got) > 60 {
			r.t.Errorf("with all members frozen, the client sent %d probes in a minute", len(got))
		}
	})
}

func TestAProbeThatAnInterceptorFailsIsNoTightLoop(t *testing.T) {
	var n atomic.Int32
	withRig(t, "a", func(r *rig) {
		r.do(put, time.Second)
		time.Sleep(time.Millisecond)
		if n.Load() > 10 {
			r.t.Errorf("%d probes in 1 ms", n.Load())
		}
	}, intercept(func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, inv grpc.UnaryInvoker, o ...grpc.CallOption) error {
		if strings.HasSuffix(m, "Range") && n.Add(1) < 2000 {
			return context.DeadlineExceeded
		}
		return inv(ctx, m, req, reply, cc, o...)
	}))
}

func TestTwoSlowMembersDoNotSetOffEachOthersProbes(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.watch(r.t.Context(), "a")
		r.watch(r.t.Context(), "b")
		r.set("a", slow(150*time.Millisecond))
		r.set("b", slow(170*time.Millisecond))
		aMinute()
		if n := len(tally(r.during(aMinute), true)); n > 300 {
			r.t.Errorf("%d probes in a minute", n)
		}
	})
}

func TestEndlessElectionsAreNoTightLoop(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.watch(r.t.Context(), "a")
		r.set("a", refuseProbes(rpctypes.ErrGRPCLeaderChanged))
		if n := len(tally(r.during(aMinute), true)); n > 300 {
			r.t.Errorf("%d probes in a minute; states %v", n, r.states("a"))
		}
	})
}

func TestCallsThatSucceedDoNotHastenProbesThatFail(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.set("a", refuseProbes(status.Error(codes.Unavailable, "from a gateway")))
		r.set("a", slow(time.Millisecond))
		probes := tally(r.during(func() {
			for range 500 {
				r.do(get, time.Second)
				time.Sleep(9 * time.Millisecond)
			}
		}), true)
		if len(probes) > 20 {
			r.t.Errorf("%d probes in 5 s", len(probes))
		}
	})
}

func TestAReadingFromTwoMembersIsNotLinearizable(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(get, time.Second)
		r.set("abc", func(m *member) {
			m.refuse = func(method string, _ bool) error { return map[string]error{"Range": rpctypes.ErrGRPCUserEmpty}[method] }
		})
		if err := r.c.CheckQuorum(r.t.Context()); err != nil || r.c.Cluster().Linearizable {
			r.t.Errorf("got %v, and the reading %+v", err, r.c.Cluster())
		}
	})
}
