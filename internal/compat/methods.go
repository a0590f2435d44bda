package compat

// These are the full gRPC names of etcd's methods, which have no constants before 3.7.
const (
	MethodRange       = "/etcdserverpb.KV/Range"
	MethodRangeStream = "/etcdserverpb.KV/RangeStream"
	MethodPut         = "/etcdserverpb.KV/Put"
	MethodTxn         = "/etcdserverpb.KV/Txn"

	MethodWatch = "/etcdserverpb.Watch/Watch"

	MethodLeaseGrant      = "/etcdserverpb.Lease/LeaseGrant"
	MethodLeaseRevoke     = "/etcdserverpb.Lease/LeaseRevoke"
	MethodLeaseKeepAlive  = "/etcdserverpb.Lease/LeaseKeepAlive"
	MethodLeaseTimeToLive = "/etcdserverpb.Lease/LeaseTimeToLive"
	MethodLeaseLeases     = "/etcdserverpb.Lease/LeaseLeases"

	MethodMemberList    = "/etcdserverpb.Cluster/MemberList"
	MethodMemberPromote = "/etcdserverpb.Cluster/MemberPromote"

	MethodAlarm      = "/etcdserverpb.Maintenance/Alarm"
	MethodStatus     = "/etcdserverpb.Maintenance/Status"
	MethodDefragment = "/etcdserverpb.Maintenance/Defragment"
	MethodHash       = "/etcdserverpb.Maintenance/Hash"
	MethodHashKV     = "/etcdserverpb.Maintenance/HashKV"
	MethodSnapshot   = "/etcdserverpb.Maintenance/Snapshot"
	MethodMoveLeader = "/etcdserverpb.Maintenance/MoveLeader"

	MethodAuthenticate = "/etcdserverpb.Auth/Authenticate"
	MethodAuthStatus   = "/etcdserverpb.Auth/AuthStatus"
	MethodUserGet      = "/etcdserverpb.Auth/UserGet"
	MethodUserList     = "/etcdserverpb.Auth/UserList"
	MethodRoleGet      = "/etcdserverpb.Auth/RoleGet"
	MethodRoleList     = "/etcdserverpb.Auth/RoleList"
)
