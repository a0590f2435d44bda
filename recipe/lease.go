package recipe

import (
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
)

// closeWait is how long a Close waits for its revocation: enough for an election.
const closeWait = 5 * time.Second

func checkTTL(ttl time.Duration) error {
	if ttl < time.Second {
		return &codedError{codes.InvalidArgument, fmt.Sprintf("recipe: the TTL is %v, and must be at least 1s", ttl)}
	}
	return nil
}

// A lease carries every key that a recipe writes for itself. Revoking it removes
// them, and makes etcd refuse any such write that is still on its way.
type lease struct {
	id clientv3.LeaseID
	// startRevoke revokes the lease in the background, for as long as that takes
	// or until the client is closed. Waiting for the expiry would not do, since
	// each election starts the TTL again.
	startRevoke func()
	revoked     chan struct{}
	revokeErr   error // set before revoked is closed
}

// grant returns a lease that nothing renews yet. A lost reply leaves behind an
// empty one, which expires.
func grant(ctx context.Context, c *clientv3.Client, ttl time.Duration) (*lease, error) {
	resp, err := retry(ctx, c, func(ctx context.Context) (*clientv3.LeaseGrantResponse, error) {
		return c.Grant(ctx, int64(math.Ceil(ttl.Seconds())))
	})
	if err != nil {
		return nil, err
	}
	l := &lease{id: resp.ID, revoked: make(chan struct{})}
	l.startRevoke = sync.OnceFunc(func() {
		go func() {
			defer close(l.revoked)
			_, err := retry(context.WithoutCancel(ctx), c, func(ctx context.Context) (*clientv3.LeaseRevokeResponse, error) {
				return c.Revoke(ctx, l.id)
			})
			if !leaseGone(err) {
				l.revokeErr = err
			}
		}()
	})
	return l, nil
}

// revoke returns nil once the lease is gone. ctx bounds only the wait.
func (l *lease) revoke(ctx context.Context) error {
	l.startRevoke()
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

func (l *lease) revokeWithin(d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return l.revoke(ctx)
}
