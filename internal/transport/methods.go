package transport

import (
	"iter"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// routeOf returns what a unary request needs from its member.
func routeOf(method string, req any) balancer.Route {
	if method != compat.MethodRange && (method != compat.MethodTxn || !errclass.ReadOnly(method, req)) {
		return balancer.Route{Kind: kindOf(method, req)}
	}
	route := balancer.Route{Kind: balancer.Read, Serializable: true}
	for r := range rangesIn(req) {
		if r == nil || len(r.RangeEnd) > 0 {
			route.Kind = balancer.Scan
		}
		route.Serializable = route.Serializable && r.GetSerializable()
	}
	return route
}

// kindOf returns the kind of any request except a read of keys, which routeOf handles. req is
// nil for a stream. A unary method of etcd's that is not named here is a Read if it only reads,
// and otherwise a Write.
func kindOf(method string, req any) balancer.Kind {
	switch method {
	case compat.MethodPut:
		return balancer.Write
	case compat.MethodLeaseGrant:
		if grant, _ := req.(*pb.LeaseGrantRequest); grant != nil && grant.ID == 0 {
			return balancer.Grant
		}
		return balancer.Write
	case compat.MethodAuthenticate:
		return balancer.Login
	case compat.MethodMoveLeader:
		return balancer.MoveLeader
	case compat.MethodWatch:
		return balancer.Watch
	case compat.MethodLeaseKeepAlive:
		return balancer.KeepAlive
	case compat.MethodStatus, compat.MethodHash, compat.MethodHashKV, compat.MethodDefragment:
		return balancer.Plain // these are about the member itself
	}
	switch {
	case req == nil || !strings.HasPrefix(method, "/etcdserverpb."):
		return balancer.Plain
	case errclass.ReadOnly(method, req):
		return balancer.Read
	default:
		return balancer.Write
	}
}

// takesQuorum reports whether only a member that has a quorum can serve req.
func takesQuorum(route balancer.Route, req any) bool {
	switch req.(type) {
	case *pb.RangeRequest, *pb.TxnRequest, *pb.PutRequest, *pb.DeleteRangeRequest, *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest:
		return !route.Serializable
	default:
		return false
	}
}

// rangesIn yields a Range, or each operation of a Txn. It yields nil for an operation that is
// not a Range.
func rangesIn(req any) iter.Seq[*pb.RangeRequest] {
	return func(yield func(*pb.RangeRequest) bool) {
		txn, ok := req.(*pb.TxnRequest)
		if !ok {
			r, _ := req.(*pb.RangeRequest)
			yield(r)
			return
		}
		for _, ops := range [...][]*pb.RequestOp{txn.Success, txn.Failure} {
			for _, op := range ops {
				if !yield(op.GetRequestRange()) {
					return
				}
			}
		}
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
