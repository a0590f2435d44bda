package errclass

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx/internal/compat"
)

// ReadOnly reports whether req, a request of this gRPC method, changes nothing.
// An unknown method counts as a write.
func ReadOnly(method string, req any) bool {
	switch method {
	case compat.MethodRange,
		compat.MethodRangeStream,
		compat.MethodWatch,
		compat.MethodLeaseTimeToLive,
		compat.MethodLeaseLeases,
		compat.MethodMemberList,
		compat.MethodStatus,
		compat.MethodHash,
		compat.MethodHashKV,
		compat.MethodSnapshot,
		compat.MethodAuthStatus,
		compat.MethodUserGet,
		compat.MethodUserList,
		compat.MethodRoleGet,
		compat.MethodRoleList:
		return true
	case compat.MethodTxn:
		txn, _ := req.(*pb.TxnRequest)
		return txn != nil && !txnWrites(txn)
	case compat.MethodAlarm:
		alarm, _ := req.(*pb.AlarmRequest)
		return alarm != nil && alarm.Action == pb.AlarmRequest_GET
	default:
		return false
	}
}

func txnWrites(txn *pb.TxnRequest) bool {
	return slices.ContainsFunc(txn.Success, opWrites) || slices.ContainsFunc(txn.Failure, opWrites)
}

func opWrites(op *pb.RequestOp) bool {
	if txn := op.GetRequestTxn(); txn != nil {
		return txnWrites(txn)
	}
	return op.GetRequestRange() == nil
}

// The probe counts a range that normally holds no key. It is a range because grpc-proxy's
// leasing answers a single key from its cache, and a printable folder because kine needs one.
const probeKey, probeEnd = "etcdx-probe/", "etcdx-probe0"

// ProbeRequest returns the read with which etcdx checks for a quorum.
func ProbeRequest() *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(probeKey), RangeEnd: []byte(probeEnd), CountOnly: true}
}

// IsProbe reports whether req is a health check, whose failure is its result.
func IsProbe(method string, req any) bool {
	r, _ := req.(*pb.RangeRequest)
	isRead := r.GetCountOnly() && string(r.GetKey()) == probeKey && string(r.GetRangeEnd()) == probeEnd
	return isRead || method == healthpb.Health_Check_FullMethodName
}
