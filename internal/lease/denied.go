package lease

import (
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/retry"
)

// A server ends a stream at the first lease that the user may not renew. That may pass,
// as when an operator replaces a role's permission. So the lease leaves the carrier, and
// is tried on a stream of its own until its deadline. One is tried at a time, so that
// many denied leases take no more streams than one.

// deny takes l off the carrier.
func (r *renewer) deny(l *lease) {
	if !l.denied && !l.ended() {
		l.denied, l.waitingSince = true, time.Time{}
		r.denied = append(r.denied, l)
		l.explain(rpctypes.ErrPermissionDenied)
	}
}

// retryDenied tries the first denied lease that is due. It returns when to look again, or zero.
func (r *renewer) retryDenied(now time.Time) (next time.Time) {
	if r.retryingDenied {
		return time.Time{}
	}
	r.denied = slices.DeleteFunc(r.denied, (*lease).ended)
	for i, l := range r.denied {
		if due := l.nextRetry(); due.After(now) {
			next = retry.Earliest(next, due)
			continue
		}
		r.denied = append(slices.Delete(r.denied, i, i+1), l)
		r.retryingDenied, l.renewed = true, now
		ctx, cancel := retry.CancelAfter(r.ctx, l.patience(now))
		go func() {
			defer cancel()
			_, err := r.owner.KeepAliveOnce(ctx, l.id)
			r.Update(func() { r.retried(l, err) })
		}()
		return time.Time{}
	}
	return next
}

func (r *renewer) retried(l *lease, err error) {
	r.retryingDenied = false
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		r.lose(l, rpctypes.ErrLeaseNotFound)
	}
	if err != nil {
		return
	}
	// Permissions have changed, probably for all. One at a time, the rest could run out.
	now := time.Now()
	for _, l := range slices.DeleteFunc(r.denied, (*lease).ended) {
		l.denied = false
		l.explain(nil)
		r.renew(l, now)
		r.attend(l, now)
	}
	r.denied = nil
}
