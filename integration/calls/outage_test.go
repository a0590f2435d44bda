package calls

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestAMinorityServesSerializableReads(t *testing.T) {
	t.Parallel()
	for name, survivor := range map[string]func(*cluster.Fixture) *cluster.Member{
		"the leader is left": (*cluster.Fixture).Leader,
		"a follower is left": func(c *cluster.Fixture) *cluster.Member { return c.Followers()[0] },
	} {
		t.Run(name, func(t *testing.T) {
			c := start(t, cluster.Config{Size: 3})
			older, left := settled(t, c, c.ClientConfig()), survivor(c)
			for _, m := range c.Members {
				if m != left {
					m.Freeze()
				}
			}
			// Reads go on for longer than the member takes to miss its leader.
			for _, cli := range []*clientv3.Client{older, subject.Start(t, c.ClientConfig())} {
				kit.Eventually(t, func() error {
					for i := range batch {
						if _, err := get(clientv3.WithSerializable())(kit.Within(t, time.Second), cli); err != nil {
							return fmt.Errorf("after %d reads that worked: %w", i, err)
						}
						time.Sleep(100 * time.Millisecond)
					}
					return nil
				})
			}
		})
	}
}

// lostFor is how long a client waits for its own cluster before it follows another.
const lostFor = 30 * time.Second

func TestAClientFollowsTheOneMemberThatWasRestoredAsANewCluster(t *testing.T) {
	cluster.Long(t)
	c := start(t, cluster.Config{Size: 3})
	cli := settled(t, c, c.ClientConfig())
	watch := kit.Watch(t, cli, "watched")

	lost := time.Now()
	for _, m := range c.Members {
		m.Kill()
	}
	c.RestartAlone(c.Members[0])
	cluster.Eventually(t, lostFor+kit.Patience, func() error { return kit.ErrOf(put(kit.Within(t, time.Second), cli)) })
	if waited := time.Since(lost); waited < lostFor*9/10 {
		t.Errorf("the client wrote to another cluster only %v after it lost its own", waited)
	}
	if resp := kit.Receive(t, watch); !errors.Is(resp.Err(), etcdx.ErrClusterChanged) {
		t.Errorf("the watch gave %v", resp.Err())
	}
	kit.CheckWorks(t, cli)
}

func TestAClientThatFollowedAStrayGoesBackToItsFirstClusterOnATie(t *testing.T) {
	cluster.Long(t)
	c := start(t, cluster.Config{Size: 3})
	cfg, third := c.ClientConfig(), proxy.Start(t, c.Members[2].Proxy.Addr())
	cfg.Endpoints[2] = "http://" + third.Addr()
	cli := settled(t, c, cfg)
	kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "kept", "v")))
	c.Leader() // so that every member has the key

	for _, m := range c.Members {
		m.Kill()
	}
	c.RestartAlone(c.Members[0])
	cluster.Eventually(t, lostFor+kit.Patience, func() error { return kit.ErrOf(put(kit.Within(t, time.Second), cli)) })

	// The third member makes the quorum, out of the client's reach.
	third.Refuse()
	c.Restart(c.Members[1:]...)
	c.Leader()
	kit.Eventually(t, func() error {
		for range batch {
			resp, err := cli.Get(kit.Bounded(t), "kept")
			if err != nil {
				return err
			}
			if resp.Count == 0 {
				return errors.New("a Get missed the key")
			}
		}
		return nil
	})
}

// clientv3 repeats a Grant, which is how concurrency.NewSession outlasts an outage.
func TestWithNoQuorumACallWithNoDeadlineFailsUnlessClientv3RepeatsIt(t *testing.T) {
	cluster.Long(t)
	c := start(t, cluster.Config{Size: 3})
	cli, plain := settled(t, c, c.ClientConfig()), kit.Clientv3.Start(t, c.ClientConfig())
	c.Members[1].Kill()
	c.Members[2].Kill()
	kit.AwaitStates(t, cli, etcdx.MemberNoLeader, etcdx.MemberUnreachable, etcdx.MemberUnreachable)

	granted, plainGranted := make(chan error, 1), make(chan error, 1)
	go func() { granted <- kit.ErrOf(cli.Grant(t.Context(), 60)) }()
	go func() { plainGranted <- kit.ErrOf(plain.Grant(t.Context(), 60)) }()
	wrote, read := make(chan error, 1), make(chan error, 1)
	go func() { wrote <- kit.ErrOf(put(t.Context(), cli)) }()
	go func() { read <- kit.ErrOf(cli.Txn(t.Context()).Then(clientv3.OpGet("key")).Commit()) }()
	if err := kit.Receive(t, wrote); !etcdx.IsTransient(err) || etcdx.MaybeApplied(err) {
		t.Errorf("the Put returned %v, maybe applied: %t", err, etcdx.MaybeApplied(err))
	}
	select {
	case err := <-read:
		if !etcdx.IsTransient(err) {
			t.Errorf("the Txn returned %v", err)
		}
	case <-time.After(5 * time.Second):
		t.Error("the Txn is still waiting")
	}

	c.Restart(c.Members[1:]...)
	c.Leader()
	if ours, theirs := kit.Receive(t, granted), kit.Receive(t, plainGranted); ours != nil || theirs != nil {
		t.Errorf("the Grant returned %v, and clientv3's %v", ours, theirs)
	}
	resp, err := cli.Get(kit.Bounded(t), "key")
	if err != nil || resp.Count > 0 {
		t.Errorf("once the quorum was back, a Get of the key gave %v, %v", resp, err)
	}
}

// A follower forwards a Grant to the frozen leader, and etcd gives that 7 s.
func TestASessionStartsSoonAfterAFrozenLeaderIsReplaced(t *testing.T) {
	c := start(t, cluster.Config{Size: 3})
	cli := settled(t, c, c.ClientConfig())

	c.Leader().Freeze()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	started := make(chan error, 1)
	go func() {
		started <- together(2*len(c.Members), func(int) error {
			return kit.ErrOf(concurrency.NewSession(cli, concurrency.WithContext(ctx)))
		})
	}()
	c.Leader()
	select {
	case err := <-started:
		kit.Check(t, err)
	case <-time.After(4 * time.Second):
		t.Error("a session is still waiting, long after the election")
	}
}

func TestALearnerServesSerializableReadsWhileTheVotersAreSilent(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{})
		cli := kind.Start(t, kit.Through(c.ClientConfig(), c.Members[0], c.AddLearner()))
		kit.Eventually(t, func() error { return kit.ErrOf(put(kit.Bounded(t), cli)) })

		c.Members[0].Freeze()
		for _, read := range []call{get(clientv3.WithSerializable()), get(clientv3.WithSerializable(), clientv3.WithPrefix())} {
			for range 3 {
				kit.Eventually(t, func() error { return kit.ErrOf(read(kit.Within(t, 500*time.Millisecond), cli)) })
			}
		}
	})
}

func TestWithNoQuorumAFutureRevisionIsStillRefused(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{Size: 3})
		cli := kind.Start(t, c.ClientConfig())
		c.Members[1].Kill()
		c.Members[2].Kill()
		kit.Eventually(t, func() error {
			if c.Metric(c.Members[0], "etcd_server_has_leader") > 0 {
				return errors.New("the member still has a leader")
			}
			return nil
		})

		_, err := get(clientv3.WithSerializable(), clientv3.WithRev(1000))(kit.Within(t, 2*kit.Brief), cli)
		if !errors.Is(err, rpctypes.ErrFutureRev) {
			t.Errorf("got %v", err)
		}
	})
}
