package ordinary

import (
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	// deposedTTL is in seconds, and outlasts an election.
	deposedTTL = 20
	// The leader wakes after that election, and soon acknowledges again. Both come before
	// a holder would give up.
	untilAwake, untilAcknowledging = 13 * time.Second, 2500 * time.Millisecond
	// deposedLimit is reached only if a lease is never freed, or never given up.
	deposedLimit = 4 * kit.Patience
)

// A believer holds one lease, with one key, through the leader alone.
type believer struct {
	path  *path
	cli   *clientv3.Client
	key   string
	lease clientv3.LeaseID
	// closed is when its channel closed, and freed when a follower saw the key go.
	closed, freed time.Time
	armed         time.Time // when its fault came into force
}

// On a healthy cluster an acknowledgement is always true, so it takes a deposed leader to
// show a lease that is believed in too long. That leader acknowledges until it steps down.
func TestNoLeaseIsBelievedInTooLongWhenSideCallsGoWrong(t *testing.T) {
	long(t)
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true, ElectionTimeout: cluster.Steady})
	user := kit.ConfinedUser(t, c.Cluster)
	leader, follower := c.Leader(), c.Followers()[0].Client()
	w := witnessReads(t, follower)
	sidecars := startSidecars(t, leader)

	var believers []*believer
	for _, cell := range cellsOf([]kind{quorumRead, allProbes},
		"quorum read/the program's limiter/once",
		"quorum read/PermissionDenied/once",
		"quorum read/Unimplemented/once",
		"quorum read/Unknown/once",
		"quorum read/Unavailable/for good",
		"quorum read/hangs/for good",
		"all but logins/late/for good",
		"all but logins/no free stream/for good",
	) {
		b := &believer{path: newPath(t, cell, sidecars), key: user.Username + cell.String()}
		b.cli = kit.Etcdx.Start(t, b.path.route(user))
		believers = append(believers, b)
	}
	var waiting sync.WaitGroup
	t.Cleanup(waiting.Wait)
	for _, b := range believers {
		if err := b.putKey(t, follower, &waiting); err != nil {
			w.fail(t, "putting a key on a lease: "+err.Error())
		}
	}
	for _, b := range believers {
		if err := b.keepAlive(t, &waiting); err != nil {
			w.fail(t, "awaiting a first renewal: "+err.Error())
		}
	}

	leader.Freeze()
	leader.Isolate()
	arm := func(forGood bool) {
		for _, b := range believers {
			if b.path.cell.forGood == forGood {
				b.path.armed.Store(true)
				b.armed = time.Now()
			}
		}
	}
	arm(true)
	time.Sleep(untilAwake)
	leader.Thaw()
	time.Sleep(untilAcknowledging)
	arm(false) // a single fault does most harm among the acknowledgements
	waiting.Wait()

	for _, b := range believers {
		t.Run(b.path.cell.String(), b.check)
	}
}

// putKey sets freed in the background.
func (b *believer) putKey(t *testing.T, follower *clientv3.Client, waiting *sync.WaitGroup) error {
	ctx := kit.Within(t, deposedLimit)
	lease, err := b.cli.Grant(ctx, deposedTTL)
	if err != nil {
		return err
	}
	b.lease = lease.ID
	put, err := b.cli.Put(ctx, b.key, "", clientv3.WithLease(lease.ID))
	if err != nil {
		return err
	}
	deletions := follower.Watch(ctx, b.key, clientv3.WithRev(put.Header.Revision+1))
	waiting.Go(func() {
		if resp := <-deletions; len(resp.Events) > 0 {
			b.freed = time.Now()
		}
	})
	return nil
}

// keepAlive returns after a first renewal, and sets closed in the background.
func (b *believer) keepAlive(t *testing.T, waiting *sync.WaitGroup) error {
	renewals, err := b.cli.KeepAlive(kit.Within(t, deposedLimit), b.lease)
	if err != nil {
		return err
	}
	if _, open := <-renewals; !open {
		return errClosed
	}
	waiting.Go(func() {
		for range renewals {
		}
		b.closed = time.Now()
	})
	return nil
}

func (b *believer) check(t *testing.T) {
	switch late := b.closed.Sub(b.freed).Round(time.Millisecond); {
	case b.freed.IsZero():
		t.Error("the lease was never freed")
	case b.closed.Before(b.armed):
		t.Skip("the machine was so slow that the channel closed before the fault came")
	case b.path.struck.Load() == 0:
		t.Error("etcdx made no such call, so the cell has tested nothing")
	case late > 0 && b.path.cell.mayOverstay():
		t.Logf("accepted: the channel closed %v after the lease was freed", late)
	case late > 0:
		t.Errorf("the channel closed %v after the lease was freed", late)
	default:
		t.Logf("the channel closed %v before the lease was freed", -late)
	}
}
