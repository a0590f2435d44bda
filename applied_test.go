package etcdx_test

import (
	"errors"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// These are the refusals that prove nothing, because of the call that got them.

func TestAPromotionThatAFollowerMayHaveResentIsMaybeApplied(t *testing.T) {
	t.Parallel()
	for refusal, want := range map[error]bool{
		rpctypes.ErrGRPCMemberNotLearner:       true,
		rpctypes.ErrGRPCLearnerNotReady:        true,
		rpctypes.ErrGRPCMemberNotFound:         true,
		rpctypes.ErrGRPCNoLeader:               true,
		rpctypes.ErrGRPCPermissionDenied:       false,
		rpctypes.ErrGRPCMemberNotEnoughStarted: false,
	} {
		cli := mustNew(t, etcdtest.Start(t, etcdtest.FailAlways(refusal)).Config())
		ctx := clientv3.WithRequireLeader(etcdtest.Context(t, etcdtest.Ample))
		_, err := cli.MemberPromote(ctx, 1)
		if !errors.Is(err, rpctypes.Error(refusal)) || status.Code(err) != status.Code(refusal) || etcdx.MaybeApplied(err) != want {
			t.Errorf("%v: got %v, %v", refusal, err, answersFor(err))
		}
		if _, err := cli.MemberRemove(ctx, 1); etcdx.MaybeApplied(err) {
			t.Errorf("a removal that failed with %v may have been applied", err)
		}
	}
}

func TestDisarmingAllAlarmsIsMaybeAppliedOnceOneIsDisarmed(t *testing.T) {
	t.Parallel()
	for disarmed, want := range []bool{false, true} {
		server := etcdtest.Start(t, func(_ string, nth int, stream grpc.ServerStream) error {
			if nth > 1+disarmed { // the first call lists them
				return rpctypes.ErrGRPCPermissionDenied
			}
			return stream.SendMsg(&pb.AlarmResponse{Alarms: []*pb.AlarmMember{
				{MemberID: 1, Alarm: pb.AlarmType_NOSPACE}, {MemberID: 2, Alarm: pb.AlarmType_NOSPACE},
			}})
		})
		_, err := mustNew(t, server.Config()).AlarmDisarm(etcdtest.Context(t, etcdtest.Ample), new(clientv3.AlarmMember))
		if !errors.Is(err, rpctypes.ErrPermissionDenied) || etcdx.MaybeApplied(err) != want {
			t.Errorf("with %d disarmed, got %v, %v", disarmed, err, answersFor(err))
		}
	}
}

func TestOnlyTheClientsOwnSendLimitProvesThatAWriteWasNotApplied(t *testing.T) {
	t.Parallel()
	// A proxy on gRPC 1.85 says this of a reply. Its limit is the same as the client's.
	const refusal = "trying to send message larger than max (150 vs. 100)"
	cfg := etcdtest.Start(t, etcdtest.FailAlways(status.Error(codes.ResourceExhausted, refusal))).Config()
	cfg.MaxCallSendMsgSize = 100
	cli, ctx := mustNew(t, cfg), etcdtest.Context(t, etcdtest.Ample)
	for value, want := range map[string]bool{"small": true, strings.Repeat("x", 142): false} {
		_, err := cli.Put(ctx, "key", value)
		if got := answersFor(err); got != (answers{class: "invalid", code: codes.ResourceExhausted, maybeApplied: want}) {
			t.Errorf("for %d bytes, got %v", len(value), got)
		}
		if got := status.Convert(err).Message(); got != refusal {
			t.Errorf("for %d bytes, the status says %q", len(value), got)
		}
	}
}
