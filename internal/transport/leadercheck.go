package transport

import (
	"context"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
)

// QuorumRead makes one linearizable read on any good member, and returns its
// header. MemberList needs no permission, and does not wait for the backend.
func (c *Client) QuorumRead(ctx context.Context) (*pb.ResponseHeader, error) {
	const method = compat.MethodMemberList
	req := &pb.MemberListRequest{Linearizable: true}
	var resp pb.MemberListResponse
	call := balancer.NewInternalCall(ctx)
	err := c.invoke(call, balancer.Route{Kind: kindOf(method, req), RequireLeader: true}, method, req, &resp)
	conn := call.Conn()
	if conn == nil {
		return resp.Header, err
	}
	// A refusal has no header, and etcd 3.4 lists its members without asking a quorum.
	server := conn.Server.Load()
	if refusedForAuth(err) || err == nil && server != nil && strings.HasPrefix(server.Version, "3.4.") {
		p := &prober{c: c, conn: conn, route: balancer.Route{Only: conn, Anonymous: true, RequireLeader: true}}
		return p.readQuorum(ctx)
	}
	return resp.Header, err
}
