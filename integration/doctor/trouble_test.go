package doctor

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// warned reports whether a warning about m holds words, and gives a fix.
func warned(report etcdx.Report, m *cluster.Member, words string) bool {
	return slices.ContainsFunc(report.Warnings, func(w etcdx.Warning) bool {
		return w.Endpoint == m.Endpoint() && strings.Contains(w.Cause, words) && w.Hint != ""
	})
}

func TestADatabaseNearItsQuotaDrawsAWarningThatItsFixClears(t *testing.T) {
	t.Parallel()
	const quota = 16 << 20
	c := cluster.Start(t, cluster.Config{Flags: []string{fmt.Sprint("--quota-backend-bytes=", quota), "--backend-batch-limit=1"}})
	m, admin := c.Members[0], c.Admin()
	var revision int64
	for statusOf(t, m).DbSize < quota*82/100 {
		resp, err := admin.Put(kit.Bounded(t), "key", strings.Repeat("x", 200<<10))
		kit.Check(t, err)
		revision = resp.Header.Revision
	}
	report, text := examine(t, at(m.Endpoint())...), run(t, nil, at(m.Endpoint())...)
	expect(t, report, healthy)
	ep := report.Endpoints[0]
	if ep.DBSize < quota*82/100 || ep.DBInUse < quota/2 || ep.DBInUse > ep.DBSize {
		t.Errorf("sizes: %+v", ep)
	}
	if !c.AtLeast(3, 6, 0) {
		if !ep.DBQuotaAssumed || ep.DBQuota != 2<<30 || !strings.Contains(text.stdout, "2.0GiB*") || !strings.Contains(text.stdout, "* assumed") {
			t.Errorf("got %+v and\n%s", ep, text.stdout)
		}
		return
	}
	expectWarnings(t, report, "% of its quota (16 MiB)")
	if ep.DBQuota != quota || ep.DBQuotaAssumed || text.code != 0 || !regexp.MustCompile(`yes +\S+MiB +\S+MiB +16.0MiB +\S+s\n`).MatchString(text.stdout) {
		t.Errorf("got %+v, and the exit code %d with\n%s", ep, text.code, text.stdout)
	}

	kit.Check(t, kit.ErrOf(admin.Compact(kit.Bounded(t), revision, clientv3.WithCompactPhysical())))
	kit.Check(t, kit.ErrOf(m.Client().Defragment(kit.Bounded(t), m.DirectEndpoint())))
	expectWarnings(t, examine(t, at(m.Endpoint())...))
}

func TestSlowQuorumReadsDrawAWarningAndChangeNoExitCode(t *testing.T) {
	t.Parallel()
	// With auth on, the read that is timed is one that etcd refuses.
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true, ElectionTimeout: cluster.Steady})
	leader := c.Leader()
	const delay = 150 * time.Millisecond
	c.DelayPeers(delay)
	report := examine(t, at(leader.Endpoint(), asRoot)...)
	expect(t, report, loggedIn)
	if took := report.Endpoints[0].QuorumRead; took < 2*delay || !warned(report, leader, slowRead) {
		t.Errorf("the read took %v, with warnings %q", took, report.Warnings)
	}
}

func TestAMemberThatIsFarBehindIsNamed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	leader, behind := c.Leader(), c.Followers()[0]
	behind.Isolate()
	var writers sync.WaitGroup
	for range 50 {
		writers.Go(func() {
			for range 22 {
				if _, err := leader.Client().Put(kit.Bounded(t), "key", ""); err != nil {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
	report := examine(t, at(memberURLs(leader, behind))...)
	if !warned(report, behind, "far behind") || warned(report, leader, "far behind") {
		t.Errorf("got %+v", report)
	}
}

func TestTheDoctorTakesClusterFromItsVariableAndNamesAnUnknownOne(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	out := run(t, []string{"ETCDCTL_CLUSTER=true", "ETCDCTL_PASSWD=hunter2"}, at(c.Members[0].DirectEndpoint())...)
	if out.code != 0 || !strings.Contains(out.stdout, "Healthy endpoints: 2 of 2.") || !strings.Contains(out.stdout, "warning: ETCDCTL_PASSWD is not a known variable") {
		t.Errorf("got %+v", out)
	}
}
