package transport

import (
	"context"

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
	err := c.invoke(balancer.NewInternalCall(ctx), balancer.Route{Kind: kindOf(method, req), RequireLeader: true}, method, req, &resp)
	return resp.Header, err
}
