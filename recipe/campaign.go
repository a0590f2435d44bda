package recipe

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ErrLocked matches the error from [TryLock] when someone holds the lock, or waits for it.
var ErrLocked = errors.New("someone else is ahead")

// A candidate that leaves the queue waits briefly for its key to go, because its
// program may be about to exit. A lock's caller has a deadline to keep.
const (
	campaignWithdrawWait = 2 * time.Second
	lockWithdrawWait     = 100 * time.Millisecond
)

// Campaign joins the queue of candidates under prefix, and returns once it is
// first in line with its key and lease alive. If it loses either while it waits,
// it joins again at the back. The TTL is rounded up to whole seconds.
//
// If ctx ends during the wait, the key is removed: in the background if etcd
// cannot be reached, until c is closed. If it ends later, the term ends and the
// renewals stop. The key then stays until [Term.Resign] or the TTL, so that no
// successor starts while the leader's work is still stopping.
//
// The key is prefix, a slash and the lease's ID, and holds value. So the queue
// can be shared with concurrency.Election and etcdctl elect. Any key directly under
// the prefix and the slash counts as a candidate, and none that lies deeper does.
func Campaign(ctx context.Context, c *clientv3.Client, prefix, value string, ttl time.Duration) (*Term, error) {
	if err := checkHolder(c, "the election's prefix", prefix, ttl); err != nil {
		return nil, err
	}
	t, err := candidate{c: c, prefix: prefix, value: value, ttl: ttl, withdrawWait: campaignWithdrawWait}.run(ctx, ctx)
	if err != nil {
		return nil, fmt.Errorf("recipe: campaigning for %q: %w", prefix, err)
	}
	return t, nil
}

// Lock waits its turn for the lock at prefix, as [Campaign] does for an election.
// The lock is then renewed until [Term.Resign], and the term's context ends if it
// is lost. It is not reentrant. The TTL is rounded up to whole seconds.
//
// ctx bounds only the wait, which ends on time even if etcd cannot be reached.
// The key is then removed in the background, until c is closed.
//
// The queue can be shared with concurrency.Mutex and etcdctl lock.
func Lock(ctx context.Context, c *clientv3.Client, prefix string, ttl time.Duration) (*Term, error) {
	return candidate{c: c, prefix: prefix, ttl: ttl, withdrawWait: lockWithdrawWait}.lock(ctx)
}

// TryLock is [Lock], but does not wait its turn. If someone is ahead, it removes its
// key and lease again, and returns an error that matches [ErrLocked].
//
// It does wait for etcd, until ctx ends, and that error does not match ErrLocked.
// If etcd goes away just before the removal, that goes on in the background.
func TryLock(ctx context.Context, c *clientv3.Client, prefix string, ttl time.Duration) (*Term, error) {
	return candidate{c: c, prefix: prefix, ttl: ttl, withdrawWait: lockWithdrawWait, impatient: true}.lock(ctx)
}

func (cand candidate) lock(ctx context.Context) (*Term, error) {
	if err := checkHolder(cand.c, "the lock's prefix", cand.prefix, cand.ttl); err != nil {
		return nil, err
	}
	t, err := cand.run(ctx, context.WithoutCancel(ctx))
	if err != nil {
		return nil, fmt.Errorf("recipe: locking %q: %w", cand.prefix, err)
	}
	return t, nil
}
