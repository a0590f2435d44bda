package recipe

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/retry"
)

// closeWait is how long a Close waits for its revocation: enough for an election.
const closeWait = 5 * time.Second

func checkTTL(ttl time.Duration) error {
	if ttl < time.Second {
		return invalid("the TTL is %v, and must be at least 1s", ttl)
	}
	return nil
}

// A lease carries every key that a recipe writes for itself. Revoking it removes
// them, and makes etcd refuse any such write that is still on its way.
type lease struct {
	c  *clientv3.Client
	id clientv3.LeaseID
	// startRevoke revokes the lease in the background, for as long as that takes
	// or until the client is closed. Waiting for the expiry would not do, since
	// each election starts the TTL again.
	startRevoke func()
	waiters     atomic.Int32 // callers in awaitRevoked
	revoked     chan struct{}
	revokeErr   error // set before revoked is closed
}

// grant returns a lease that nothing renews yet. A lost reply leaves behind an
// empty one, which expires.
func grant(ctx context.Context, c *clientv3.Client, ttl time.Duration) (*lease, error) {
	resp, err := persist(ctx, c, func(ctx context.Context) (*clientv3.LeaseGrantResponse, error) {
		return c.Grant(ctx, int64(math.Ceil(ttl.Seconds())))
	})
	if err != nil {
		return nil, err
	}
	l := &lease{c: c, id: resp.ID, revoked: make(chan struct{})}
	l.startRevoke = sync.OnceFunc(func() { go l.sendRevoke(context.WithoutCancel(ctx)) })
	return l, nil
}

// sendRevoke sends copies only while someone is waiting.
func (l *lease) sendRevoke(ctx context.Context) {
	defer close(l.revoked)
	ctx, cancel := until(ctx, lifetime(l.c))
	defer cancel()
	w := &witness{c: l.c}
	defer w.stop()
	wanted := func() bool { return l.waiters.Load() > 0 && w.sawQuorum(ctx) }
	_, err := race(ctx, l.c, retry.Policy{Gap: gapFor(0), Wanted: wanted}, func(ctx context.Context) (*clientv3.LeaseRevokeResponse, error) {
		return l.c.Revoke(ctx, l.id)
	})
	switch {
	case err == nil || leaseGone(err):
	case lifetime(l.c).Err() != nil:
		l.revokeErr = errClientClosed
	default:
		l.revokeErr = err
	}
}

// awaitRevoked returns nil once startRevoke has been called and the lease is gone.
func (l *lease) awaitRevoked(ctx context.Context) error {
	l.waiters.Add(1)
	defer l.waiters.Add(-1)
	select {
	case <-l.revoked:
	case <-ctx.Done():
	}
	select {
	case <-l.revoked:
		return l.revokeErr
	default:
		return ctx.Err()
	}
}

func (l *lease) awaitRevokedFor(d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return l.awaitRevoked(ctx)
}
