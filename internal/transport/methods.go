package transport

import (
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// kindOf returns what a request needs from its member. req is nil for a stream.
func kindOf(method string, req any) balancer.Kind {
	switch method {
	case compat.MethodRange:
		r, _ := req.(*pb.RangeRequest)
		return kindOfRange(r)
	case compat.MethodPut:
		return balancer.Write
	case compat.MethodTxn:
		if txn, _ := req.(*pb.TxnRequest); errclass.ReadOnly(method, req) {
			return kindOfReadOnlyTxn(txn)
		}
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

func kindOfRange(r *pb.RangeRequest) balancer.Kind {
	switch {
	case r == nil || len(r.RangeEnd) > 0:
		return balancer.Scan
	case r.Serializable:
		return balancer.LocalRead
	default:
		return balancer.Read
	}
}

func kindOfReadOnlyTxn(txn *pb.TxnRequest) balancer.Kind {
	kind := balancer.LocalRead
	for _, ops := range [...][]*pb.RequestOp{txn.Success, txn.Failure} {
		for _, op := range ops {
			switch kindOfRange(op.GetRequestRange()) {
			case balancer.Scan:
				return balancer.Scan
			case balancer.Read:
				kind = balancer.Read
			}
		}
	}
	return kind
}

// takesQuorum reports whether only a member that has a quorum can serve req.
func takesQuorum(kind balancer.Kind, req any) bool {
	switch r := req.(type) {
	case *pb.RangeRequest:
		return !r.Serializable
	case *pb.TxnRequest:
		return kind == balancer.Write || kind == balancer.Read
	case *pb.PutRequest, *pb.DeleteRangeRequest, *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest:
		return true
	default:
		return false
	}
}

// rangesIn returns the reads of a Range, or of a Txn at its top level.
func rangesIn(req any) (ranges []*pb.RangeRequest) {
	switch r := req.(type) {
	case *pb.RangeRequest:
		ranges = append(ranges, r)
	case *pb.TxnRequest:
		for _, op := range slices.Concat(r.Success, r.Failure) {
			if read := op.GetRequestRange(); read != nil {
				ranges = append(ranges, read)
			}
		}
	}
	return ranges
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
