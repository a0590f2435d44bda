package etcdx_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// checkWarnings checks that the report is healthy, and that each warning, as
// "endpoint: cause", has a hint and holds its part of want.
func checkWarnings(t *testing.T, report etcdx.Report, want ...string) {
	t.Helper()
	if !report.Healthy || !slices.EqualFunc(report.Warnings, want, func(w etcdx.Warning, part string) bool {
		return w.Hint != "" && strings.Contains(w.Endpoint+": "+w.Cause, part)
	}) {
		t.Errorf("healthy %v with warnings %q, want %q", report.Healthy, report.Warnings, want)
	}
}

// sizedStatus sets the quota on the wire, since clientv3 3.5 has no field for it.
func sizedStatus(t *testing.T, member uint64, size, quota int64) *pb.StatusResponse {
	status := new(pb.StatusResponse)
	wire := protowire.AppendVarint(protowire.AppendTag(nil, 12, protowire.VarintType), uint64(quota))
	etcdtest.Check(t, proto.Unmarshal(wire, protoadapt.MessageV2Of(status)))
	status.Header, status.Leader, status.DbSize = &pb.ResponseHeader{MemberId: member}, member, size
	return status
}

func TestDiagnoseWarnsOfADatabaseAbove80PercentOfItsQuota(t *testing.T) {
	const mib, gib = 1 << 20, 1 << 30
	for name, tt := range map[string]struct {
		member                 uint64
		size, given, wantQuota int64
		warnings               []string
	}{
		"at 80%":                {1, 80 * mib, 100 * mib, 100 * mib, nil},
		"just above":            {1, 80*mib + 1, 100 * mib, 100 * mib, []string{"pod: the database is at 80% of its quota (100 MiB)"}},
		"a raised quota":        {1, 3 * gib, 8 * gib, 8 * gib, nil},
		"no quota given, small": {1, gib, 0, 2 * gib, nil},
		"no quota given, large": {1, 1900 * mib, 0, 2 * gib, []string{"93% of etcd's default quota, which is assumed"}},
		"the quota turned off":  {1, 3 * gib, -1, 0, nil},
		"kine":                  {0, 3 * gib, 0, 0, nil},
	} {
		t.Run(name, func(t *testing.T) {
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				members := map[string]*fakeMember{"pod": {status: sizedStatus(t, tt.member, tt.size, tt.given)}}
				report := etcdx.Diagnose(t.Context(), fakeClusterConfig(t, members, "pod"))
				checkWarnings(t, report, tt.warnings...)
				if ep := report.Endpoints[0]; ep.DBQuota != tt.wantQuota || ep.DBQuotaAssumed != (tt.wantQuota == 2*gib) {
					t.Errorf("quota %d, assumed %v", ep.DBQuota, ep.DBQuotaAssumed)
				}
			})
		})
	}
}

// slowReader takes these times for its reads, and the last for any further ones.
func slowReader(times ...time.Duration) *fakeMember {
	return &fakeMember{refuse: func(ctx context.Context, method string) error {
		if method != "Range" {
			return nil
		}
		wait := time.After(times[0])
		times = times[min(1, len(times)-1):]
		select {
		case <-wait:
		case <-ctx.Done():
		}
		return ctx.Err()
	}}
}

func TestDiagnoseWarnsOfQuorumReadsThatStaySlow(t *testing.T) {
	const ms = time.Millisecond
	for name, tt := range map[string]struct {
		times    []time.Duration
		want     time.Duration
		warnings []string
	}{
		"quick":                   {[]time.Duration{200 * ms, ms}, 200 * ms, nil},
		"two hiccups":             {[]time.Duration{time.Second, time.Second, ms}, ms, nil},
		"slow":                    {[]time.Duration{600 * ms, 500 * ms, 700 * ms, ms}, 500 * ms, []string{"pod: a quorum read is slow: it took 500 ms"}},
		"too slow to be repeated": {[]time.Duration{3 * time.Second}, 3 * time.Second, []string{"it took 3000 ms"}},
	} {
		t.Run(name, func(t *testing.T) {
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				cfg := fakeClusterConfig(t, map[string]*fakeMember{"pod": slowReader(tt.times...)}, "pod")
				cfg.Username, cfg.Password = "app", "hunter2" // the repeats must leave the login its time
				report := etcdx.Diagnose(t.Context(), cfg)
				checkWarnings(t, report, tt.warnings...)
				if got := report.Endpoints[0].QuorumRead; got != tt.want {
					t.Errorf("got %v, want %v", got, tt.want)
				}
			})
		})
	}
}

func TestDiagnoseWarnsOfAMemberThatIsFarBehindItsOwnCluster(t *testing.T) {
	const slow = "b: a quorum read is slow"
	for name, tt := range map[string]struct {
		cluster, applied uint64
		read             time.Duration
		warnings         []string
	}{
		"far behind":         {1, 3999, time.Second, []string{slow, "b: the member is far behind: it has yet to apply 1001 entries"}},
		"a little behind":    {1, 4000, time.Second, []string{slow}},
		"only asked earlier": {1, 10, time.Millisecond, nil},
		"in another cluster": {2, 10, time.Second, []string{slow, "different clusters"}},
	} {
		t.Run(name, func(t *testing.T) {
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				at := func(cluster, index uint64) *pb.StatusResponse {
					return &pb.StatusResponse{Header: &pb.ResponseHeader{ClusterId: cluster, MemberId: 1}, Leader: 1, RaftIndex: index, RaftAppliedIndex: index}
				}
				b := slowReader(tt.read)
				b.status = at(tt.cluster, tt.applied)
				members := map[string]*fakeMember{"a": {status: at(1, 5000)}, "b": b}
				checkWarnings(t, etcdx.Diagnose(t.Context(), fakeClusterConfig(t, members, "a", "b")), tt.warnings...)
			})
		})
	}
}
