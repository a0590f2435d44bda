package dropin

import (
	"context"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// losingFirstReply returns a client of m, and the count of its attempts at method.
// The first attempt reaches etcd, and then fails with loss.
func losingFirstReply(t *testing.T, c *cluster.Fixture, m *cluster.Member, method string, loss error) (*clientv3.Client, *atomic.Int32) {
	attempts := new(atomic.Int32)
	lose := func(ctx context.Context, called string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		err := invoke(ctx, called, req, reply, cc, opts...)
		if called == method && attempts.Add(1) == 1 && err == nil {
			return loss
		}
		return err
	}
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{m.Endpoint()}
	cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(lose)}
	return subject.Start(t, cfg), attempts
}

// clientv3 resends these. The second attempt's refusal, such as "not leader",
// would then say that a write which worked was not applied.
func TestAMaintenanceWriteWhoseReplyIsLostIsNotResent(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	for name, loss := range map[string]error{
		"connection broke":  status.Error(codes.Unavailable, "error reading from server: EOF"),
		"attempt timed out": status.FromContextError(context.DeadlineExceeded).Err(),
	} {
		checkSentOnce := func(t *testing.T, attempts *atomic.Int32, err error) {
			t.Helper()
			if attempts.Load() != 1 || !etcdx.MaybeApplied(err) || etcdx.StatusOf(err).Code() != status.Code(loss) {
				t.Errorf("after %d attempts: %v, maybe applied: %t", attempts.Load(), err, etcdx.MaybeApplied(err))
			}
		}

		t.Run("MoveLeader, "+name, func(t *testing.T) {
			c := c.For(t)
			cli, attempts := losingFirstReply(t, c, c.Leader(), pb.Maintenance_MoveLeader_FullMethodName, loss)
			_, err := cli.MoveLeader(kit.Bounded(t), c.Followers()[0].ID)
			checkSentOnce(t, attempts, err)
		})

		t.Run("AlarmDisarm, "+name, func(t *testing.T) {
			c := c.For(t)
			m, ctx := c.Leader(), kit.Bounded(t)
			raise := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID, Alarm: pb.AlarmType_NOSPACE}
			kit.Check(t, kit.ErrOf(pb.NewMaintenanceClient(m.Client().ActiveConnection()).Alarm(ctx, raise)))
			cli, attempts := losingFirstReply(t, c, m, pb.Maintenance_Alarm_FullMethodName, loss)
			_, err := cli.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: m.ID, Alarm: raise.Alarm})
			checkSentOnce(t, attempts, err)

			// AlarmList is the same method, but only reads, so it is still resent.
			cli, attempts = losingFirstReply(t, c, m, pb.Maintenance_Alarm_FullMethodName, loss)
			if resp, err := cli.AlarmList(ctx); err != nil || len(resp.Alarms) != 0 || attempts.Load() < 2 {
				t.Errorf("AlarmList after %d attempts: %v, %v", attempts.Load(), resp, err)
			}
		})
	}
}
