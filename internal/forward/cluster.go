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
	call := begin(ctx)
	resp, err := w.Cluster.MemberAdd(call, peerAddrs)
	return resp, w.end(call, err)
}

func (w *cluster) MemberAddAsLearner(ctx context.Context, peerAddrs []string) (*clientv3.MemberAddResponse, error) {
	call := begin(ctx)
	resp, err := w.Cluster.MemberAddAsLearner(call, peerAddrs)
	return resp, w.end(call, err)
}

func (w *cluster) MemberRemove(ctx context.Context, id uint64) (*clientv3.MemberRemoveResponse, error) {
	call := begin(ctx)
	resp, err := w.Cluster.MemberRemove(call, id)
	return resp, w.end(call, err)
}

func (w *cluster) MemberUpdate(ctx context.Context, id uint64, peerAddrs []string) (*clientv3.MemberUpdateResponse, error) {
	call := begin(ctx)
	resp, err := w.Cluster.MemberUpdate(call, id, peerAddrs)
	return resp, w.end(call, err)
}

func (w *cluster) MemberPromote(ctx context.Context, id uint64) (*clientv3.MemberPromoteResponse, error) {
	call := begin(ctx)
	resp, err := w.Cluster.MemberPromote(call, id)
	return resp, w.end(call, err)
}
