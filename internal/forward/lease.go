package forward

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Lease returns next with its errors passed through finish. It leaves out
// Grant and the renewals, which etcdx makes itself.
func Lease(next clientv3.Lease, finish Finish) clientv3.Lease {
	return &lease{next, finish}
}

type lease struct {
	clientv3.Lease
	Finish
}

func (w *lease) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	call := begin(ctx)
	resp, err := w.Lease.Revoke(call, id)
	return resp, w.end(call, err)
}

func (w *lease) TimeToLive(ctx context.Context, id clientv3.LeaseID, opts ...clientv3.LeaseOption) (*clientv3.LeaseTimeToLiveResponse, error) {
	call := begin(ctx)
	resp, err := w.Lease.TimeToLive(call, id, opts...)
	return resp, w.end(call, err)
}

func (w *lease) Leases(ctx context.Context) (*clientv3.LeaseLeasesResponse, error) {
	call := begin(ctx)
	resp, err := w.Lease.Leases(call)
	return resp, w.end(call, err)
}
