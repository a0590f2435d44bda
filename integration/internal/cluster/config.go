package cluster

import (
	"cmp"
	"os"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/testbed"
)

// Config describes a cluster. The zero value is one member, with neither TLS nor auth.
type Config = testbed.Config

// The login that EnableAuth creates.
const (
	RootUser     = testbed.RootUser
	RootPassword = testbed.RootPassword
)

// Permissions for AddUser.
const (
	Read      = clientv3.PermissionType(clientv3.PermRead)
	Write     = clientv3.PermissionType(clientv3.PermWrite)
	ReadWrite = clientv3.PermissionType(clientv3.PermReadWrite)
)

// Steady is an ElectionTimeout for a test that counts on the leader staying who it is.
// A busy machine can hold up heartbeats for longer than the default allows.
const Steady = 5 * time.Second

// ElectionTimeout returns that of a cluster whose Config has none: the duration in
// ETCDX_TEST_ELECTION_TIMEOUT, or etcd's default.
func ElectionTimeout() time.Duration {
	timeout, err := time.ParseDuration(cmp.Or(os.Getenv("ETCDX_TEST_ELECTION_TIMEOUT"), "1s"))
	if err != nil {
		panic("ETCDX_TEST_ELECTION_TIMEOUT: " + err.Error())
	}
	return timeout
}

// ThroughGRPCProxy reports whether ETCD_GRPC_PROXY asks every cluster to put a
// grpc-proxy behind Endpoints and ClientConfig.
func ThroughGRPCProxy() bool {
	on, _ := strconv.ParseBool(os.Getenv("ETCD_GRPC_PROXY"))
	return on
}

// BuiltIn reports whether the members run the release that matches clientv3, and not ETCD_BIN.
func BuiltIn() bool { return os.Getenv("ETCD_BIN") == "" }
