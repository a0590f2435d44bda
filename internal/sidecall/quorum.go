package sidecall

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// readQuorum is the quorum read of probes and of Reading. It needs no permission, since
// a refusal proves as much as a result. But a refusal has no header, so a second request
// follows it. The header is nil if that is refused too.
func (q *inquiry) readQuorum(ctx context.Context) (*pb.ResponseHeader, stream.Reading, error) {
	header, err := q.readAsNobody(ctx)
	if !wasServed(err) {
		return nil, stream.Reading{}, err
	}
	reading := q.provenReading(header)
	if header.GetRevision() == 0 { // a refusal has no header, and a MemberList has no revision
		header, err = q.touchBackend(ctx)
		reading = q.readingOf(header)
		// The second request takes no quorum. Its revision is linearizable only if it reached
		// the member that has just proved one, since another may lag.
		reading.Linearizable = q.route.Only != nil && !q.route.Only.Gateway()
	}
	q.c.note(reading)
	return header, reading, err
}

// countKeys counts a range that is empty. If it sends a token that is refused, it has that replaced.
func (q *inquiry) countKeys(ctx context.Context, route balancer.Route) (*pb.ResponseHeader, error) {
	var resp pb.RangeResponse
	logins := q.c.cfg.Logins
	t := logins.Token()
	err := q.send(ctx, route, compat.MethodRange, errclass.ProbeRequest(), &resp)
	authWasTurnedOn := errclass.RefusedForAuth(err) && !t.IsSet()
	if needsToken := logins.NeedsLogin(err) || authWasTurnedOn; needsToken && !route.Anonymous {
		logins.Refresh(t)
	}
	return resp.Header, err
}

// listMembers needs no permission, but grpc-proxy answers it itself, with no header.
func (q *inquiry) listMembers(ctx context.Context, route balancer.Route) (*pb.ResponseHeader, error) {
	var resp pb.MemberListResponse
	err := q.send(ctx, route, compat.MethodMemberList, &pb.MemberListRequest{Linearizable: true}, &resp)
	return resp.Header, err
}

// listsWithQuorum reports whether conn's member is known to ask a quorum for a
// linearizable MemberList, which etcd 3.4 does not. conn may be nil.
func listsWithQuorum(conn *balancer.Conn) bool {
	return conn != nil && compat.AtLeast(conn.Version(), 3, 5, 0)
}

// touchBackend sends an empty Txn, which returns a revision. Like a read it needs the member's
// storage, so a member whose backend is locked does not pass for healthy.
func (q *inquiry) touchBackend(ctx context.Context) (*pb.ResponseHeader, error) {
	header, err := q.emptyTxn(ctx, q.route)
	if errclass.Of(err) == errclass.Denied || errclass.RefusedForAuth(err) {
		return nil, nil // Config.Token is stale, or a gateway forbids transactions
	}
	return header, err
}

// readTerm gets a header from a request that proves a quorum by itself, so that its
// term can be relied on. It sends the token.
func (q *inquiry) readTerm(ctx context.Context) (*pb.ResponseHeader, error) {
	// Start with a MemberList if the user is likely to be refused a Range. Two round trips in
	// place of one would halve the network delay that a lease can survive.
	if q.c.listsFirst.Load() {
		header, err := q.listMembers(ctx, q.route)
		if proved := header != nil && listsWithQuorum(q.conn); proved || noneWouldPass(ctx, err) {
			return header, err
		}
		q.c.listsFirst.Store(err != nil && !q.c.isRefusal(err)) // a failure may pass
		q.conn = nil
	}
	header, err := q.countKeys(ctx, q.route)
	if errclass.RefusedForAuth(err) {
		return q.readWithoutPermission(ctx)
	}
	return header, err
}

// readWithoutPermission gets a header after a Range was refused, on the same connection. It
// lists the members. On etcd 3.4 a MemberList takes no quorum, but the refused Range has just
// proved one, which is enough if the connection leads to a single member.
//
// If the list cannot be trusted, fails or has no header, it sends a Txn that holds only
// an empty Txn. That needs no permission and changes nothing, but etcd takes it for a write, so
// it is committed on every version and through any proxy.
func (q *inquiry) readWithoutPermission(ctx context.Context) (*pb.ResponseHeader, error) {
	route := balancer.Route{Only: q.conn, RequireLeader: true}
	oneMember := q.conn != nil && !q.conn.Gateway()
	if oneMember || listsWithQuorum(q.conn) {
		header, err := q.listMembers(ctx, route)
		q.c.listsFirst.Store(header != nil && listsWithQuorum(q.conn))
		if header != nil || noneWouldPass(ctx, err) {
			return header, err
		}
	}
	var resp pb.TxnResponse
	nested := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: new(pb.TxnRequest)}}
	err := q.send(ctx, route, compat.MethodTxn, &pb.TxnRequest{Success: []*pb.RequestOp{nested}}, &resp)
	return resp.Header, err
}

// noneWouldPass reports whether another kind of request would fare no better than the one that failed
// with err. Only etcd's own word shows that: a gateway may fail one method, with any code.
func noneWouldPass(ctx context.Context, err error) bool {
	if err == nil {
		return false
	}
	return ctx.Err() != nil || errclass.Of(err) == errclass.LeaderChange || errclass.Is(err, rpctypes.ErrTimeout)
}

// isRefusal reports whether err is about the request, and no login would mend it.
func (c *Caller) isRefusal(err error) bool {
	return stream.ActionFor(err, c.cfg.Logins.NeedsLogin(err)) == stream.Fatal
}

func (q *inquiry) readingOf(h *pb.ResponseHeader) stream.Reading {
	return stream.Reading{ID: h.GetClusterId(), Term: h.GetRaftTerm(), Revision: h.GetRevision(), ReadAt: q.began}
}

// provenReading is for a header from the very request that took the quorum.
func (q *inquiry) provenReading(h *pb.ResponseHeader) stream.Reading {
	reading := q.readingOf(h)
	reading.Linearizable, reading.ProvesTerm = true, true
	return reading
}
