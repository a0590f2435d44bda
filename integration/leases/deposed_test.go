package leases

import (
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/gateway"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/recipe"
)

const (
	// deposedTTL outlasts an election at a timeout of 5 s.
	deposedTTL = 15
	// lateWake is when a deposed leader wakes: just before the holder would give up.
	lateWake = 13 * time.Second
)

// A coup is a leader that is deposed while it is paused, and never hears of it.
type coup struct {
	leader, witness *cluster.Member
	began           time.Time
}

func planCoup(c *cluster.Fixture) *coup { return &coup{leader: c.Leader(), witness: c.Followers()[0]} }

func (p *coup) begin() {
	p.leader.Freeze()
	p.leader.Isolate()
	p.began = time.Now()
}

func (p *coup) wakeAt(d time.Duration) {
	time.Sleep(time.Until(p.began.Add(d)))
	p.leader.Thaw()
}

// attach puts a key on the lease, and returns a watch that sees it go.
func (p *coup) attach(t *testing.T, id clientv3.LeaseID) clientv3.WatchChan {
	t.Helper()
	key := "mine/" + kit.Unique()
	kit.Check(t, kit.ErrOf(p.witness.Client().Put(kit.Bounded(t), key, "", clientv3.WithLease(id))))
	return kit.Watch(t, p.witness.Client(), key, clientv3.WithFilterPut())
}

func expectClosedFirst(t *testing.T, h held, freed clientv3.WatchChan) {
	t.Helper()
	select {
	case resp := <-freed:
		kit.Check(t, resp.Err())
	case <-time.After(2 * kit.Patience):
		t.Fatal("the lease was never freed")
	}
	if at := time.Now(); !h.closed() {
		for range h.renewals {
		}
		t.Errorf("the channel closed %v after the lease was freed", time.Since(at))
	}
}

func TestAChannelClosesFirstWhenADeposedLeaderAcknowledges(t *testing.T) {
	long(t)
	const k3s = 5 * time.Second
	wakeLate := func(p *coup) { p.wakeAt(lateWake) }
	wakeTwice := func(p *coup) {
		p.wakeAt(lateWake / 2)
		time.Sleep(500 * time.Millisecond)
		p.leader.Freeze()
		p.wakeAt(lateWake)
	}
	for name, tc := range map[string]struct {
		cfg     cluster.Config
		gateway func(*coup) (*gateway.Gateway, error) // nil for none
		wake    func(*coup)
	}{
		"slow elections":             {cfg: cluster.Config{ElectionTimeout: k3s}, wake: wakeLate},
		"it pauses twice":            {wake: wakeTwice},
		"it pauses twice, with auth": {cfg: cluster.Config{Auth: true}, wake: wakeTwice},
		"a gateway forbids MemberList, with auth": {
			cfg: cluster.Config{Auth: true, ElectionTimeout: 2 * time.Second}, wake: wakeLate,
			gateway: func(p *coup) (*gateway.Gateway, error) {
				return gateway.New(gateway.Rules{Forbid: []string{pb.Cluster_MemberList_FullMethodName}}, p.leader.Proxy.Addr())
			},
		},
		// Renewals go to the old leader, and other calls to both in turn. So the new one
		// proves a quorum, which it refuses this user, while the old one acknowledges.
		"a gateway reaches both leaders, with auth": {
			cfg: cluster.Config{Auth: true, ElectionTimeout: 3 * time.Second}, wake: wakeLate,
			gateway: func(p *coup) (*gateway.Gateway, error) {
				return gateway.New(gateway.Rules{Pin: pb.Lease_LeaseKeepAlive_FullMethodName}, p.leader.Proxy.Addr(), p.witness.Proxy.Addr())
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tc.cfg.Size = 3
			c := cluster.Start(t, tc.cfg)
			p := planCoup(c)
			cfg := kit.Through(configFor(c, tc.cfg.Auth), p.leader)
			if tc.gateway != nil {
				g, err := tc.gateway(p)
				kit.Check(t, err)
				t.Cleanup(g.Close)
				cfg.Endpoints = []string{g.Endpoint()}
			}
			h := hold(t, subject.Start(t, cfg), deposedTTL)
			freed := p.attach(t, h.id)
			p.begin()
			tc.wake(p)
			expectClosedFirst(t, h, freed)
		})
	}
}

func TestARenewalByKeepAliveOnceIsNotReliedOn(t *testing.T) {
	long(t)
	c := cluster.Start(t, cluster.Config{Size: 3})
	p := planCoup(c)
	cfg := kit.Through(c.ClientConfig(), p.leader)
	cli := subject.Start(t, cfg)
	id := grant(t, cli, deposedTTL)
	freed := p.attach(t, id)
	p.begin()
	p.wakeAt(lateWake)
	time.Sleep(150 * time.Millisecond) // a leader asks for a quorum until it has ticked
	if _, err := cli.KeepAliveOnce(kit.Within(t, kit.Brief), id); err != nil {
		t.Skipf("the deposed leader acknowledged nothing: %v", err)
	}
	expectClosedFirst(t, keep(t.Context(), t, cli, id), freed)
}

func TestCampaignNeverHasTwoLeadersWithSlowElections(t *testing.T) {
	long(t)
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: 5 * time.Second})
	p := planCoup(c)
	first, err := recipe.Campaign(t.Context(), subject.Start(t, kit.Through(c.ClientConfig(), p.leader)), "chief", "first", seconds(deposedTTL))
	kit.Check(t, err)
	rival := subject.Start(t, kit.Through(c.ClientConfig(), p.witness))
	p.begin()
	wake := time.AfterFunc(lateWake, p.leader.Thaw)
	defer wake.Stop()
	c.Leader()
	kit.Check(t, kit.ErrOf(recipe.Campaign(kit.Within(t, 2*kit.Patience), rival, "chief", "second", time.Minute)))
	if won := time.Now(); first.Context().Err() == nil {
		<-first.Context().Done()
		t.Errorf("there were two leaders for %v", time.Since(won))
	}
}

// A leader that is cut off and never pauses earns its holder the most time.
func TestAChannelClosesFirstWhenItsLeaderIsCutOff(t *testing.T) {
	long(t)
	for _, election := range []time.Duration{500 * time.Millisecond, time.Second, 5 * time.Second} {
		t.Run(fmt.Sprint(election), func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: election})
			p := planCoup(c)
			// The TTL is short, so that earning begins before the leader steps down.
			h := hold(t, subject.Start(t, kit.Through(c.ClientConfig(), p.leader)), 3)
			freed := p.attach(t, h.id)
			p.leader.Isolate()
			expectClosedFirst(t, h, freed)
		})
	}
}

// Such a leader never steps down, so it would earn time for ever if it acknowledged.
func TestAChannelClosesFirstWhenItsLeadersDiskHangs(t *testing.T) {
	long(t)
	c := cluster.Start(t, cluster.Config{Size: 3, Fsync: true})
	p := planCoup(c)
	h := hold(t, subject.Start(t, kit.Through(c.ClientConfig(), p.leader)), 5)
	freed := p.attach(t, h.id)
	c.HangDisk(p.leader)
	_, _ = p.leader.Client().Put(kit.Within(t, 100*time.Millisecond), "stuck", "")
	expectClosedFirst(t, h, freed)
}
