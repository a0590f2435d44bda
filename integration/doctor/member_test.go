package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/internal/compat"
)

const asRoot = "--user=" + cluster.RootUser + ":" + cluster.RootPassword

var loggedIn = finding{marks: "++-+++"}

func memberURLs(members ...*cluster.Member) string {
	var urls []string
	for _, m := range members {
		urls = append(urls, m.Endpoint())
	}
	return strings.Join(urls, ",")
}

func statusOf(t *testing.T, m *cluster.Member) *pb.StatusResponse {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	resp, err := pb.NewMaintenanceClient(m.Client().ActiveConnection()).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		t.Fatal(err)
	}
	return resp
}

func TestHealthyMembersAreDescribedAndLeftAsTheyWere(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
	before := statusOf(t, c.Leader()).Header

	expect(t, examine(t, reach(c)...), healthy)
	report := examine(t, at(memberURLs(c.Members...), "--cluster")...)
	expect(t, report, healthy, healthy, healthy)
	expectWarnings(t, report)
	for i, m := range c.Members {
		ep := report.Endpoints[i]
		if ep.MemberID != fmt.Sprintf("%x", m.ID) || ep.ClusterID != fmt.Sprintf("%x", before.ClusterId) ||
			ep.Version != c.Version.String() || ep.RoundTrip <= 0 {
			t.Errorf("%v: %+v", m, ep)
		}
		if ep.LeaderID != fmt.Sprintf("%x", c.Leader().ID) || ep.QuorumRead <= 0 || ep.DBInUse <= 0 || ep.AppliedIndex == 0 {
			t.Errorf("%v: %+v", m, ep)
		}
	}
	if after := statusOf(t, c.Leader()).Header; after.Revision != before.Revision {
		t.Errorf("the revision went from %d to %d", before.Revision, after.Revision)
	}

	t.Run("only --cluster goes beyond the endpoints given", func(t *testing.T) {
		first, others := c.Members[0], c.Members[1:]
		args := at(first.DirectEndpoint())
		accepted := first.Proxy.Stats().Accepted
		if report := examine(t, args...); len(report.Endpoints) != 1 || first.Proxy.Stats().Accepted != accepted {
			t.Errorf("an advertised URL was dialed: %+v", report)
		}

		report := examine(t, at(first.DirectEndpoint()+","+kit.HostPort(others[0].Endpoint())+","+others[1].Endpoint(), "--cluster")...)
		expect(t, report, healthy, healthy, healthy, healthy)
		expectWarnings(t, report,
			first.Endpoint()+": member "+first.Name+" advertises this URL",
			first.DirectEndpoint()+": no member advertises this endpoint")
	})
}

func TestClusterFindsAnAdvertisedURLThatIsDead(t *testing.T) {
	t.Parallel()
	dead := "http://" + proxy.ClosedPort(t)
	c := cluster.Start(t, cluster.Config{AdvertiseClientURL: dead})
	report := examine(t, endpoints(c.Endpoints()...), "--cluster", briefly)
	expect(t, report, healthy, finding{"+!----", "connection refused"})
	expectWarnings(t, report, dead+": member", "no member advertises")

	report = examine(t, endpoints(dead), "--cluster", "--dial-timeout=200ms")
	expectWarnings(t, report, "the members could not be listed (no connection)")
}

func TestAFrozenOrLeaderlessMemberIsToldFromTheRest(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true})
	leader, followers := c.Leader(), c.Followers()

	followers[0].Freeze()
	silent := finding{"+!----", "no answer to the connection attempt"}
	expect(t, examine(t, endpoints(memberURLs(followers[0], leader)), "--cluster", asRoot, briefly), silent, loggedIn, loggedIn)

	followers[1].Kill()
	cluster.Eventually(t, 30*time.Second, func() error {
		if c.Metric(leader, "etcd_server_has_leader") != 0 {
			return fmt.Errorf("%v still has a leader", leader)
		}
		return nil
	})
	expect(t, examine(t, at(leader.Endpoint(), asRoot)...), finding{"++-+!-", "the member has no leader"})
	if c.GRPCProxy != nil {
		// grpc-proxy may pass a request to any of the three.
		if report := examine(t, endpoints(c.Endpoints()...), asRoot, "--command-timeout=1s"); report.Healthy {
			t.Errorf("through grpc-proxy: %+v", report)
		}
	}
}

func TestClusterListsTheMembersWithoutAQuorum(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 2})
	c.Members[1].Kill()
	if report := examine(t, at(c.Members[0].Endpoint(), "--cluster", briefly)...); len(report.Endpoints) != 2 {
		t.Errorf("got %+v", report)
	}
}

func TestALearnerDrawsAWarning(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	learner := c.AddLearner()
	list := c.Endpoints()[0] + "," + learner.Endpoint()
	warning := learner.Endpoint() + ": the member is a learner"

	report := examine(t, at(list)...)
	expect(t, report, healthy, healthy)
	expectWarnings(t, report, warning)

	report = examine(t, at(learner.Endpoint(), "--cluster", "--command-timeout=2s")...)
	if report.Healthy {
		t.Error("--cluster passed without a list of members")
	}
	expectWarnings(t, report, warning, "could not be listed")

	c.EnableAuth()
	report = examine(t, at(list, asRoot)...)
	expect(t, report, loggedIn, healthy)
	expectWarnings(t, report, warning)
}

func TestEndpointsOfTwoClustersDrawAWarning(t *testing.T) {
	t.Parallel()
	a, b := cluster.Start(t, cluster.Config{}), cluster.Start(t, cluster.Config{})
	report := examine(t, at(a.Endpoints()[0]+","+b.Endpoints()[0])...)
	expect(t, report, healthy, healthy)
	expectWarnings(t, report, fmt.Sprintf("different clusters: %x at %s; %x at %s",
		statusOf(t, a.Members[0]).Header.ClusterId, a.Endpoints()[0], statusOf(t, b.Members[0]).Header.ClusterId, b.Endpoints()[0]))
}

func TestAMemberThatRestartedAsItsOwnClusterIsNamed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	leader, followers := c.Leader(), c.Followers()
	stray := followers[0]
	c.RestartAlone(stray)
	expectWarnings(t, examine(t, at(memberURLs(stray, leader, followers[1]))...), "different clusters",
		fmt.Sprintf("%s: the member is a stray: it belongs to cluster %x, and the majority to cluster %x",
			stray.Endpoint(), c.ClusterID(stray), c.ClusterID(leader)))
}

func TestLoginsAreJudgedAsEtcdJudgesThem(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	expect(t, examine(t, reach(c, asRoot)...), finding{"++-++-", "auth is off"})

	c.EnableAuth()
	cfg := c.AddUser("app", "hunter2", "app/", cluster.Read)
	report := examine(t, reach(c, "--user", "app", "--password", "hunter2")...)
	expect(t, report, loggedIn) // although it may not read the key that is asked for
	expectWarnings(t, report)
	if report.Endpoints[0].MemberID == "" {
		t.Errorf("the member is not named: %+v", report)
	}
	expect(t, examine(t, reach(c, "--user=root:hunter2")...), finding{"++-++!", "refused the user name or password"})
	expect(t, examine(t, reach(c, asRoot, "--password=hunter2")...), finding{"++-++!", "give the password only once"})
	expect(t, examine(t, reach(c)...), finding{"++-++!", "auth is on, and the client has no login"})

	if _, err := c.Admin().UserAddWithOptions(t.Context(), "cert-only", "", &clientv3.UserAddOptions{NoPassword: true}); err != nil {
		t.Fatal(err)
	}
	if c.AtLeast(3, 5, 0) {
		expect(t, examine(t, reach(c, "--user=cert-only:hunter2")...), finding{"++-++!", "the user has no password in etcd"})
	}

	login, err := c.Admin().Authenticate(t.Context(), cfg.Username, cfg.Password)
	if err != nil {
		t.Fatal(err)
	}
	cfg.Username, cfg.Password = "", ""
	compat.SetToken(&cfg, login.Token)
	expect(t, etcdx.Diagnose(t.Context(), cfg), loggedIn)
	compat.SetToken(&cfg, "forged.1")
	expect(t, etcdx.Diagnose(t.Context(), cfg), finding{"++-++!", "refused the token"})
}

func TestACertificateIsALoginToo(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true, Auth: true})
	// grpc-proxy does not pass a certificate's name on, so this goes around it.
	expect(t, examine(t, slices.Concat(at(c.Members[0].Endpoint(), "--cacert", c.CAFile), identity(c.ClientFiles))...), healthyTLS)
}

func TestAnAlarmMakesAnEndpointUnhealthy(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	m := c.Members[0]
	for _, alarm := range []pb.AlarmType{pb.AlarmType_NOSPACE, pb.AlarmType_CORRUPT} {
		raise := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID, Alarm: alarm}
		if _, err := pb.NewMaintenanceClient(m.Client().ActiveConnection()).Alarm(t.Context(), raise); err != nil {
			t.Fatal(err)
		}
		report := examine(t, reach(c, asRoot)...)
		expect(t, report, finding{"++-!++", "raised an alarm: " + alarm.String()})
		if got := report.Endpoints[0].Alarms; !slices.Equal(got, []string{alarm.String()}) {
			t.Errorf("alarms: %q, want %v", got, alarm)
		}
		if _, err := m.Client().AlarmDisarm(t.Context(), &clientv3.AlarmMember{MemberID: m.ID, Alarm: alarm}); err != nil {
			t.Fatal(err)
		}
	}
	expect(t, examine(t, reach(c, asRoot)...), loggedIn)
}
