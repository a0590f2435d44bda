package forward

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Lease returns next with its errors passed through finish. It leaves out the
// renewals, which etcdx makes itself.
func Lease(next clientv3.Lease, finish Finish) *LeaseService {
	return &LeaseService{next, finish}
}

// LeaseService is what Lease returns.
type LeaseService struct {
	clientv3.Lease
	Finish
}

// TimedGrant is Grant, and also returns a time just before the request was sent.
// The wait for a connection is no part of the lease's life.
func (w *LeaseService) TimedGrant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, time.Time, error) {
	sent := time.Now()
	call := begin(ctx)
	resp, err := w.Grant(call, ttl)
	if picked := call.PickedAt(); picked.After(sent) {
		sent = picked
	}
	return resp, sent, w.end(call, err)
}

func (w *LeaseService) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	return call1(ctx, w.Finish, w.Lease.Revoke, id)
}

func (w *LeaseService) TimeToLive(ctx context.Context, id clientv3.LeaseID, opts ...clientv3.LeaseOption) (*clientv3.LeaseTimeToLiveResponse, error) {
	call := begin(ctx)
	resp, err := w.Lease.TimeToLive(call, id, opts...)
	return resp, w.end(call, err)
}

func (w *LeaseService) Leases(ctx context.Context) (*clientv3.LeaseLeasesResponse, error) {
	return call0(ctx, w.Finish, w.Lease.Leases)
}
