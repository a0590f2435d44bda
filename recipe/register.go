package recipe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ErrKeyTaken matches [Registration.Err] while the key is on another lease, or on none.
var ErrKeyTaken = errors.New("someone else holds the key")

var (
	errRegistrationClosed = errors.New("the registration was closed")
	errSetAgain           = errors.New("the lease lapsed during the write")
)

// A Registration keeps one key in etcd. Its methods are safe for concurrent use.
type Registration struct {
	c   *clientv3.Client
	key string
	ttl time.Duration

	stop    context.CancelCauseFunc
	started chan struct{} // closed when the key has first been put, or found taken
	done    chan struct{} // closed when run has returned
	changed chan struct{}
	sets    chan setRequest

	// run owns these until done.
	value string
	lease *lease // nil when the last one is gone

	mu  sync.Mutex
	err error
}

// A setRequest is one call of Set. run serves it, so that writes never cross.
type setRequest struct {
	ctx    context.Context
	value  string
	result chan error
}

// Register puts key on a lease, and keeps it there until ctx ends or Close is
// called, either of which removes it at once. So it announces a program, and does
// not guard its work as [Lock] does. The TTL is rounded up to whole seconds.
//
// It waits for etcd until ctx ends, and returns early only for an error that
// will not pass, such as no permission. From then on it never gives up. It keeps
// its lease through an outage, grants another only when that one is gone, and
// puts the key back if it is deleted.
//
// It never overwrites a key that is not on its own lease, such as the one from
// before a crash. Register then succeeds, [Registration.Err] matches
// [ErrKeyTaken], and the key is put as soon as it is free. [Registration.Set]
// takes it over at once.
func Register(ctx context.Context, c *clientv3.Client, key, value string, ttl time.Duration) (*Registration, error) {
	if err := checkHolder(c, "the key to register", key, ttl); err != nil {
		return nil, err
	}
	r := &Registration{
		c: c, key: key, value: value, ttl: ttl,
		started: make(chan struct{}), done: make(chan struct{}), changed: make(chan struct{}, 1),
		sets: make(chan setRequest),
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

// Set puts value on this registration's lease in one write, whoever held the key,
// so that readers see no delete. It is the registration's value from then on.
//
// It waits for etcd until ctx ends. After an error the registration keeps its old
// value, and puts that back if the write did take effect.
func (r *Registration) Set(ctx context.Context, value string) error {
	req := setRequest{ctx, value, make(chan error, 1)}
	err := errSetAgain
	for errors.Is(err, errSetAgain) {
		select {
		case r.sets <- req:
			err = <-req.result
		case <-r.done:
			return r.Err()
		case <-ctx.Done():
			err = errors.Join(ctx.Err(), r.Err())
		}
	}
	if err != nil {
		return fmt.Errorf("recipe: setting %q: %w", r.key, err)
	}
	return nil
}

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
	r.lease.startRevoke() // again, if etcd has refused it
	if err := r.lease.awaitRevokedFor(closeWait); err != nil {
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
	var pause pacer
	var earlier error
	for {
		err := r.hold(ctx)
		if ended(ctx, r.c) == nil {
			if r.failsRegister(err) {
				return err
			}
			r.setErr(err)
		}
		stop := pause.wait(ctx, r.c)
		switch {
		case stop == nil:
			earlier = err
		case r.hasStarted():
			return withCause(ctx, stop)
		default:
			return whyStopped(ctx, r.c, err, earlier)
		}
	}
}

// failsRegister reports whether err is for Register to return. Once that has
// returned, no error ends the registration.
func (r *Registration) failsRegister(err error) bool {
	return !r.hasStarted() && !retryable(err) && !lostHold(err)
}

// hold keeps the key for as long as the lease is known to be alive.
func (r *Registration) hold(ctx context.Context) (err error) {
	if r.lease == nil {
		if r.lease, err = grant(ctx, r.c, r.ttl); err != nil {
			return err
		}
	}
	held, release, err := r.lease.keepAlive(ctx)
	if err == nil {
		defer release()
		err = r.keepKey(held)
		if ctx.Err() != nil {
			return err
		}
		err = cmp.Or(context.Cause(held), err)
	}
	if beyondRenewal(err) {
		r.lease = nil
	}
	return err
}

// keepKey outlasts failures of the key's watch and writes, so that those do not
// interrupt the renewals.
func (r *Registration) keepKey(held context.Context) error {
	var pause pacer
	for {
		err := r.putAndWatch(held)
		if held.Err() != nil || leaseGone(err) || !r.hasStarted() {
			return err
		}
		if !errors.Is(err, errWatchEnded) { // the next read shows whether a change was missed
			r.setErr(err)
		}
		if err := pause.wait(held, r.c); err != nil {
			return err
		}
	}
}

// putAndWatch puts the key whenever it may, and serves Set, until something fails.
func (r *Registration) putAndWatch(ctx context.Context) (err error) {
	var at keyState
	if r.hasStarted() {
		at, err = readKey(ctx, r.c, r.key) // as a rule it is there, and etcd may be refusing writes
	} else {
		at, err = putIf(ctx, r.c, r.key, r.value, r.lease, 0)
	}
	if err == nil {
		at, err = r.restoreKey(ctx, at)
	}
	if err != nil {
		return err
	}
	if !r.hasStarted() {
		close(r.started)
	}
	changes := watchAfter(ctx, r.c, r.key, at.revision)
	for err == nil {
		select {
		case resp, open := <-changes:
			at, err = at.after(resp.Events), watchError(&resp, open)
		case req := <-r.sets:
			at, err = r.set(ctx, req, at)
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err == nil {
			at, err = r.restoreKey(ctx, at)
		}
	}
	return err
}

func (r *Registration) onLease(at keyState) bool {
	return at.kv != nil && clientv3.LeaseID(at.kv.Lease) == r.lease.id
}

func (r *Registration) holds(at keyState, value string) bool {
	return r.onLease(at) && string(at.kv.Value) == value
}

// restoreKey puts the key until it is right or someone else's, and says which in Err.
func (r *Registration) restoreKey(ctx context.Context, at keyState) (keyState, error) {
	for !r.holds(at, r.value) {
		if at.kv != nil && !r.onLease(at) {
			r.setErr(fmt.Errorf("%w, with lease %x", ErrKeyTaken, at.kv.Lease))
			return at, nil
		}
		r.setErr(errKeyChanged)
		next, err := putIf(ctx, r.c, r.key, r.value, r.lease, at.modRevision())
		if err != nil {
			return at, err
		}
		at = next
	}
	r.setErr(nil)
	return at, nil
}

// set answers req. It returns an error only if the lease can no longer be relied on.
// Its write is guarded too, so that a copy that comes late cannot undo a later one.
func (r *Registration) set(held context.Context, req setRequest, at keyState) (keyState, error) {
	ctx, cancel := until(req.ctx, held)
	defer cancel()
	for {
		next, err := putIf(ctx, r.c, r.key, req.value, r.lease, at.modRevision())
		switch {
		case err == nil && r.holds(next, req.value):
			r.value = req.value
			r.setErr(nil)
			req.result <- nil
			return next, nil
		case err == nil:
			at = next
		case leaseGone(err) || held.Err() != nil:
			req.result <- errSetAgain
			return at, err
		default:
			req.result <- err
			return at, nil
		}
	}
}

func (r *Registration) hasStarted() bool { return isClosed(r.started) }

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
