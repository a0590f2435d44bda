package leases

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// overload keeps m applying a backlog, with no quorum read answered, for longer than d.
func overload(t *testing.T, m *cluster.Member, d time.Duration) {
	t.Helper()
	cli := m.Client()
	for batch := range 40 {
		var puts []clientv3.Op
		for i := range 125 {
			puts = append(puts, clientv3.OpPut(fmt.Sprintf("bulk/%d/%d", batch, i), strings.Repeat("x", 100)))
		}
		kit.Check(t, kit.ErrOf(cli.Txn(kit.Bounded(t)).Then(puts...).Commit()))
	}
	sorting := clientv3.OpGet("bulk/", clientv3.WithPrefix(), clientv3.WithLimit(1), clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend))
	// A comparison over the range has every member read it, also once the caller has gone.
	slow := func() {
		_, _ = cli.Txn(t.Context()).If(clientv3.Compare(clientv3.Version("bulk/").WithPrefix(), ">", 0)).
			Then(sorting, clientv3.OpPut("written", "")).Commit()
	}
	quickest := time.Hour
	for range 5 {
		began := time.Now()
		slow()
		quickest = min(quickest, time.Since(began))
	}
	for n := int(d / quickest); ; n *= 2 {
		var txns sync.WaitGroup
		for range n {
			txns.Go(slow)
		}
		time.Sleep(500 * time.Millisecond)
		began := time.Now()
		kit.Check(t, kit.ErrOf(cli.Get(kit.Within(t, 4*kit.Patience), "written")))
		took := time.Since(began)
		txns.Wait()
		t.Logf("%d transactions held up a read for %v", n, took)
		if took > d {
			return
		}
	}
}

// These tests keep a core busy, so they run alone.
func TestLeasesOutliveABacklogThatHoldsUpQuorumReads(t *testing.T) {
	cluster.Long(t)
	kit.SkipBehindProxy(t, "renews too seldom to show that a leader is running")
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprintf("members=%d", size), func(t *testing.T) {
			const ttl = 5
			c := cluster.Start(t, cluster.Config{Size: size, ElectionTimeout: 2 * time.Second})
			if !c.AtLeast(3, 7, 0) {
				t.Skip("on this server a renewal may wait for the backlog too")
			}
			leader := c.Leader()
			configs := map[string]clientv3.Config{"all members": c.ClientConfig(), "only the leader": kit.Through(c.ClientConfig(), leader)}
			ours := make(map[string][]held)
			for name, cfg := range configs {
				ours[name] = holdSpread(t, subject.Start(t, logged(t, cfg)), 10, ttl)
			}
			theirs := holdSpread(t, kit.Clientv3.Start(t, configs["only the leader"]), 10, ttl)
			overload(t, leader, seconds(ttl))
			for name, leases := range ours {
				if n, plain := countClosed(leases), countClosed(theirs); n > plain {
					t.Errorf("with %s listed, %d channels were closed, and %d of clientv3's", name, n, plain)
				}
			}
		})
	}
}
