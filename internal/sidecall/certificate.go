package sidecall

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/errclass"
)

// A certificateCheck knows whether a client that has a password may read keys with no token.
//
// Workaround: etcd runs such a read as the user that the client certificate names, and logs
// a stack trace if there is none. The certificate may be a sidecar's, so only the refusal
// tells: "permission denied" with one, and "user name is empty" without.
type certificateCheck struct {
	harmless atomic.Bool // the latest answer has shown that such a read logs nothing
	tried    atomic.Bool // the one read that finds out is in flight, or has been answered
}

// readAsNobody proves a quorum with no token, which might be stale or hang. Unless a read
// of keys is known to be harmless it lists the members, and as a last resort sends the token.
func (q *inquiry) readAsNobody(ctx context.Context) (*pb.ResponseHeader, error) {
	logins, check, route := q.c.cfg.Logins, &q.c.certificate, q.route
	if !logins.HasPassword() {
		return q.countKeys(ctx, route)
	}
	// On etcd 3.4 a list proves nothing, but only the login in New waits for that one.
	mayList := listsWithQuorum(route.Only) || logins.AwaitsFirstLogin()
	if mayList && !check.harmless.Load() {
		header, err := q.listMembers(ctx, route)
		if errclass.Is(err, rpctypes.ErrUserEmpty) {
			check.harmless.Store(true)
		}
		if header != nil || errclass.RefusedForAuth(err) || isOutage(err) {
			return header, err
		}
	}
	if !check.harmless.Load() && check.tried.Swap(true) {
		route.Anonymous = false
		return q.countKeys(ctx, route)
	}
	header, err := q.countKeys(ctx, route)
	check.tried.Store(wasServed(err))
	if wasServed(err) {
		check.harmless.Store(!errclass.Is(err, rpctypes.ErrPermissionDenied))
	}
	return header, err
}
