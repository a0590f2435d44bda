package compat

import (
	"github.com/coreos/go-semver/semver"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// CheckVersion applies clientv3's rule for RejectOldCluster:
// a server may be one minor release
// behind the client.
func CheckVersion(server string) error {
	v, err := semver.NewVersion(server)
	if err != nil {
		return err
	}
	own := semver.New(version.Version)
	if v.LessThan(semver.Version{Major: own.Major, Minor: own.Minor - 1}) {
		return clientv3.ErrOldCluster
	}
	return nil
}
