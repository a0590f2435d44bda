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

// refresh replaces the token with this serial, unless that has been done. All for whom it
// was refused share one login. That outlasts their deadlines, since a login that is
// canceled still costs the server its bcrypt, and the next call would only start another.
func (k *Keeper) refresh(ctx context.Context, u User, serial uint32) error {
	k.Expire(serial)
	p, shared := policyOfCall(ctx), &k.refreshes
	if stream.RequiresLeader(ctx) {
		shared = &k.strictRefreshes
	}
	for !k.Token().serves(u) {
		// One that has been out for longer than etcd allows may hang, and is not joined.
		_, err := shared.Do(ctx, time.Now().Add(-Timeout), func(ctx context.Context) (struct{}, error) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(k.cfg.Lifetime, cancel)()
			return struct{}{}, k.Ensure(balancer.NewCall(ctx), u, p)
		})
		// A login that was joined late gives up before this caller would have.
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
