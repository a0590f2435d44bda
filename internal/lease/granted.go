package lease

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

type countGrantKey struct{ id clientv3.LeaseID }

// CountGrant returns a context with which a KeepAlive of id, and so Context, has its first
// response at once if the lease's deadline is far enough off. That saves a round trip
// after a Grant. It shows nothing of whether renewals will get through.
func CountGrant(ctx context.Context, id clientv3.LeaseID) context.Context {
	return context.WithValue(ctx, countGrantKey{id}, true)
}

// offerGrant gives a new listener that first response, if ctx asks for it.
func (l *lease) offerGrant(ctx context.Context, ln *listener) {
	if l.firstWait != nil || ctx.Value(countGrantKey{l.id}) == nil {
		return
	}
	select {
	case ln.ch <- &clientv3.LeaseKeepAliveResponse{ID: l.id, TTL: int64(l.ttl / time.Second)}:
	default: // the program has set clientv3.LeaseResponseChSize to zero
	}
}
