package transport

import (
	"context"
	"fmt"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// QuorumRead makes one quorum read now, on any good member. The error matches
// stream.ErrReadRefused if another attempt would fail in the same way.
//
// A lease's deadline rests on the reading's term, so the header must come from the
// very member that proved the quorum. A refusal proves a quorum but has no header,
// and behind a proxy the next request may reach a deposed leader, which answers an
// empty Txn in its old term. So each of these steps proves the quorum itself:
//
//  1. A linearizable Range. With auth on, most users are refused it.
//  2. A linearizable MemberList, which any user may make. etcd 3.4 answers it
//     without a quorum. There it counts only because step 1 has just been refused
//     on the same connection, provided that this leads to one member.
//  3. A Txn that holds only an empty Txn. It needs no permission and changes
//     nothing, but etcd takes it for a write, so it is committed on every version
//     and through any proxy. It costs a raft entry, and is for when step 2 cannot
//     be trusted, is forbidden, or has no header, as from grpc-proxy.
func (c *Client) QuorumRead(ctx context.Context) (stream.Cluster, error) {
	sent := time.Now()
	route := balancer.Route{Kind: balancer.LightRead, RequireLeader: true}
	a := c.ask(ctx, route, compat.MethodRange, errclass.ProbeRequest(), new(pb.RangeResponse))
	if refusedForAuth(a.err) {
		a = c.readWithoutPermission(ctx, a.conn)
	}
	switch {
	case a.action == stream.Fatal && errclass.Of(a.err) != errclass.ClusterChanged:
		return stream.Cluster{}, fmt.Errorf("%w: %w", stream.ErrReadRefused, a.err)
	case a.err != nil:
		return stream.Cluster{}, a.err
	}
	h := a.header
	reading := stream.Cluster{ID: h.GetClusterId(), Term: h.GetRaftTerm(), Revision: h.GetRevision(), ReadAt: sent, Linearizable: true}
	if reading.Revision > 0 && reading.ID == c.pool.Cluster() { // MemberList gives no revision
		c.noteReading(reading)
	}
	return reading, nil
}

// readWithoutPermission is steps 2 and 3. conn is where step 1 was refused, or nil
// if that is not known.
func (c *Client) readWithoutPermission(ctx context.Context, conn *balancer.Conn) answer {
	route := balancer.Route{Only: conn, RequireLeader: true}
	if memberListProvesQuorum(conn) {
		a := c.ask(ctx, route, compat.MethodMemberList, &pb.MemberListRequest{Linearizable: true}, new(pb.MemberListResponse))
		mayWorkLater := a.err != nil && a.action != stream.Fatal
		if a.header != nil || mayWorkLater {
			return a
		}
	}
	nested := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: new(pb.TxnRequest)}}
	return c.ask(ctx, route, compat.MethodTxn, &pb.TxnRequest{Success: []*pb.RequestOp{nested}}, new(pb.TxnResponse))
}

func memberListProvesQuorum(conn *balancer.Conn) bool {
	if conn == nil {
		return false
	}
	if !conn.Gateway() {
		return true
	}
	server := conn.Server.Load()
	return server != nil && server.Version != "" && !strings.HasPrefix(server.Version, "3.4.")
}

// An answer is the result of one request of a quorum read.
type answer struct {
	header *pb.ResponseHeader
	conn   *balancer.Conn // nil if it is not known
	err    error
	action stream.Action // for err
}

type response interface{ GetHeader() *pb.ResponseHeader }

// ask makes a unary call as a stream, which is the same on the wire, so that a
// program's limiter on unary calls cannot hold up what a lease depends on.
func (c *Client) ask(ctx context.Context, route balancer.Route, method string, req any, resp response) answer {
	if !c.balanced {
		ctx = clientv3.WithRequireLeader(ctx) // there is no picker to add it
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	a := &attempt{c: c, req: stream.Request{Method: method, MaxBackoff: maxLoginBackoff}, route: route, internal: true}
	var err error
	if c.cli.Load().Password != "" && c.cfg.Password == "" {
		err = c.invoke(ctx, route, method, req, resp) // a plain clientv3 client logs in for each stream
	} else {
		err = a.exchangeOne(ctx, req, resp)
	}
	if err != nil {
		action := stream.ActionFor(err, a.NeedsLogin(err))
		a.Failed(action) // which has the next request log in, if the token is stale
		return answer{conn: a.conn(), err: err, action: action}
	}
	return answer{conn: a.conn(), header: resp.GetHeader()}
}

func (a *attempt) exchangeOne(ctx context.Context, req, resp any) error {
	s, err := a.Open(ctx)
	if err != nil {
		return err
	}
	// RecvMsg gives the reason if either of these fails.
	_ = s.SendMsg(req)
	_ = s.CloseSend()
	if err := s.RecvMsg(resp); err != nil {
		return err
	}
	_ = s.RecvMsg(new(pb.ResponseHeader)) // io.EOF, without which the call counts as canceled
	return nil
}
