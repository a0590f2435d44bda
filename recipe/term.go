package recipe

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

var errResigned = errors.New("recipe: the term was resigned")

// A Term is one candidate's time as leader, or one holder's time with a lock.
// However it ends, call [Term.Resign] once the work has stopped. Its methods are
// safe for concurrent use.
type Term struct {
	c           *clientv3.Client
	prefix, key string // the prefix has its slash
	revision    int64  // at which the key was written
	lease       *lease

	ctx context.Context
	end context.CancelCauseFunc // also stops the renewals
}

// Context returns the context for the holder's work. It ends before the lease
// can expire, and context.Cause says why: one of etcdx.LeaseContext's causes,
// etcdx.ErrClusterChanged, a resignation, or that the key was deleted.
func (t *Term) Context() context.Context { return t.ctx }

// Fence returns a comparison that is true only while the holder's key is there,
// and so never once another candidate has won. Put it in each Txn of the holder,
// because a process that is paused can miss the end of its term.
//
// etcd serves a Txn that has no operation without a quorum. So to check that the
// term still holds, put a Get in the Txn.
func (t *Term) Fence() clientv3.Cmp { return unchanged(t.key, t.revision) }

// Revision is higher for each later holder, unless the cluster is restored. It is
// a fencing token for other systems: they refuse one below the highest seen.
func (t *Term) Revision() int64 { return t.revision }

// Resign ends the term's context, and then removes its key so that the next
// candidate wins. It may be called again, and after the term has ended. If ctx
// ends first it returns an error, and the removal goes on in the background.
func (t *Term) Resign(ctx context.Context) error {
	t.end(errResigned)
	t.lease.startRevoke()
	if err := t.lease.awaitRevoked(ctx); err != nil {
		return fmt.Errorf("recipe: removing %q: %w", t.key, err)
	}
	return nil
}

// win takes one place in the queue, and waits until ctx ends for it to be the
// first. The term lasts no longer than life.
func (t *Term) win(ctx, life context.Context, value string) error {
	life, t.end = context.WithCancelCause(life)
	stopWaiting := context.AfterFunc(ctx, func() { t.end(context.Cause(ctx)) })
	err := t.queue(life, value)
	if inTime := stopWaiting(); !inTime {
		err = context.Cause(ctx)
	}
	if err != nil {
		t.end(err)
	}
	if t.ctx == nil {
		return err
	}
	return context.Cause(t.ctx)
}

func (t *Term) queue(life context.Context, value string) (err error) {
	t.ctx, _, err = etcdx.LeaseContext(life, t.c, t.lease.id) // t.end releases it
	if err != nil {
		return err
	}
	own, err := putIf(t.ctx, t.c, t.key, value, t.lease, 0)
	if err != nil {
		return err
	}
	t.revision = own.kv.CreateRevision
	go func() {
		t.end(fmt.Errorf("recipe: holding %q: %w", t.key, t.guardKey(own.revision)))
	}()

	var pause pacer
	for {
		ahead, err := t.nextAhead()
		if err != nil || ahead.kv == nil {
			return err
		}
		err = awaitChange(t.ctx, t.c, string(ahead.kv.Key), ahead.revision)
		if errors.Is(err, errKeyChanged) {
			continue
		}
		if err := pause.wait(t.ctx, t.c); err != nil {
			return err
		}
	}
}

// nextAhead reads the candidate just ahead, at a revision at which t's own key
// is there. It fails if that key is not.
func (t *Term) nextAhead() (reading, error) {
	resp, err := persist(t.ctx, t.c, func(ctx context.Context) (*clientv3.TxnResponse, error) {
		opts := append(clientv3.WithLastCreate(), clientv3.WithMaxCreateRev(t.revision-1), clientv3.WithKeysOnly())
		return t.c.Txn(ctx).If(t.Fence()).Then(clientv3.OpGet(t.prefix, opts...)).Commit()
	})
	switch {
	case err != nil:
		return reading{}, err
	case !resp.Succeeded:
		return reading{}, errKeyChanged
	}
	return readingOf(resp)
}

// guardKey returns when the key, which was there at revision, cannot be relied
// on. Renewals would notice a revocation late, and a deletion never.
func (t *Term) guardKey(revision int64) error {
	var pause pacer
	for {
		err := awaitChange(t.ctx, t.c, t.key, revision)
		// A restore can also bring back candidates that were ahead.
		if errors.Is(err, errKeyChanged) || errors.Is(err, etcdx.ErrClusterChanged) {
			return err
		}
		if err := pause.wait(t.ctx, t.c); err != nil {
			return err
		}
		at, err := t.nextAhead()
		if err != nil {
			return err
		}
		revision = at.revision
	}
}
