package etcdxtest_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// silence is how long nothing must arrive.
const silence = 500 * time.Millisecond

// putPast requires another member to take over from the old leader, and writes through it.
func putPast(t *testing.T, c *etcdxtest.Cluster, old *etcdxtest.Member) {
	t.Helper()
	next := c.Leader()
	if next == old {
		t.Fatalf("%v still leads", old)
	}
	cli := clientOf(t, c, next)
	kit.Eventually(t, func() error { return kit.ErrOf(cli.Put(kit.Bounded(t), "key", "after")) })
}

func TestAKilledMemberRefusesAndRestartsWithItsData(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 3, etcdxtest.WithTLS(), etcdxtest.WithAuth())
	old := c.Leader()
	old.Kill()
	if _, err := net.Dial("tcp", kit.HostPort(old.Endpoint())); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dialing the killed member gave %v", err)
	}
	putPast(t, c, old)

	for _, m := range c.Members() {
		if m != old {
			m.Freeze() // which must not outlast the restart
			m.Kill()
		}
	}
	for _, m := range c.Members() {
		m.Restart()
	}
	c.Leader()
	kit.CheckValue(t, clientOf(t, c, old), "key", "after")
}

func TestAFrozenMemberIsSilentUntilItIsThawed(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 3)
	old := c.Leader()
	cli := clientOf(t, c, old)
	old.Freeze()
	expectSilence(t, cli)
	putPast(t, c, old)

	old.Thaw()
	c.Leader()
	kit.CheckValue(t, cli, "key", "after")
}

func TestAnIsolatedMemberServesClientsAndHearsNothingFromItsPeers(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 3)
	old := c.Leader()
	cli := clientOf(t, c, old)
	old.Isolate()
	putPast(t, c, old)
	resp, err := cli.Get(kit.Bounded(t), "key", clientv3.WithSerializable())
	if err != nil || resp.Count != 0 {
		t.Errorf("the isolated member answered %v, %v", resp, err)
	}

	old.Rejoin()
	c.Leader()
	kit.CheckValue(t, cli, "key", "after")
}

func TestACutLinkSilencesOneProgramAndClosesNothing(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 3)
	link := c.NewLink()
	cut, other := kit.Clientv3.Start(t, link.Config()), kit.Etcdx.Start(t, c.NewLink().Config())
	watch := kit.Watch(t, cut, "key")

	link.Cut()
	kit.Eventually(t, func() error { return kit.ErrOf(other.Put(kit.Bounded(t), "key", "meanwhile")) })
	for range c.Members() {
		expectSilence(t, cut)
	}
	cfg := link.Config()
	cfg.DialTimeout = 0
	expectSilence(t, kit.Clientv3.Start(t, cfg))
	if state := cut.ActiveConnection().GetState(); state != connectivity.Ready {
		t.Errorf("behind the cut link, the connection is %v", state)
	}
	select {
	case resp := <-watch:
		t.Fatalf("behind the cut link, the watch got %v", resp)
	default:
	}

	link.Heal()
	if resp := kit.Receive(t, watch); len(resp.Events) == 0 {
		t.Errorf("once the link was healed, the watch got %v", resp)
	}
}

func TestLeaderWaitsForAFaultThatATimerUndoes(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 1)
	m := c.Members()[0]
	m.Freeze()
	defer time.AfterFunc(silence, m.Thaw).Stop()
	if leader := c.Leader(); leader != m {
		t.Errorf("the leader is %v", leader)
	}
}

func TestAMemberThatEndsByItselfCountsAsDead(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 3, etcdxtest.WithFlags("--election-timeout=2000"))
	leader := c.Leader()
	removed := c.Members()[0]
	if removed == leader {
		removed = c.Members()[1]
	}
	cli := clientOf(t, c, leader)
	status, err := cli.Status(kit.Bounded(t), removed.Endpoint())
	kit.Check(t, err)
	kit.Check(t, kit.ErrOf(cli.MemberRemove(kit.Bounded(t), status.Header.MemberId)))
	putPast(t, c, removed)
}
