package login

import (
	"context"
	"time"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/stream"
)

// Refresh replaces t, which has been refused, in the background.
func (k *Keeper) Refresh(t *Token) {
	if t != nil {
		k.Expire(t.serial) // at once, for the caller's next request
		go func() { _ = k.refresh(k.cfg.Lifetime, t.user, t.serial) }()
	}
}

// refresh replaces the token with this serial, unless that has been done. All callers whose
// token was refused share one login. The login goes on past their deadlines, since canceling it
// would still cost the server its bcrypt, and the next call would only start another.
func (k *Keeper) refresh(ctx context.Context, u User, serial uint32) error {
	k.Expire(serial)
	p, shared := policyOfCall(ctx), &k.refreshes
	if stream.RequiresLeader(ctx) {
		shared = &k.strictRefreshes
	}
	for !k.Token().serves(u) {
		// Do not join a login that has run for longer than Timeout, since it may hang.
		_, err := shared.Do(ctx, time.Now().Add(-Timeout), func(ctx context.Context) (struct{}, error) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(k.cfg.Lifetime, cancel)()
			return struct{}{}, k.Ensure(balancer.NewCall(ctx), u, p)
		})
		// A shared login that began before this caller also gives up earlier. So try again until
		// this caller's own policy says to stop.
		if closed := k.cfg.Lifetime.Err() != nil; err == nil || closed || p.ends(ctx, err) {
			return err
		}
	}
	return nil
}

// policyOfCall is for a login that a call waits for.
func policyOfCall(ctx context.Context) Policy {
	if stream.RequiresLeader(ctx) {
		return Policy{GiveUp: time.Now()}
	}
	return Policy{GiveUp: time.Now().Add(Timeout)}
}
