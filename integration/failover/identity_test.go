package failover

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// A clientLog is what a client has logged at the level Info and above.
type clientLog struct{ *observer.ObservedLogs }

func recordLog(cfg *clientv3.Config) clientLog {
	core, logs := observer.New(zap.InfoLevel)
	cfg.Logger = zap.New(core)
	return clientLog{logs}
}

// naming returns the lines that hold each of these cluster IDs, in hex.
func (l clientLog) naming(ids ...uint64) (lines []string) {
	for _, entry := range l.All() {
		line := fmt.Sprint(entry.Message, " ", entry.ContextMap())
		if !slices.ContainsFunc(ids, func(id uint64) bool { return !strings.Contains(line, fmt.Sprintf("%x", id)) }) {
			lines = append(lines, line)
		}
	}
	return lines
}

// advanceIndex takes c's raft index well ahead of a new cluster's. A simple token
// that c issues after that hangs a call on such a cluster, instead of being refused.
func advanceIndex(t *testing.T, c *cluster.Fixture) {
	t.Helper()
	for range 100 {
		kit.Put(t, c, "filler", "")
	}
}

func awaitConnection(t *testing.T, m *cluster.Member, accepted int) {
	t.Helper()
	kit.Eventually(t, func() error {
		if m.Proxy.Stats().Accepted == accepted {
			return fmt.Errorf("the client has not connected to %v again", m)
		}
		return nil
	})
}

func TestAWipedMemberGetsNoWriteAndIsLoggedOnce(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		stray := c.Followers()[0]
		id := c.ClusterID(stray)
		cfg := c.ClientConfig()
		log := recordLog(&cfg)
		cli := subject.Start(t, cfg)
		kit.AwaitInUse(t, cli, c.Members)
		l := startLoad(t, cli, true)

		accepted := stray.Proxy.Stats().Accepted
		c.RestartAlone(stray)
		awaitConnection(t, stray, accepted)
		awaitAnswers(t, l, 50)
		accepted = stray.Proxy.Stats().Accepted
		stray.Proxy.Reset()
		awaitConnection(t, stray, accepted)
		awaitAnswers(t, l, 50)

		expectAppliedOnce(t, c, l.Stop(failoverGrace))
		resp, err := stray.Client().Get(kit.Bounded(t), "", clientv3.WithPrefix(), clientv3.WithCountOnly())
		if kit.Check(t, err); resp.Count > 0 {
			t.Errorf("%d writes went to the wiped member", resp.Count)
		}
		if lines := log.naming(id, resp.Header.ClusterId); len(lines) != 1 {
			t.Errorf("want one line of the log to name both clusters, got %q", lines)
		}
	})
}

func TestAWatchAndALeaseStayWithTheirClusterWhileItPauses(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		other := cluster.Start(t, cluster.Config{Auth: c.ClientConfig().Username != ""})
		cli := subject.Start(t, c.ClientConfig())
		watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)
		_, lease := kit.Hold(t.Context(), t, cli, 10)
		cli.SetEndpoints(c.Endpoints()[0], other.Endpoints()[0])

		c.Members[0].Freeze()
		time.Sleep(4 * time.Second) // the length of the pause, in which a renewal is due
		c.Members[0].Thaw()
		kit.Put(t, c, "key", "value")
		t.Run("lease", func(t *testing.T) { kit.ExpectRenewal(t, lease) })
		t.Run("watch", func(t *testing.T) { kit.ExpectEvent(t, watch, "value") })
	})
}

func TestATokenFromBeforeARestoreIsReplaced(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	for name, backUp := range map[string]func(*cluster.Fixture) (restore func()){
		"copied folder": func(c *cluster.Fixture) func() {
			path := c.CopyFolders()
			return func() { c.RestoreFolders(path) }
		},
		"snapshot": func(c *cluster.Fixture) func() {
			path := c.SaveSnapshot()
			return func() { c.RestoreSnapshot(path, 0) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			cluster.Long(t)
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Auth: true})
			grant, err := c.Admin().Grant(kit.Bounded(t), 20)
			kit.Check(t, err)
			restore := backUp(c)
			advanceIndex(t, c)
			caller, holder := subject.Start(t, c.ClientConfig()), subject.Start(t, c.ClientConfig())
			lease, err := holder.KeepAlive(t.Context(), grant.ID)
			kit.Check(t, err)
			kit.Next(t, lease)

			restore()
			id := c.ClusterID(c.Members[0])
			t.Run("lease", func(t *testing.T) { kit.ExpectRenewal(t, lease) })
			t.Run("calls", func(t *testing.T) { awaitSteadyCalls(t, caller, id) })
		})
	}
}

func TestAClientEndsUpWithTheMajorityOfItsEndpoints(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 2}, func(t *testing.T, c *cluster.Fixture) {
		cfg := c.ClientConfig()
		stray := cluster.Start(t, cluster.Config{Auth: cfg.Username != ""})
		advanceIndex(t, stray)
		cfg.Endpoints = append(stray.Endpoints(), cfg.Endpoints...)
		id, strayID := c.ClusterID(c.Members[0]), stray.ClusterID(stray.Members[0])

		t.Run("the stray answers first", func(t *testing.T) {
			kit.EachFront(c, func(p *proxy.Proxy) { p.Delay(100 * time.Millisecond) })
			defer kit.EachFront(c, func(p *proxy.Proxy) { p.Delay(0) })
			awaitSteadyCalls(t, subject.Start(t, cfg), id)
		})
		t.Run("the majority comes up later", func(t *testing.T) {
			kit.EachFront(c, (*proxy.Proxy).Refuse)
			cli := subject.Start(t, cfg)
			awaitSteadyCalls(t, cli, strayID)
			kit.EachFront(c, func(p *proxy.Proxy) { kit.Check(t, p.Accept()) })
			awaitSteadyCalls(t, cli, id)
		})
	})
}

func TestAClientFollowsSetEndpointsToAnotherCluster(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, old *cluster.Fixture) {
		cfg := old.ClientConfig()
		next := cluster.Start(t, cluster.Config{Auth: cfg.Username != ""})
		advanceIndex(t, old)
		cli := subject.Start(t, cfg)
		watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)

		cli.SetEndpoints(next.Endpoints()...)
		t.Run("calls", func(t *testing.T) { awaitSteadyCalls(t, cli, next.For(t).ClusterID(next.Members[0])) })
		old.Members[0].Kill()
		t.Run("watch", func(t *testing.T) {
			if err := kit.ExpectEnd(t, watch); etcdx.Classify(err).String() != "cluster_changed" {
				t.Errorf("the watch ended with %v, of the class %v", err, etcdx.Classify(err))
			}
		})
	})
}

func TestReplacingAMemberIsNoChangeOfCluster(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		m := c.Followers()[0]
		cfg := c.ClientConfig()
		log := recordLog(&cfg)
		cli, spread := kit.StartOn(t, c, m, cfg)
		watch, _ := kit.ConfirmedWatch(t.Context(), t, cli)
		first, lease := kit.Hold(t.Context(), t, cli, 10)
		spread()

		c.Replace(m)
		kit.AwaitInUse(t, cli, c.Members)
		// The watch and the lease must accept the new member too.
		for _, other := range c.Members {
			if other != m {
				other.Proxy.Refuse()
				other.Proxy.Reset()
			}
		}
		kit.Put(t, c, "key", "value")
		kit.ExpectEvent(t, watch, "value")
		for kit.ExpectRenewal(t, lease).MemberId != m.ID {
		}
		if lines := log.naming(first.ClusterId); len(lines) > 0 {
			t.Errorf("the client logged %q", lines)
		}
	})
}
