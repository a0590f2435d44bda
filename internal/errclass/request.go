package errclass

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

// ReadOnly reports whether req, a request of this gRPC method, changes nothing.
// An unknown method counts as a write.
func ReadOnly(method string, req any) bool {
	switch method {
	case pb.KV_Range_FullMethodName,
		pb.KV_RangeStream_FullMethodName,
		pb.Watch_Watch_FullMethodName,
		pb.Lease_LeaseTimeToLive_FullMethodName,
		pb.Lease_LeaseLeases_FullMethodName,
		pb.Cluster_MemberList_FullMethodName,
		pb.Maintenance_Status_FullMethodName,
		pb.Maintenance_Hash_FullMethodName,
		pb.Maintenance_HashKV_FullMethodName,
		pb.Maintenance_Snapshot_FullMethodName,
		pb.Auth_AuthStatus_FullMethodName,
		pb.Auth_UserGet_FullMethodName,
		pb.Auth_UserList_FullMethodName,
		pb.Auth_RoleGet_FullMethodName,
		pb.Auth_RoleList_FullMethodName:
		return true
	case pb.KV_Txn_FullMethodName:
		txn, _ := req.(*pb.TxnRequest)
		return txn != nil && !txnWrites(txn)
	case pb.Maintenance_Alarm_FullMethodName:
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

// ProbeRequest returns the read with which etcdx checks for a quorum. It counts
// one key that is hardly ever there.
func ProbeRequest() *pb.RangeRequest { return &pb.RangeRequest{Key: []byte{0}, CountOnly: true} }

// IsProbe reports whether req is a health check, whose failure is its result.
func IsProbe(method string, req any) bool {
	r, ok := req.(*pb.RangeRequest)
	return method == healthpb.Health_Check_FullMethodName ||
		ok && r != nil && r.CountOnly && string(r.Key) == "\x00" && len(r.RangeEnd) == 0 && r.Revision == 0
}
