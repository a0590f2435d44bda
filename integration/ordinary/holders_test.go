package ordinary

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/recipe"
)

// holders are the jobs that last as long as a lease.
var holders = []job{
	{name: "KeepAlive", lasting: true, leased: true, clientv3: keepAlive, etcdx: keepAlive},
	{name: "LeaseContext", lasting: true, leased: true, clientv3: keepKeyAlive, etcdx: holdLeaseContext},
	{name: "Register", lasting: true, leased: true, clientv3: keepKeyAlive, etcdx: register},
	{name: "Campaign", lasting: true, leased: true, clientv3: leadElection, etcdx: leadCampaign},
	{name: "Lock", lasting: true, leased: true, clientv3: holdMutex, etcdx: holdLock},
	{name: "a wait for a lock", lasting: true, leased: true, clientv3: awaitMutex, etcdx: awaitLock},
}

// queue is a lock under a side's prefix that is never free.
const queue = "queue"

var (
	errSessionEnded = errors.New("the session ended")
	errKeyGone      = errors.New("the key is gone")
)

// keepAlive makes progress with each renewal.
func keepAlive(ctx context.Context, r *run) error {
	lease, err := r.cli.Grant(ctx, ttlSeconds)
	if err != nil {
		return err
	}
	renewals, err := r.cli.KeepAlive(ctx, lease.ID)
	if err != nil {
		return err
	}
	for range renewals {
		r.progress()
	}
	return errClosed
}

// hold asks etcd at each tick whether fence is true, for as long as the holder believes so.
func (r *run) hold(belief context.Context, fence clientv3.Cmp) error {
	err := r.awaitFalse(belief, fence)
	if belief.Err() != nil {
		return context.Cause(belief)
	}
	return fmt.Errorf("%w: the holder still believes in its lease, but %w", errWrong, err)
}

// awaitFalse makes progress each time that etcd finds fence true.
func (r *run) awaitFalse(ctx context.Context, fence clientv3.Cmp) error {
	for running := true; running; running = sleep(ctx, tick) {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		resp, err := r.admin.Txn(call).If(fence).Then(clientv3.OpGet(r.key)).Commit() // the Get takes a quorum
		cancel()
		switch {
		case err != nil: // which says nothing of the holder
		case resp.Succeeded:
			r.progress()
		default:
			return errKeyGone
		}
	}
	return ctx.Err()
}

func createdAt(key string, revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(key), "=", revision)
}

// putKey puts the run's key on a lease, and returns its fence.
func (r *run) putKey(ctx context.Context, id clientv3.LeaseID) (clientv3.Cmp, error) {
	resp, err := r.cli.Put(ctx, r.key, "", clientv3.WithLease(id))
	if err != nil {
		return clientv3.Cmp{}, err
	}
	return createdAt(r.key, resp.Header.Revision), nil
}

// inSession runs f with a context that ends with a new session.
func (r *run) inSession(ctx context.Context, f func(context.Context, *concurrency.Session) error) error {
	session, err := newSession(ctx, r)
	if err != nil {
		return err
	}
	defer session.Orphan()
	alive, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		<-session.Done()
		cancel(errSessionEnded)
	}()
	return f(alive, session)
}

func keepKeyAlive(ctx context.Context, r *run) error {
	return r.inSession(ctx, func(alive context.Context, session *concurrency.Session) error {
		fence, err := r.putKey(alive, session.Lease())
		if err != nil {
			return err
		}
		return r.hold(alive, fence)
	})
}

func holdLeaseContext(ctx context.Context, r *run) error {
	lease, err := r.cli.Grant(ctx, ttlSeconds)
	if err != nil {
		return err
	}
	held, release, err := etcdx.LeaseContext(ctx, r.cli, lease.ID)
	if err != nil {
		return err
	}
	defer release()
	fence, err := r.putKey(held, lease.ID)
	if err != nil {
		return err
	}
	return r.hold(held, fence)
}

// register ends if the key has been away, though the registration would put it back.
func register(ctx context.Context, r *run) error {
	reg, err := recipe.Register(ctx, r.cli, r.key, "", ttl)
	if err != nil {
		return err
	}
	defer func() { _ = reg.Close() }()
	resp, err := r.cli.Get(ctx, r.key)
	if err != nil {
		return err
	}
	if len(resp.Kvs) == 0 {
		return errKeyGone
	}
	return errors.Join(r.awaitFalse(ctx, createdAt(r.key, resp.Kvs[0].CreateRevision)), reg.Err())
}

func leadElection(ctx context.Context, r *run) error {
	return r.inSession(ctx, func(alive context.Context, session *concurrency.Session) error {
		e := concurrency.NewElection(session, r.key)
		if err := e.Campaign(alive, "leader"); err != nil {
			return err
		}
		return r.hold(alive, createdAt(e.Key(), e.Rev()))
	})
}

func leadCampaign(ctx context.Context, r *run) error {
	term, err := recipe.Campaign(ctx, r.cli, r.key, "leader", ttl)
	if err != nil {
		return err
	}
	return r.holdTerm(ctx, term)
}

func holdMutex(ctx context.Context, r *run) error {
	return r.inSession(ctx, func(alive context.Context, session *concurrency.Session) error {
		m := concurrency.NewMutex(session, r.key)
		if err := m.Lock(alive); err != nil {
			return err
		}
		return r.hold(alive, m.IsOwner())
	})
}

func holdLock(ctx context.Context, r *run) error {
	term, err := recipe.Lock(ctx, r.cli, r.key, ttl)
	if err != nil {
		return err
	}
	return r.holdTerm(ctx, term)
}

func (r *run) holdTerm(ctx context.Context, term *recipe.Term) error {
	defer func() {
		ctx, cancel := context.WithTimeout(ctx, tick)
		defer cancel()
		_ = term.Resign(ctx)
	}()
	return r.hold(term.Context(), term.Fence())
}

var errJumpedTheQueue = fmt.Errorf("%w: got a lock that is not free", errWrong)

func awaitMutex(ctx context.Context, r *run) error {
	return r.inSession(ctx, func(alive context.Context, session *concurrency.Session) error {
		defer r.progressMeanwhile(alive)()
		if err := concurrency.NewMutex(session, r.prefix+queue).Lock(alive); err != nil {
			return err
		}
		return errJumpedTheQueue
	})
}

func awaitLock(ctx context.Context, r *run) error {
	defer r.progressMeanwhile(ctx)()
	if _, err := recipe.Lock(ctx, r.cli, r.prefix+queue, ttl); err != nil {
		return err
	}
	return errJumpedTheQueue
}
