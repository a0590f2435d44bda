package ordinary

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// calls are the jobs that finish.
var calls = []job{
	{name: "Get", clientv3: get, etcdx: get},
	{name: "Put", clientv3: put, etcdx: put},
	{name: "a new watch", clientv3: openWatch, etcdx: openWatch},
	{name: "a turn at a lock", leased: true, clientv3: takeTurnAtMutex, etcdx: takeTurnAtLock},
	{name: "a try at a lock", leased: true, clientv3: tryMutex, etcdx: tryLock},
	{name: "Commit", clientv3: commitTxn, etcdx: commitOnce},
	{name: "Update", clientv3: updateBySTM, etcdx: updateOnce},
}

func get(ctx context.Context, r *run) error { return kit.ErrOf(r.cli.Get(ctx, r.prefix+"value")) }

func put(ctx context.Context, r *run) error {
	return kit.ErrOf(r.cli.Put(ctx, r.prefix+"value", r.key))
}

func openWatch(ctx context.Context, r *run) error {
	resp := <-r.cli.Watch(ctx, r.key, clientv3.WithCreatedNotify())
	if resp.Created && resp.Err() == nil {
		return nil
	}
	return cmp.Or(resp.Err(), ctx.Err(), errClosed)
}

func newSession(ctx context.Context, r *run) (*concurrency.Session, error) {
	return concurrency.NewSession(r.cli, concurrency.WithTTL(ttlSeconds), concurrency.WithContext(ctx))
}

func takeTurnAtMutex(ctx context.Context, r *run) error {
	session, err := newSession(ctx, r)
	if err != nil {
		return err
	}
	return errors.Join(concurrency.NewMutex(session, r.key).Lock(ctx), session.Close())
}

func takeTurnAtLock(ctx context.Context, r *run) error {
	term, err := recipe.Lock(ctx, r.cli, r.key, ttl)
	if err != nil {
		return err
	}
	return term.Resign(ctx)
}

// tryMutex and tryLock try a lock that is never free.
func tryMutex(ctx context.Context, r *run) error {
	session, err := newSession(ctx, r)
	if err != nil {
		return err
	}
	err = concurrency.NewMutex(session, r.prefix+queue).TryLock(ctx)
	return errors.Join(expectLocked(err, concurrency.ErrLocked), session.Close())
}

func tryLock(ctx context.Context, r *run) error {
	return expectLocked(kit.ErrOf(recipe.TryLock(ctx, r.cli, r.prefix+queue, ttl)), recipe.ErrLocked)
}

func expectLocked(err, locked error) error {
	switch {
	case err == nil:
		return errJumpedTheQueue
	case errors.Is(err, locked):
		return nil
	default:
		return err
	}
}

// creation returns a transaction that creates the run's key, and so can succeed only once.
func (r *run) creation() (clientv3.Cmp, clientv3.Op) {
	return clientv3.Compare(clientv3.Version(r.key), "=", 0), clientv3.OpPut(r.key, "")
}

func commitTxn(ctx context.Context, r *run) error {
	absent, create := r.creation()
	return kit.ErrOf(r.cli.Txn(ctx).If(absent).Then(create).Commit())
}

func commitOnce(ctx context.Context, r *run) error {
	absent, create := r.creation()
	outcome, err := r.once.Commit(ctx, []clientv3.Cmp{absent}, []clientv3.Op{create}, nil)
	if err == nil && !outcome.Succeeded {
		return fmt.Errorf("%w: a commit found its own key there", errWrong)
	}
	return err
}

func updateBySTM(ctx context.Context, r *run) error {
	return kit.ErrOf(concurrency.NewSTM(r.cli, func(stm concurrency.STM) error {
		stm.Put(r.prefix+"tally", stm.Get(r.prefix+"tally")+"|")
		return nil
	}, concurrency.WithAbortContext(ctx)))
}

func updateOnce(ctx context.Context, r *run) error {
	return kit.ErrOf(r.once.Update(ctx, r.prefix+"tally", func(old []byte) ([]byte, error) {
		return []byte(string(old) + "|"), nil
	}))
}
