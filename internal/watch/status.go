package watch

import (
	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
)

// versionTries bounds the attempts to learn a server's version, which behind a
// gateway reach any member.
const versionTries = 6

// learnVersion finds out whether f's progress replies can be trusted.
func (f *feed) learnVersion() {
	ctx := f.stream.Context()
	for range versionTries {
		if !retry.Sleep(ctx, reminderInterval) {
			return
		}
		var resp pb.StatusResponse
		err := f.stream.Call(ctx, compat.MethodStatus, new(pb.StatusRequest), &resp)
		// Only servers newer than the fix keep their status from a user.
		restricted := errclass.Of(err) == errclass.Denied || errclass.Of(err) == errclass.StaleToken
		if !restricted && resp.GetHeader().GetMemberId() != f.memberID {
			continue
		}
		if restricted || ordersProgress(resp.Version) {
			f.stream.Update(func() {
				f.session.trustProgress()
				f.group.handOver()
			})
		}
		return
	}
}

// ordersProgress reports whether a server of this version sends a progress
// reply only after the events that it covers.
func ordersProgress(server string) bool {
	v, err := semver.NewVersion(server)
	if err != nil {
		return false
	}
	fixed := semver.Version{Major: 3, Minor: 5, Patch: 8}
	if v.Major == 3 && v.Minor == 4 {
		fixed = semver.Version{Major: 3, Minor: 4, Patch: 25}
	}
	return !v.LessThan(fixed)
}
