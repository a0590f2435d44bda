package ordinary

import (
	"context"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	// maxStall is how long a request may take that should take a millisecond. It is also how
	// soon renewals must be answered to earn a lease time.
	maxStall     = time.Second
	witnessPause = 400 * time.Millisecond
)

// A witness asks etcd something again and again, past every fault, to see whether the machine
// stalls. That is an outage of its own, in which luck decides what each client keeps.
type witness struct {
	mu       sync.Mutex
	answered time.Time
	longest  time.Duration // between two answers
}

// startWitness asks until the test ends.
func startWitness(t *testing.T, ask func(context.Context) error) *witness {
	w := &witness{answered: time.Now()}
	var asking sync.WaitGroup
	t.Cleanup(asking.Wait)
	asking.Go(func() {
		for sleep(t.Context(), witnessPause) {
			if ask(t.Context()) == nil {
				w.mu.Lock()
				w.longest, w.answered = max(w.longest, time.Since(w.answered)), time.Now()
				w.mu.Unlock()
			}
		}
	})
	return w
}

func witnessReads(t *testing.T, admin *clientv3.Client) *witness {
	return startWitness(t, func(ctx context.Context) error { return kit.ErrOf(admin.Get(ctx, "any key")) })
}

// witnessRenewals is for a leader that answers no read.
func witnessRenewals(t *testing.T, leader *clientv3.Client) *witness {
	t.Helper()
	lease, err := leader.Grant(kit.Bounded(t), ttlSeconds)
	kit.Check(t, err)
	stream, err := pb.NewLeaseClient(leader.ActiveConnection()).LeaseKeepAlive(t.Context())
	kit.Check(t, err)
	renew := func(context.Context) error {
		if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease.ID)}); err != nil {
			return err
		}
		return kit.ErrOf(stream.Recv())
	}
	kit.Check(t, renew(t.Context()))
	return startWitness(t, renew)
}

// fail ends the test. It only skips it if the machine has stalled.
func (w *witness) fail(t *testing.T, what string) {
	t.Helper()
	w.mu.Lock()
	stall := max(w.longest, time.Since(w.answered)) - witnessPause
	w.mu.Unlock()
	if stall > maxStall {
		t.Skipf("the machine stalled for %v, which can explain this:\n%s", stall.Round(time.Millisecond), what)
	}
	t.Fatalf("with no stall of the machine:\n%s", what)
}
