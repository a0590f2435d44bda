package etcdx

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/forward"
	"github.com/etcdx/etcdx/internal/lease"
)

// ErrLeaseUncertain means that no renewal was confirmed in time, so that the
// server may free the lease at any moment. The error that matches it also wraps
// the last failure, and has that failure's [Class].
var ErrLeaseUncertain = lease.ErrUncertain

// NewLease is the counterpart of clientv3.NewLease: a lease client with a
// keep-alive stream of its own, which ends when it or c is closed.
//
// A channel from its KeepAlive closes before the lease can expire: within the TTL
// of the last renewal whose leader is known to have been in office. So it also closes
// if no member in reach can show that for about two thirds of the TTL. For a
// lease that another client granted, this holds from the first response on.
// The exception is a leader that pauses: etcd can free live leases when it wakes.
//
// If the lease has little or no time left, KeepAlive waits for a first renewal
// before it returns: for up to DialTimeout + 1 s, or 5 s if that is unset.
// KeepAliveOnce returns the server's answer unconfirmed, and extends no deadline.
func NewLease(c *clientv3.Client) clientv3.Lease {
	return clientOf(c).newLease(c, false)
}

// LeaseContext keeps a lease alive, and returns a context that ends when the
// lease can no longer be relied on. Work that the lease guards should run under
// that context. Calling cancel stops the renewals, and does not revoke the lease.
//
// It returns after a first renewal, or with an error if there is none within
// DialTimeout, or 5 s if that is unset. Afterwards context.Cause gives one of:
//
//   - rpctypes.ErrLeaseNotFound: the lease expired or was revoked.
//   - rpctypes.ErrPermissionDenied: this user could not renew it before it ran out.
//   - [ErrLeaseUncertain], wrapping the last failure.
//   - [ErrClusterChanged]: the client has left the cluster that granted it.
//   - clientv3.ErrKeepAliveHalted: the client was closed.
//   - The cause of ctx, or context.Canceled after cancel.
//
// It goes through c.Lease. If that is clientv3's own, the TTL is counted from
// each reply, and so the context may end a round trip too late.
func LeaseContext(ctx context.Context, c *clientv3.Client, id clientv3.LeaseID) (context.Context, context.CancelFunc, error) {
	return lease.Context(ctx, clientOf(c), c.Lease, id)
}

// newLease returns a lease client. main is set for the one that New installs.
func (c *client) newLease(cli *clientv3.Client, main bool) clientv3.Lease {
	return lease.New(forward.Lease(clientv3.NewLease(cli), c.Finish), c, &c.leases, main)
}
