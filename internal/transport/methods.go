package transport

import (
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
)

// kindOf returns what a unary request needs from its member.
func kindOf(method string, req any) balancer.Kind {
	switch method {
	case pb.KV_Range_FullMethodName:
		return balancer.Read
	case pb.KV_Put_FullMethodName:
		return balancer.Write
	case pb.KV_Txn_FullMethodName:
		if errclass.ReadOnly(method, req) {
			return balancer.Read
		}
		return balancer.Write
	case pb.Auth_Authenticate_FullMethodName:
		return balancer.LightRead // a second token does no harm
	case pb.Maintenance_Status_FullMethodName, pb.Maintenance_Hash_FullMethodName, pb.Maintenance_HashKV_FullMethodName,
		pb.Maintenance_Defragment_FullMethodName, pb.Maintenance_MoveLeader_FullMethodName:
		return balancer.Plain // these are about the member itself
	}
	switch {
	case errclass.ReadOnly(method, req):
		return balancer.LightRead
	case strings.HasPrefix(method, "/etcdserverpb."):
		return balancer.Write
	default:
		return balancer.Plain
	}
}

// takesQuorum reports whether only a member that has a quorum can serve req.
func takesQuorum(kind balancer.Kind, req any) bool {
	switch r := req.(type) {
	case *pb.RangeRequest:
		return !r.Serializable
	case *pb.TxnRequest, *pb.PutRequest, *pb.DeleteRangeRequest, *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest:
		return kind == balancer.Write
	default:
		return false
	}
}

// mayRepeat reports whether clientv3 is right to resend req blindly: it only
// reads, or a second attempt does no harm.
func mayRepeat(method string, req any) bool {
	switch method {
	case pb.Lease_LeaseGrant_FullMethodName, pb.Lease_LeaseRevoke_FullMethodName, pb.Auth_Authenticate_FullMethodName:
		return true
	default:
		return errclass.ReadOnly(method, req)
	}
}
