package recipe

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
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
	c       *clientv3.Client
	id      clientv3.LeaseID
	values  context.Context // the granter's, without its cancellation
	waiters atomic.Int32    // callers in awaitRevoked

	mu         sync.Mutex
	revocation *revocation // the one that is running, has run last, or will be the first
}

// A revocation goes on until etcd has accepted or refused it, or the client is closed.
type revocation struct {
	start sync.Once
	done  chan struct{}
	err   error // set before done is closed
}

func newRevocation() *revocation { return &revocation{done: make(chan struct{})} }

// grant returns a lease that nothing renews yet. A lost reply leaves behind an
// empty one, which expires.
func grant(ctx context.Context, c *clientv3.Client, ttl time.Duration) (*lease, error) {
	resp, err := persist(ctx, c, func(ctx context.Context) (*clientv3.LeaseGrantResponse, error) {
		return c.Grant(ctx, int64(math.Ceil(ttl.Seconds())))
	})
	if err != nil {
		return nil, fmt.Errorf("granting a lease: %w", err)
	}
	return &lease{c: c, id: resp.ID, values: context.WithoutCancel(ctx), revocation: newRevocation()}, nil
}

// keepAlive is etcdx.LeaseContext, but waits for no renewal while the Grant still counts.
func (l *lease) keepAlive(ctx context.Context) (context.Context, context.CancelFunc, error) {
	return etcdx.LeaseContext(countGrant(ctx, l.id), l.c, l.id)
}

// startRevoke revokes the lease in the background, unless that is done or under way.
// Waiting for the expiry would not do, since each election starts the TTL again.
func (l *lease) startRevoke() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if isClosed(l.revocation.done) && l.revocation.err != nil {
		l.revocation = newRevocation()
	}
	r := l.revocation
	r.start.Do(func() {
		go func() {
			defer close(r.done)
			r.err = l.revoke()
		}()
	})
}

// revoke sends copies of its request only while someone is waiting.
func (l *lease) revoke() error {
	ctx, cancel := whileOpen(l.values, l.c)
	defer cancel()
	w := &witness{c: l.c}
	defer w.stop()
	wanted := func() bool { return l.waiters.Load() > 0 && w.sawQuorum(ctx) }
	_, err := race(ctx, l.c, retry.Policy{Gap: gapFor(0), Wanted: wanted}, func(ctx context.Context) (*clientv3.LeaseRevokeResponse, error) {
		return l.c.Revoke(ctx, l.id)
	})
	switch {
	case err == nil || leaseGone(err):
		return nil
	case closed(l.c):
		return errClientClosed
	default:
		return err
	}
}

// awaitRevoked returns nil once startRevoke has been called and the lease is gone.
func (l *lease) awaitRevoked(ctx context.Context) error {
	l.waiters.Add(1)
	defer l.waiters.Add(-1)
	l.mu.Lock()
	r := l.revocation
	l.mu.Unlock()
	select {
	case <-r.done:
	case <-ctx.Done():
	}
	if isClosed(r.done) {
		return r.err
	}
	return fmt.Errorf("waiting for etcd to revoke lease %x: %w", l.id, ctx.Err())
}

func (l *lease) awaitRevokedFor(d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return l.awaitRevoked(ctx)
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
