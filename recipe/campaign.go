package recipe

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

// withdrawWait is how long a candidate that leaves the queue waits for its key
// to go. It is short because the caller's context may have ended.
const withdrawWait = 2 * time.Second

var errResigned = errors.New("recipe: the leader resigned")

// A Term is one candidate's time as leader. Its methods are safe for concurrent use.
type Term struct {
	c           *clientv3.Client
	prefix, key string // the prefix has its slash
	revision    int64  // at which the key was written
	lease       *lease

	ctx context.Context
	end context.CancelCauseFunc
}

// Campaign joins the queue of candidates under prefix, and returns once it is
// first in line with its key and lease alive. If it loses either while it waits,
// it joins again at the back. The TTL is rounded up to whole seconds.
//
// ctx bounds the term as well as the wait. However either ends, the key is
// removed: in the background if etcd cannot be reached, until c is closed.
//
// The key is prefix, a slash and the lease's ID, and holds value. So the queue
// can be shared with concurrency.Election and etcdctl elect, and their Leader
// and Observe tell who leads.
func Campaign(ctx context.Context, c *clientv3.Client, prefix, value string, ttl time.Duration) (*Term, error) {
	if prefix == "" {
		return nil, emptyKeyError("the election's prefix")
	}
	if err := checkTTL(ttl); err != nil {
		return nil, err
	}
	fail := func(err error) (*Term, error) { return nil, fmt.Errorf("recipe: campaigning for %q: %w", prefix, err) }
	var pause backoff
	for {
		l, err := grant(ctx, c, ttl)
		if err != nil {
			return fail(err)
		}
		t := &Term{c: c, prefix: prefix + "/", key: fmt.Sprintf("%s/%x", prefix, l.id), lease: l}
		if err = t.win(ctx, value); err == nil {
			return t, nil
		}
		_ = l.revokeWithin(withdrawWait) // or else later
		if ended(ctx, c) == nil && !retryable(err) && !lostHold(err) {
			return fail(err)
		}
		if err := sleep(ctx, c, pause.next()); err != nil {
			return fail(withCause(ctx, err))
		}
	}
}

// Context returns the context for the leader's work. It ends before the lease
// can expire, and context.Cause says why: one of etcdx.LeaseContext's causes,
// etcdx.ErrClusterChanged, a resignation, or that the key was deleted.
func (t *Term) Context() context.Context { return t.ctx }

// Fence returns a comparison that is true only while the leader's key is there,
// and so never once another candidate has won. Put it in each Txn of the leader,
// because a process that is paused can miss the end of its term.
func (t *Term) Fence() clientv3.Cmp { return unchanged(t.key, t.revision) }

// Resign ends the term's context, and then removes its key so that the next
// candidate wins. It may be called again, and after the term has ended. If ctx
// ends first it returns an error, and the removal goes on in the background.
func (t *Term) Resign(ctx context.Context) error {
	t.end(errResigned)
	if err := t.lease.revoke(ctx); err != nil {
		return fmt.Errorf("recipe: removing %q: %w", t.key, err)
	}
	return nil
}

// win takes one place in the queue, and waits for it to be the first.
func (t *Term) win(ctx context.Context, value string) error {
	held, release, err := etcdx.LeaseContext(ctx, t.c, t.lease.id)
	if err != nil {
		return err
	}
	t.ctx, t.end = context.WithCancelCause(held)
	context.AfterFunc(t.ctx, func() {
		release()
		t.lease.startRevoke() // only now, so that no successor can overlap
	})
	if err := t.queue(value); err != nil {
		t.end(err)
	}
	return context.Cause(t.ctx)
}

func (t *Term) queue(value string) error {
	own, err := putIf(t.ctx, t.c, t.key, value, t.lease, 0)
	if err != nil {
		return err
	}
	t.revision = own.kv.CreateRevision
	go func() {
		t.end(fmt.Errorf("recipe: holding %q: %w", t.key, t.guardKey(own.revision)))
	}()

	var pause backoff
	for {
		ahead, err := t.nextAhead()
		if err != nil || ahead.kv == nil {
			return err
		}
		if err := awaitChange(t.ctx, t.c, string(ahead.kv.Key), ahead.revision); !errors.Is(err, errKeyChanged) {
			if err := sleep(t.ctx, t.c, pause.next()); err != nil {
				return err
			}
		}
	}
}

// nextAhead reads the candidate just ahead, at a revision at which t's own key
// is there. It fails if that key is not.
func (t *Term) nextAhead() (reading, error) {
	resp, err := retry(t.ctx, t.c, func(ctx context.Context) (*clientv3.TxnResponse, error) {
		opts := append(clientv3.WithLastCreate(), clientv3.WithMaxCreateRev(t.revision-1), clientv3.WithKeysOnly())
		return t.c.Txn(ctx).If(t.Fence()).Then(clientv3.OpGet(t.prefix, opts...)).Commit()
	})
	switch {
	case err != nil:
		return reading{}, err
	case !resp.Succeeded:
		return reading{}, errKeyChanged
	}
	return readingOf(resp), nil
}

// guardKey returns when the key, which was there at revision, cannot be relied
// on. Renewals would notice a revocation late, and a deletion never.
func (t *Term) guardKey(revision int64) error {
	var pause backoff
	for {
		err := awaitChange(t.ctx, t.c, t.key, revision)
		// A restore can also bring back candidates that were ahead.
		if errors.Is(err, errKeyChanged) || errors.Is(err, etcdx.ErrClusterChanged) {
			return err
		}
		if err := sleep(t.ctx, t.c, pause.next()); err != nil {
			return err
		}
		at, err := t.nextAhead()
		if err != nil {
			return err
		}
		revision = at.revision
	}
}
