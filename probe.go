package etcdx

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/pool"
)

type quietKey struct{}

// quietly makes a call of etcdx's own, which may fail in the normal course of
// things. Its error goes round clientv3, which would log it and try again.
func quietly(ctx context.Context, call func(context.Context) error) error {
	var failure error
	if err := call(context.WithValue(ctx, quietKey{}, &failure)); err != nil {
		return err
	}
	return failure
}

// probe asks one member whether it is serving and has a leader. The question
// needs no login and touches no disk.
func (c *client) probe(ctx context.Context) pool.Condition {
	var resp *healthpb.HealthCheckResponse
	err := quietly(clientv3.WithRequireLeader(ctx), func(ctx context.Context) (err error) {
		resp, err = healthpb.NewHealthClient(c.conn.Load()).Check(ctx, &healthpb.HealthCheckRequest{})
		return err
	})
	switch v := errclass.Inspect(err); {
	case err == nil && resp.Status == healthpb.HealthCheckResponse_NOT_SERVING:
		return pool.NotServing
	case v.Expired || v.Class == errclass.Closed:
		return pool.Silent
	case v.Class == errclass.LeaderChange:
		return pool.Leaderless
	case errclass.Is(err, rpctypes.ErrGRPCNotSupportedForLearner):
		return pool.Learner
	case v.Class == errclass.Unavailable:
		return pool.NotServing
	case v.Code == codes.Unimplemented:
		return pool.Proxy
	default:
		return pool.Healthy // a gateway that refuses the question is alive too
	}
}
