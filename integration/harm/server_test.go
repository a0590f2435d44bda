package harm

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// idleFor is long enough for a few probes, and for a shortToken to expire before some.
const (
	idleFor    = 7 * time.Second
	shortToken = 3 * time.Second
)

// byChance matches what etcd logs on a busy machine, whatever the client.
var byChance = regexp.MustCompile(strings.Join([]string{
	`took too long|"msg":"trace|"msg":"request stats"|slow fdatasync|out-of-date read index`,
	`leader failed to send out heartbeat on time`,
	// A client closes its connection just as a reply is written.
	`transport is closing`,
	// A new member settles its versions, and tries again every 4 s if it was too early.
	`(cluster|storage|schema|for)[ -]version`,
}, "|"))

// alertingCodes are the failures that etcd's standard alert counts.
var alertingCodes = []codes.Code{
	codes.Unknown, codes.FailedPrecondition, codes.ResourceExhausted, codes.Internal,
	codes.Unavailable, codes.DataLoss, codes.DeadlineExceeded,
}

// A toll is what a member has had to do that an operator would notice.
type toll struct {
	log       string
	failures  float64
	proposals float64
}

func tollOn(t *testing.T, c *cluster.Fixture, m *cluster.Member) toll {
	t.Helper()
	log, err := m.Log()
	kit.Check(t, err)
	metrics, err := m.Metrics()
	kit.Check(t, err)
	now := toll{log: log, proposals: c.Metric(m, "etcd_server_proposals_committed_total")}
	for _, code := range alertingCodes {
		n, err := metrics.Sum("grpc_server_handled_total", "grpc_code", code.String())
		kit.Check(t, err)
		now.failures += n
	}
	return now
}

func (now toll) linesSince(before toll) []string {
	return slices.DeleteFunc(slices.Collect(strings.Lines(now.log[len(before.log):])), byChance.MatchString)
}

func TestAnIdleWatchLeavesNoTraceOnTheServer(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	const key = "app"
	password := func(_ *testing.T, c *cluster.Fixture) clientv3.Config {
		return c.AddUser("app", "password", key, cluster.Read)
	}
	passwordAndCertificate := func(t *testing.T, c *cluster.Fixture) clientv3.Config {
		cfg := password(t, c)
		presentAs(t, c, &cfg, "nobody")
		return cfg
	}
	for name, setup := range map[string]struct {
		cluster cluster.Config
		client  func(*testing.T, *cluster.Fixture) clientv3.Config
	}{
		"no auth":    {cluster.Config{}, func(_ *testing.T, c *cluster.Fixture) clientv3.Config { return c.ClientConfig() }},
		"a password": {cluster.Config{Auth: true}, password},
		"a certificate": {cluster.Config{Auth: true, ClientCertAuth: true}, func(t *testing.T, c *cluster.Fixture) clientv3.Config {
			cfg := password(t, c)
			cfg.Username, cfg.Password = "", ""
			presentAs(t, c, &cfg, "app")
			return cfg
		}},
		"a password, and a certificate that names no user": {cluster.Config{Auth: true, ClientCertAuth: true}, passwordAndCertificate},
		"a token that expires":                             {cluster.Config{Auth: true, JWT: true, TokenTTL: shortToken}, password},
		"a token that expires, and a certificate that names no user": {
			cluster.Config{Auth: true, ClientCertAuth: true, JWT: true, TokenTTL: shortToken}, passwordAndCertificate,
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
				c := cluster.Start(t, setup.cluster)
				m, cfg := c.Members[0], setup.client(t, c)
				before := tollOn(t, c, m)
				watch := kit.Watch(t, kind.Start(t, cfg), key)
				started := tollOn(t, c, m)
				time.Sleep(idleFor)

				after := tollOn(t, c, m)
				lines := after.linesSince(before)
				// Until the server's version is known, only a refusal can show that there is a certificate.
				if len(lines) == 1 && strings.Contains(lines[0], "cannot find a user") {
					lines = nil
				}
				if len(lines) > 0 {
					t.Errorf("etcd logged %d lines, first: %.400s", len(lines), lines[0])
				}
				if n := after.failures - before.failures; n > 0 {
					t.Errorf("%v requests failed in a way that etcd's standard alert counts", n)
				}
				// A token may be replaced as often as it expires.
				if n := after.proposals - started.proposals; n > 0 && setup.cluster.TokenTTL == 0 {
					t.Errorf("the idle client added %v entries to the raft log", n)
				}
				kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), key, "v")))
				kit.ExpectEvent(t, watch, "v")
			})
		})
	}
}

// Such a client, like a job from cron, is closed while its first probes are out.
func TestShortLivedClientsLeaveNoTraceOnTheServer(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		// A follower that lags refuses a new simple token, and logs that.
		c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady, Auth: true, JWT: true})
		cfg := c.AddUser("app", "password", "app", cluster.ReadWrite)
		c.DelayPeers(10 * time.Millisecond)
		before := make(map[*cluster.Member]toll)
		for _, m := range c.Members {
			before[m] = tollOn(t, c, m)
		}
		for range 10 {
			cli := kind.Start(t, cfg)
			kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "app", "v")))
			kit.Check(t, cli.Close())
		}
		for _, m := range c.Members {
			after := tollOn(t, c, m)
			if lines := after.linesSince(before[m]); len(lines) > 0 {
				t.Errorf("%v logged %d lines, first: %.400s", m, len(lines), lines[0])
			}
			if n := after.failures - before[m].failures; n > 0 {
				t.Errorf("%v failed %v requests in a way that etcd's standard alert counts", m, n)
			}
		}
	})
}

func TestAnIdleWatchLeavesNoTraceOnceARefreshedTokenHasExpired(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{Auth: true, JWT: true, TokenTTL: shortToken})
		m, cli := c.Members[0], kind.Start(t, c.ClientConfig())
		kit.Watch(t, cli, "key")
		// A change to auth has the next call log in again.
		kit.ConfinedUser(t, c.Cluster)
		kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "other", "v")))

		before := tollOn(t, c, m)
		time.Sleep(idleFor)
		if lines := tollOn(t, c, m).linesSince(before); len(lines) > 0 {
			t.Errorf("etcd logged %d lines, first: %.400s", len(lines), lines[0])
		}
	})
}
