package sidecall

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// A certificateCheck knows whether a client that has a password may read keys with no token.
//
// Workaround: etcd runs such a read as the user that the client certificate names, and logs a
// stack trace if there is none. A sidecar may add the certificate, so the client's own settings
// do not show which will happen. Only etcd's refusal does: it is "permission denied" if there is
// a certificate, and "user name is empty" if there is none.
type certificateCheck struct {
	harmless atomic.Bool // the latest answer has shown that such a read logs nothing
	tried    atomic.Bool // the one read that finds out is in flight, or has been answered
}

// readAsNobody proves a quorum without the client's token, which might be stale or hang. It
// reads keys if that is known to log nothing on the server. Otherwise it lists the members. If a
// list cannot serve, it tries one read without the token to find out, and sends the token with
// later reads unless that one proved harmless.
func (q *inquiry) readAsNobody(ctx context.Context) (*pb.ResponseHeader, error) {
	logins, check, route := q.c.cfg.Logins, &q.c.certificate, q.route
	if !logins.HasPassword() {
		return q.countKeys(ctx, route)
	}
	// On etcd 3.4 a MemberList proves no quorum. It is accepted before the first login all the
	// same, if it requires a leader, because the version is unknown until then.
	mayList := listsWithQuorum(route.Only) || logins.AwaitsFirstLogin() && route.RequireLeader
	if mayList && !check.harmless.Load() {
		header, err := q.listMembers(ctx, route)
		if errclass.Is(err, rpctypes.ErrUserEmpty) {
			check.harmless.Store(true)
		}
		if header != nil || errclass.RefusedForAuth(err) || stream.MayPass(err) {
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
