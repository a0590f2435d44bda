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

// Key returns the holder's key: the prefix, a slash and the lease's ID in hexadecimal.
// A write to it ends the term.
func (t *Term) Key() string { return t.key }

// Lease returns the lease of the holder's key, for other keys that should go with the
// term. The term renews it, and [Term.Resign] revokes it.
func (t *Term) Lease() clientv3.LeaseID { return t.lease.id }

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

// guardKey returns when the key, which was there at revision, is known to have changed.
// Renewals would notice a revocation late, and a deletion never. A watch or a read that
// fails ends no term, since the lease still holds the key.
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
		ctx, cancel := sideCall(t.ctx, sideCallTimeout)
		at, err := readKey(ctx, t.c, t.key)
		cancel()
		switch {
		case err != nil:
		case at.modRevision() != t.revision:
			return errKeyChanged
		default:
			revision = at.revision
		}
	}
}
