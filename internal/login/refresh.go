package login

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

// shareFor is how long calls rely on one login, which may hang. The next is sent turnTimeout
// later, which is still within a deadline of 5 s.
const shareFor = 3 * time.Second

// Refresh replaces t, with which a side call has been refused, in the background.
func (k *Keeper) Refresh(t *Token) {
	if t != nil {
		k.Expire(t.serial) // at once, for the caller's next request
		p := Policy{GiveUp: time.Now().Add(Timeout), Extra: true}
		go func() { _ = k.refresh(k.cfg.Lifetime, t.user, t.serial, p) }()
	}
}

// refresh replaces the token with this serial, unless that has been done. The callers whose
// token was refused share a login. The login goes on past their deadlines, since canceling it
// would still cost the server its bcrypt, and the next call would only start another.
func (k *Keeper) refresh(ctx context.Context, u User, serial uint32, p Policy) error {
	k.Expire(serial)
	shared := &k.refreshes
	if stream.RequiresLeader(ctx) {
		shared = &k.strictRefreshes
	}
	for !k.Token().serves(u) {
		err := k.share(ctx, shared, u, p)
		// A shared login that began before this caller also gives up earlier. So try again until
		// this caller's own policy says to stop.
		if closed := k.cfg.Lifetime.Err() != nil; err == nil || closed || p.ends(ctx, err) {
			return err
		}
	}
	return nil
}

// share joins a recent login, or starts one. A caller who has started none does so again after
// shareFor, and takes the first result.
func (k *Keeper) share(ctx context.Context, shared *retry.Shared[struct{}], u User, p Policy) error {
	var started atomic.Bool
	logIn := func(ctx context.Context) (struct{}, error) {
		started.Store(true)
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(k.cfg.Lifetime, cancel)()
		return struct{}{}, k.Ensure(balancer.NewCall(ctx), u, p)
	}
	_, err := retry.Race(ctx, retry.Policy{
		Gap:    func(time.Duration) time.Duration { return shareFor },
		Wanted: func() bool { return !started.Load() },
	}, func(ctx context.Context) (struct{}, error) {
		return shared.Do(ctx, time.Now().Add(-shareFor), logIn)
	})
	return err
}

// policyOfCall is for a login that a call waits for.
func policyOfCall(ctx context.Context) Policy {
	if stream.RequiresLeader(ctx) {
		return Policy{GiveUp: time.Now()}
	}
	return Policy{GiveUp: time.Now().Add(Timeout)}
}
