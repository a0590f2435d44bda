package forward

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
)

// Cluster returns next with its errors passed through finish.
func Cluster(next clientv3.Cluster, finish Finish) clientv3.Cluster {
	return &cluster{compat.HookCluster(next, finish.hook), finish}
}

type cluster struct {
	clientv3.Cluster
	Finish
}

func (w *cluster) MemberAdd(ctx context.Context, peerAddrs []string) (*clientv3.MemberAddResponse, error) {
	return call1(ctx, w.Finish, w.Cluster.MemberAdd, peerAddrs)
}

func (w *cluster) MemberAddAsLearner(ctx context.Context, peerAddrs []string) (*clientv3.MemberAddResponse, error) {
	return call1(ctx, w.Finish, w.Cluster.MemberAddAsLearner, peerAddrs)
}

func (w *cluster) MemberRemove(ctx context.Context, id uint64) (*clientv3.MemberRemoveResponse, error) {
	return call1(ctx, w.Finish, w.Cluster.MemberRemove, id)
}

func (w *cluster) MemberUpdate(ctx context.Context, id uint64, peerAddrs []string) (*clientv3.MemberUpdateResponse, error) {
	return call2(ctx, w.Finish, w.Cluster.MemberUpdate, id, peerAddrs)
}

func (w *cluster) MemberPromote(ctx context.Context, id uint64) (*clientv3.MemberPromoteResponse, error) {
	return call1(ctx, w.Finish, w.Cluster.MemberPromote, id)
}
