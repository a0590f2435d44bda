package transport

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/forward"
)

func TestTheCopyOfAReadHasARequestOfItsOwn(t *testing.T) {
	var prefixedTwice atomic.Bool
	withRig(t, "abc", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", freeze)
		r.expectLoad(get, time.Second, "bc")
		if prefixedTwice.Load() {
			r.t.Error("a copy had the first attempt's prefix")
		}
	}, intercept(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if read, ok := req.(*pb.RangeRequest); ok {
			if string(read.Key) == "tenant/key" {
				prefixedTwice.Store(true)
			}
			read.Key = append([]byte("tenant/"), read.Key...)
		}
		return invoke(ctx, method, req, reply, cc, opts...)
	}))
}

func TestOnlyAGrantWithNoIDIsCopied(t *testing.T) {
	for id, want := range map[int64]int{0: 4, 7: 3} {
		withRig(t, "abc", func(r *rig) {
			r.load(put, time.Second)
			r.set("a", func(m *member) { stick(m); slowCalls(5 * time.Second)(m) })
			sent := tally(r.during(func() {
				for range 3 {
					_, _ = clientv3.RetryLeaseClient(r.cli).LeaseGrant(r.t.Context(), &pb.LeaseGrantRequest{ID: id})
				}
			}), false)
			if len(sent) != want {
				r.t.Errorf("three Grants with the ID %d went to %q", id, sent)
			}
			aMinute()
		})
	}
}

func TestARevokeThatWasResentMayHaveBeenApplied(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", refuseInTurn("LeaseRevoke", rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCLeaseNotFound))
		_, err := forward.Lease(r.cli.Lease, r.c.Finish).Revoke(r.t.Context(), 1)
		if !errors.Is(err, rpctypes.ErrLeaseNotFound) || !errclass.Inspect(err).MaybeApplied() {
			r.t.Errorf("got %v", err)
		}
	})
}

func TestACopyThatIsLateTooIsReplaced(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(get, time.Second)
		var reads atomic.Int32
		r.set("abc", func(m *member) {
			m.refuse = func(_ string, probe bool) error {
				if !probe && reads.Add(1) <= 2 {
					r.locked(func() { m.stuck = true })
				}
				return nil
			}
		})
		if res := r.do(get, 5*time.Second); res.err != nil || reads.Load() != 3 {
			r.t.Errorf("it was sent %d times, and got %v", reads.Load(), res)
		}
	})
}
