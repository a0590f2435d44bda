package compat

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

var client = semver.New(version.Version)

// CheckVersion applies clientv3's rule for RejectOldCluster: a server may be one
// minor release behind the client.
func CheckVersion(server string) error {
	parse := semver.NewVersion
	if client.Minor == 5 {
		parse = parseMajorMinor
	}
	v, err := parse(server)
	if err != nil {
		return err
	}
	if v.LessThan(semver.Version{Major: client.Major, Minor: client.Minor - 1}) {
		return clientv3.ErrOldCluster
	}
	return nil
}

// AtLeast reports whether a server's version is known, and is this one or a later one.
func AtLeast(server string, major, minor, patch int64) bool {
	v, err := semver.NewVersion(server)
	return err == nil && !v.LessThan(semver.Version{Major: major, Minor: minor, Patch: patch})
}

// Quota returns the database's quota in a status, or 0 if it has none. The field is new
// in 3.6, and 3.5's message keeps it only as unknown bytes, so this reads the wire form.
func Quota(status *pb.StatusResponse) int64 {
	const dbSizeQuota = 12
	wire, _ := proto.Marshal(protoadapt.MessageV2Of(status))
	for {
		field, _, length := protowire.ConsumeField(wire)
		if length < 0 {
			return 0
		}
		if field == dbSizeQuota {
			quota, _ := protowire.ConsumeVarint(wire[protowire.SizeTag(field):])
			return int64(quota)
		}
		wire = wire[length:]
	}
}

// parseMajorMinor reads a version as 3.5 does, to which text with no dot is 0.0.
func parseMajorMinor(text string) (*semver.Version, error) {
	parts := strings.Split(text, ".")
	if len(parts) < 2 {
		return new(semver.Version), nil
	}
	major, majorErr := strconv.Atoi(parts[0])
	minor, minorErr := strconv.Atoi(parts[1])
	return &semver.Version{Major: int64(major), Minor: int64(minor)}, cmp.Or(majorErr, minorErr)
}
