package etcdx

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/forward"
	"github.com/etcdx/etcdx/internal/pool"
)

// NewLease is the counterpart of clientv3.NewLease: a lease client with a
// keep-alive stream of its own, which ends when it or c is closed.
//
// A channel from its KeepAlive closes before the lease can expire: no later
// than the TTL after the last acknowledged renewal was sent. If that time has
// passed already, KeepAlive waits up to a second for a renewal before it returns.
func NewLease(c *clientv3.Client) clientv3.Lease {
	return clientOf(c).newLessor()
}

// errHalted is what clientv3's KeepAlive returns after Close.
var errHalted = clientv3.ErrKeepAliveHalted{Reason: context.Canceled}

// lessor is a clientv3.Lease that makes its own renewals.
type lessor struct {
	clientv3.Lease

	c      *client
	env    *keeperEnv
	keeper *keeper
	// ofClient is set for the one that New installs, which Client.Close closes.
	ofClient bool
}

func (c *client) newLessor() *lessor {
	cli := c.cli.Load()
	remote, opts := pb.NewLeaseClient(cli.ActiveConnection()), callOptions(cli)
	env := &keeperEnv{
		open: func(ctx context.Context) (pb.Lease_LeaseKeepAliveClient, error) {
			return remote.LeaseKeepAlive(ctx, opts...)
		},
		needsLogin:  c.needsLogin,
		forgetToken: c.token.forget,
		logger:      c.logger,
		book:        &c.leases,
		firstWait:   defaultOpenTimeout,
	}
	if c.cfg.DialTimeout > 0 {
		env.firstWait = c.cfg.DialTimeout + time.Second
	}
	return &lessor{
		Lease:  forward.Lease(clientv3.NewLease(cli), c.finish),
		c:      c,
		env:    env,
		keeper: newKeeper(context.Background(), env, false),
	}
}

func (l *lessor) Grant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	began := time.Now()
	call := pool.NewCall(ctx, pool.Route{})
	resp, err := l.Lease.Grant(call, ttl)
	if err != nil {
		return nil, l.c.finish(call, err)
	}
	// The wait for a connection is no part of the lease's life.
	l.c.leases.note(resp.ID, expiry(latest(began, call.PickedAt()), resp.TTL))
	return resp, nil
}

func (l *lessor) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	resp, err := l.Lease.Revoke(ctx, id)
	if err == nil {
		l.c.leases.forget(id)
		for _, k := range l.c.leases.enrolled() {
			k.revoked(id)
		}
	}
	return resp, err
}

func (l *lessor) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	if l.c.isClosed() {
		l.keeper.halt()
	}
	return l.keeper.listen(ctx, id, clientv3.LeaseResponseChSize)
}

// KeepAliveOnce runs a keeper of its own, whose streams have ctx's metadata.
func (l *lessor) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	k := newKeeper(context.WithoutCancel(ctx), l.env, true)
	defer k.halt()
	slotted, slot := withCauseSlot(ctx)
	ch, _ := k.listen(slotted, id, 1)
	resp, ok := <-ch
	switch err := slot.get(); {
	case ok && resp.TTL > 0:
		return resp, nil
	case ok:
		return resp, l.c.present(rpctypes.ErrLeaseNotFound)
	case err != nil:
		return nil, l.c.present(errclass.Sentinel(err))
	default:
		return nil, l.c.withDialCauses(ctx.Err())
	}
}

// Close stops all renewals, and gives their streams a moment to end cleanly.
func (l *lessor) Close() error {
	l.keeper.halt()
	if l.ofClient && l.c.isClosing() {
		// The client is closing, and will cut the streams of the others too.
		for _, k := range l.c.leases.enrolled() {
			k.halt()
		}
	}
	l.c.leases.awaitStreams(closeWait)
	return l.Lease.Close()
}
