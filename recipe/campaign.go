package recipe

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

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
// can be shared with concurrency.Election and etcdctl elect.
func Campaign(ctx context.Context, c *clientv3.Client, prefix, value string, ttl time.Duration) (*Term, error) {
	if err := checkHolder(c, "the election's prefix", prefix, ttl); err != nil {
		return nil, err
	}
	t, err := candidate{c, prefix, value, ttl, campaignWithdrawWait}.run(ctx, ctx)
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
	if err := checkHolder(c, "the lock's prefix", prefix, ttl); err != nil {
		return nil, err
	}
	t, err := candidate{c, prefix, "", ttl, lockWithdrawWait}.run(ctx, context.WithoutCancel(ctx))
	if err != nil {
		return nil, fmt.Errorf("recipe: locking %q: %w", prefix, err)
	}
	return t, nil
}

// A candidate queues for a term, again and again if it loses its place.
type candidate struct {
	c             *clientv3.Client
	prefix, value string
	ttl           time.Duration
	withdrawWait  time.Duration
}

// run waits until ctx ends for a term, which lasts no longer than life.
func (cand candidate) run(ctx, life context.Context) (*Term, error) {
	var pause pacer
	for {
		l, err := grant(ctx, cand.c, cand.ttl)
		if err != nil {
			return nil, err
		}
		t := &Term{c: cand.c, prefix: cand.prefix + "/", key: fmt.Sprintf("%s/%x", cand.prefix, l.id), lease: l}
		err = t.win(ctx, life, cand.value)
		if err == nil {
			return t, nil
		}
		l.startRevoke()
		_ = l.awaitRevokedFor(cand.withdrawWait) // or else later
		if ended(ctx, cand.c) == nil && !retryable(err) && !lostHold(err) {
			return nil, err
		}
		if err := pause.wait(ctx, cand.c); err != nil {
			return nil, withCause(ctx, err)
		}
	}
}
