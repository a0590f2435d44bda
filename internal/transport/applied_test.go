package transport

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/forward"
)

func TestAPromotionThatIsHeldAfterARefusalIsMaybeApplied(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		aMinute()
		r.set("a", func(m *member) {
			m.refuse = func(string, bool) error { return rpctypes.ErrGRPCNoLeader }
		})
		var err error
		calls := r.during(func() { _, err = forward.Cluster(r.cli.Cluster, r.c.Finish).MemberPromote(r.t.Context(), 1) })
		if sent := tally(calls, false); sent != "a" || errclass.Of(err) != errclass.Unavailable || !errclass.Inspect(err).MaybeApplied() {
			r.t.Errorf("it went to %q, and got %v", sent, err)
		}
	})
}

func TestAWriteWhoseDeadlinePassesBetweenARefusalAndItsRetryWasNotApplied(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		aMinute()
		r.set("a", loseLeader)
		var res result
		sent := tally(r.during(func() { res = r.do(put, 5*time.Millisecond) }), false) // less than any backoff
		if sent != "a" || errclass.Inspect(res.err).MaybeApplied() {
			r.t.Errorf("it went to %q, and got %v", sent, res.err)
		}
	}, func(_ *clientv3.Config, opts *Options) { opts.DeadlineCauses = true })
}

func TestARefusalOfAnInterceptorsSecondAttemptProvesNothingOfItsFirst(t *testing.T) {
	for first, want := range map[error]bool{rpctypes.ErrGRPCTimeout: true, rpctypes.ErrGRPCRequestTooManyRequests: false} {
		withRig(t, "a", func(r *rig) {
			r.load(get, time.Second)
			r.set("a", refuseInTurn("Put", first, rpctypes.ErrGRPCLeaseNotFound))
			if err := r.do(put, time.Second).err; !errors.Is(err, rpctypes.ErrLeaseNotFound) || errclass.Inspect(err).MaybeApplied() != want {
				r.t.Errorf("after %q, got %q, and MaybeApplied is not %v", first, err, want)
			}
		}, intercept(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if err := invoke(ctx, method, req, reply, cc, opts...); err == nil {
				return nil
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}))
	}
}

func TestAWriteThatAnInterceptorSentTwiceMayHaveBeenAppliedAlthoughItWasRefused(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", refuseInTurn("Put", nil, rpctypes.ErrGRPCLeaseNotFound))
		if err := r.do(put, time.Second).err; !errors.Is(err, rpctypes.ErrLeaseNotFound) || !errclass.Inspect(err).MaybeApplied() {
			r.t.Errorf("got %v", err)
		}
	}, intercept(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		_ = invoke(ctx, method, req, reply, cc, opts...)
		return invoke(ctx, method, req, reply, cc, opts...)
	}))
}
