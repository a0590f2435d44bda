package recipe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

const (
	// receiptTTL bounds how long a client can be cut off and still learn an
	// outcome, and how long receipts outlast a program that has died.
	receiptTTL = time.Minute
	// maxReceipts bounds the commits that run at once, each of which needs one.
	maxReceipts = 256
)

var errOnceClosed = errors.New("the Once was closed")

// An Outcome is what a committed transaction did.
type Outcome struct {
	// Succeeded is true if the comparisons held, so that the first branch ran.
	Succeeded bool
	// Revision is the one at which the transaction took effect.
	Revision int64
	// Response is as from a plain Txn. It is nil if the reply was lost or late,
	// and the outcome was read from the receipt.
	Response *clientv3.TxnResponse
}

// A Once commits transactions so that they can be sent again, and still take
// effect at most once. It is safe for concurrent use, and meant to be long-lived.
type Once struct {
	c      *clientv3.Client
	prefix string

	ctx      context.Context // ends with Close
	cancel   context.CancelFunc
	commits  chan struct{} // a semaphore of maxReceipts
	granting chan struct{} // a semaphore of one
	lapses   atomic.Int64  // how often renewals have stopped getting through

	mu       sync.Mutex
	lease    *lease     // nil before the first commit
	idle     []*receipt // the latest used is last
	receipts int
}

// NewOnce returns a Once that keeps its receipts under receiptPrefix, where the
// user needs permission to read and write. Programs may share the prefix. It
// makes no call to etcd, so a bad prefix is reported by Commit and Update.
//
// There is a receipt for each commit that runs at the same time as others, up to
// 256; further commits wait. They go with Close, or a minute after the client.
func NewOnce(c *clientv3.Client, receiptPrefix string) *Once {
	ctx, cancel := context.WithCancel(context.Background())
	return &Once{
		c: c, prefix: receiptPrefix, ctx: ctx, cancel: cancel,
		commits: make(chan struct{}, maxReceipts), granting: make(chan struct{}, 1),
	}
}

// Commit runs then if all of cmps hold, and otherwise if not. It sends the
// transaction again through lost replies and leader changes until ctx ends. With
// a nil error, it has taken effect exactly once.
//
// After an error it has taken effect at most once, or still may, and
// etcdx.MaybeApplied tells as for a Txn. The outcome stays unknown if ctx ends
// first, or if a reply is lost and the receipt expires before it can be read.
func (o *Once) Commit(ctx context.Context, cmps []clientv3.Cmp, then, otherwise []clientv3.Op) (Outcome, error) {
	if err := o.check(); err != nil {
		return Outcome{}, err
	}
	if hasEmptyKey(cmps, then, otherwise) {
		return Outcome{}, emptyKeyError("a key in the transaction")
	}
	outcome, err := o.commit(ctx, cmps, then, otherwise)
	if err != nil {
		return Outcome{}, commitError("committing", err)
	}
	return outcome, nil
}

// An unsentError ended a commit before an attempt that could take effect was sent.
type unsentError struct{ error }

func (e unsentError) Unwrap() error { return e.error }

// commitError gives an error from commit the form in which the caller gets it.
func commitError(doing string, err error) error {
	err = fmt.Errorf("recipe: %s: %w", doing, err)
	if _, unsent := errors.AsType[unsentError](err); unsent {
		return notApplied(err)
	}
	return err
}

// Close makes later commits fail, and removes the receipts once those that are
// running have returned. If that takes over 5 s it returns an error, and the
// removal goes on in the background until the client is closed.
func (o *Once) Close() error {
	o.mu.Lock()
	o.cancel()
	o.revokeIfDone()
	l := o.lease
	o.mu.Unlock()
	if l == nil {
		return nil
	}
	if err := l.awaitRevokedFor(closeWait); err != nil {
		return fmt.Errorf("recipe: removing the receipts under %q: %w", o.prefix, err)
	}
	return nil
}

// revokeIfDone removes the receipts if o is closed and no commit has one. It needs o.mu.
func (o *Once) revokeIfDone() {
	unused := len(o.idle) == o.receipts
	if unused && o.lease != nil && o.ctx.Err() != nil {
		o.lease.startRevoke()
	}
}

func (o *Once) check() error {
	if o.prefix == "" {
		return emptyKeyError("the receipt prefix")
	}
	return checkClient(o.c, needs{lease: true})
}

func hasEmptyKey(cmps []clientv3.Cmp, then, otherwise []clientv3.Op) bool {
	inOp := func(op clientv3.Op) bool {
		if op.IsTxn() {
			return hasEmptyKey(op.Txn())
		}
		return len(op.KeyBytes()) == 0
	}
	inCmp := func(cmp clientv3.Cmp) bool { return len(cmp.KeyBytes()) == 0 }
	return slices.ContainsFunc(cmps, inCmp) || slices.ContainsFunc(then, inOp) || slices.ContainsFunc(otherwise, inOp)
}

func (o *Once) commit(ctx context.Context, cmps []clientv3.Cmp, then, otherwise []clientv3.Op) (Outcome, error) {
	if err := o.acquire(ctx, o.commits); err != nil {
		return Outcome{}, unsentError{fmt.Errorf("waiting for a receipt: %w", err)}
	}
	r := o.takeReceipt()
	defer o.returnReceipt(r)
	if o.ctx.Err() != nil {
		return Outcome{}, unsentError{errOnceClosed} // Close may have seen r unused
	}
	for {
		// After a lapse the receipt may have expired. Check it first: if an attempt against
		// an expired receipt got no answer, nothing could tell whether it had applied.
		if r.key == "" || r.lapses != o.lapses.Load() {
			if err := o.prepare(ctx, r); err != nil {
				return Outcome{}, unsentError{fmt.Errorf("creating a receipt under %q: %w", o.prefix, err)}
			}
		}
		outcome, err := r.send(ctx, o.c, cmps, then, otherwise)
		receiptMoved := errors.Is(err, errReceiptGone) || errors.Is(err, errOvertaken)
		if !receiptMoved || errors.Is(err, errInDoubt) {
			return outcome, err
		}
	}
}

func (o *Once) acquire(ctx context.Context, semaphore chan<- struct{}) error {
	if o.ctx.Err() != nil {
		return errOnceClosed
	}
	select {
	case semaphore <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-o.ctx.Done():
		return errOnceClosed
	}
}

func (o *Once) takeReceipt() *receipt {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.idle) == 0 {
		o.receipts++
		return &receipt{number: o.receipts}
	}
	r := o.idle[len(o.idle)-1]
	o.idle = o.idle[:len(o.idle)-1]
	return r
}

func (o *Once) returnReceipt(r *receipt) {
	o.mu.Lock()
	o.idle = append(o.idle, r)
	o.revokeIfDone()
	o.mu.Unlock()
	<-o.commits
}

// prepare puts r's key on a lease that is alive, or reads it if it is still there.
func (o *Once) prepare(ctx context.Context, r *receipt) error {
	lapses := o.lapses.Load()
	var gone *lease
	for {
		l, err := o.leaseAfter(ctx, gone)
		if err != nil {
			return err
		}
		key := fmt.Sprintf("%s%x/%d", o.prefix, l.id, r.number)
		at, err := putIf(ctx, o.c, key, "", l, 0)
		if leaseGone(err) {
			gone = l
			continue
		}
		if err != nil {
			return err
		}
		r.key, r.lapses = key, lapses
		r.createRevision, r.modRevision, r.version = at.kv.CreateRevision, at.kv.ModRevision, at.kv.Version
		return nil
	}
}

func (o *Once) currentLease() *lease {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.lease
}

// leaseAfter returns the receipts' lease. It grants one if there is none yet,
// or only the one that is gone.
func (o *Once) leaseAfter(ctx context.Context, gone *lease) (*lease, error) {
	if err := o.acquire(ctx, o.granting); err != nil {
		return nil, err
	}
	defer func() { <-o.granting }()
	if l := o.currentLease(); l != nil && l != gone {
		return l, nil
	}
	// etcd checks the permissions for a branch that does not run, too.
	_, err := write(ctx, o.c, len(o.prefix), func(ctx context.Context) (*clientv3.TxnResponse, error) {
		key := o.prefix + "0"
		return o.c.Txn(ctx).If(unchanged(key, -1)).Then(clientv3.OpPut(key, "")).Commit()
	})
	if err != nil {
		return nil, err
	}
	l, err := grant(ctx, o.c, receiptTTL)
	if err != nil {
		return nil, err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ctx.Err() != nil {
		l.startRevoke()
		return nil, errOnceClosed
	}
	o.lease = l
	go o.renew(l)
	return l, nil
}

// renew keeps l alive until it is known to be gone, since it may survive an outage.
func (o *Once) renew(l *lease) {
	var pause pacer
	for {
		held, release, err := etcdx.LeaseContext(o.ctx, o.c, l.id)
		if err == nil {
			<-held.Done()
			err = context.Cause(held)
			release()
		}
		o.lapses.Add(1)
		if beyondRenewal(err) {
			return
		}
		if err := pause.wait(o.ctx, o.c); err != nil {
			return
		}
	}
}
