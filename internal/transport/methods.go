package transport

import (
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// kindOf returns what a unary request needs from its member.
func kindOf(method string, req any) balancer.Kind {
	switch method {
	case compat.MethodRange:
		return balancer.Read
	case compat.MethodPut:
		return balancer.Write
	case compat.MethodTxn:
		if errclass.ReadOnly(method, req) {
			return balancer.Read
		}
		return balancer.Write
	case compat.MethodAuthenticate:
		return balancer.LightRead // a second token does no harm
	case compat.MethodStatus, compat.MethodHash, compat.MethodHashKV,
		compat.MethodDefragment, compat.MethodMoveLeader:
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
	case compat.MethodLeaseGrant, compat.MethodLeaseRevoke, compat.MethodAuthenticate:
		return true
	default:
		return errclass.ReadOnly(method, req)
	}
}
