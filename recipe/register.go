package recipe

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

var (
	errKeyTaken           = errors.New("someone else holds the key")
	errRegistrationClosed = errors.New("the registration was closed")
)

// A Registration keeps one key in etcd. Its methods are safe for concurrent use.
type Registration struct {
	c          *clientv3.Client
	key, value string
	ttl        time.Duration

	stop    context.CancelCauseFunc
	started chan struct{} // closed when the key has first been put, or found taken
	done    chan struct{} // closed when run has returned
	changed chan struct{}
	lease   *lease // owned by run until done; nil when the last one is gone

	mu  sync.Mutex
	err error
}

// Register puts key on a lease, and keeps it there until ctx ends or Close is
// called, either of which removes it. The TTL is rounded up to whole seconds.
//
// It waits for etcd until ctx ends, and returns early only for an error that
// will not pass, such as no permission. From then on it never gives up. It keeps
// its lease through an outage, grants another only when that one is gone, and
// puts the key back if it is deleted.
//
// It never overwrites a key that is not on its own lease, such as the one from
// before a crash. Register then succeeds, [Registration.Err] says that the key
// is taken, and it is put as soon as it is free.
func Register(ctx context.Context, c *clientv3.Client, key, value string, ttl time.Duration) (*Registration, error) {
	if key == "" {
		return nil, emptyKeyError("the key to register")
	}
	if err := checkTTL(ttl); err != nil {
		return nil, err
	}
	r := &Registration{
		c: c, key: key, value: value, ttl: ttl,
		started: make(chan struct{}), done: make(chan struct{}), changed: make(chan struct{}, 1),
	}
	ctx, r.stop = context.WithCancelCause(ctx)
	go r.run(ctx)
	select {
	case <-r.started:
		return r, nil
	case <-r.done:
		_ = r.Close() // or else the lease expires
		return nil, r.Err()
	}
}

// Err returns nil while the key is known to be there, and otherwise says why it
// may be missing. It turns non-nil before the lease can expire, and then
// matches etcdx.ErrLeaseUncertain.
func (r *Registration) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.err
}

// Changed returns a channel, for one reader, that receives after Err has
// changed. Signals are merged, so one that finds Err still nil stands for a gap
// that is over. The channel is closed when the registration ends.
func (r *Registration) Changed() <-chan struct{} { return r.changed }

// Close ends the registration and removes the key, unless someone else holds it.
// It works after the context has ended, and may be called again. If etcd has not
// answered in 5 s it returns an error, and the removal goes on in the background
// until the client is closed.
func (r *Registration) Close() error {
	r.stop(errRegistrationClosed)
	<-r.done
	if r.lease == nil {
		return nil
	}
	if err := r.lease.revokeWithin(closeWait); err != nil {
		return fmt.Errorf("recipe: removing %q: %w", r.key, err)
	}
	return nil
}

func (r *Registration) run(ctx context.Context) {
	defer close(r.done)
	defer close(r.changed)
	r.setErr(r.keep(ctx))
	if r.lease != nil {
		r.lease.startRevoke()
	}
}

// keep returns why the registration is over.
func (r *Registration) keep(ctx context.Context) error {
	var pause backoff
	for {
		err := r.hold(ctx)
		if leaseGone(err) {
			r.lease = nil
		}
		switch stop := ended(ctx, r.c); {
		case stop != nil && !r.hasStarted() && errors.Is(err, stop):
			return err // it may say why etcd could not be reached
		case stop != nil:
		case !r.hasStarted() && !retryable(err) && !lostHold(err):
			return err
		default:
			r.setErr(err)
		}
		if stop := sleep(ctx, r.c, pause.next()); stop != nil {
			return withCause(ctx, stop)
		}
	}
}

// hold keeps the key for as long as the lease is known to be alive.
func (r *Registration) hold(ctx context.Context) (err error) {
	if r.lease == nil {
		if r.lease, err = grant(ctx, r.c, r.ttl); err != nil {
			return err
		}
	}
	held, release, err := etcdx.LeaseContext(ctx, r.c, r.lease.id)
	if err != nil {
		if beyondRenewal(err) {
			r.lease = nil
		}
		return err
	}
	defer release()
	for {
		err := r.putAndWatch(held)
		if held.Err() != nil {
			return context.Cause(held)
		}
		if !errors.Is(err, errKeyChanged) {
			return err
		}
		r.setErr(err)
	}
}

// putAndWatch puts the key if it may, and returns when that has to be done again.
func (r *Registration) putAndWatch(ctx context.Context) error {
	onLease := func(at reading) bool { return at.kv != nil && clientv3.LeaseID(at.kv.Lease) == r.lease.id }
	at, err := putIf(ctx, r.c, r.key, r.value, r.lease, 0)
	if err == nil && onLease(at) && string(at.kv.Value) != r.value {
		at, err = putIf(ctx, r.c, r.key, r.value, r.lease, at.kv.ModRevision)
	}
	switch {
	case err != nil:
		return err
	case at.kv != nil && !onLease(at):
		r.setErr(fmt.Errorf("%w, with lease %x", errKeyTaken, at.kv.Lease))
	case at.kv != nil && string(at.kv.Value) == r.value:
		r.setErr(nil)
	default:
		return errKeyChanged
	}
	if !r.hasStarted() {
		close(r.started)
	}
	return awaitChange(ctx, r.c, r.key, at.revision)
}

func (r *Registration) hasStarted() bool {
	select {
	case <-r.started:
		return true
	default:
		return false
	}
}

func (r *Registration) setErr(err error) {
	if err != nil {
		err = fmt.Errorf("recipe: registering %q: %w", r.key, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	same := fmt.Sprint(err) == fmt.Sprint(r.err)
	r.err = err
	if !same && r.hasStarted() {
		select {
		case r.changed <- struct{}{}:
		default:
		}
	}
}
