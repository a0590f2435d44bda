package kit

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// Put writes past the client under test, and returns the revision.
func Put(t *testing.T, c *cluster.Fixture, key, value string) int64 {
	t.Helper()
	resp, err := c.Admin().Put(Bounded(t), key, value)
	Check(t, err)
	return resp.Header.Revision
}

// ConfirmedWatch opens a watch on "key", and returns the member that confirmed it.
func ConfirmedWatch(ctx context.Context, t *testing.T, w clientv3.Watcher) (clientv3.WatchChan, uint64) {
	t.Helper()
	watch := w.Watch(ctx, "key", clientv3.WithCreatedNotify())
	resp, _ := Next(t, watch)
	if !resp.Created || resp.Err() != nil {
		t.Fatalf("the watch was not confirmed: %v", resp.Err())
	}
	return watch, resp.Header.MemberId
}

// ExpectEnd requires the next response to be the last, and returns its error.
func ExpectEnd(t *testing.T, ch clientv3.WatchChan) error {
	t.Helper()
	resp, ok := Next(t, ch)
	if !ok || resp.Err() == nil {
		t.Fatalf("got %+v (open: %t), want a final error", resp, ok)
	}
	if _, ok := Next(t, ch); ok {
		t.Fatal("the channel stayed open after its error")
	}
	return resp.Err()
}

// Renewals is what KeepAlive returns.
type Renewals = <-chan *clientv3.LeaseKeepAliveResponse

// Hold grants a lease, keeps it alive, and returns after the first renewal.
func Hold(ctx context.Context, t *testing.T, lease clientv3.Lease, ttl int64) (*clientv3.LeaseKeepAliveResponse, Renewals) {
	t.Helper()
	grant, err := lease.Grant(Bounded(t), ttl)
	Check(t, err)
	ch, err := lease.KeepAlive(ctx, grant.ID)
	Check(t, err)
	first, ok := Next(t, ch)
	if !ok {
		t.Fatal("the lease was never renewed")
	}
	return first, ch
}

// ExpectKept requires each lease to be renewed after it would have expired, had
// renewals stopped at since. It returns the latest renewal.
func ExpectKept(t *testing.T, since time.Time, leases ...Renewals) (last *clientv3.LeaseKeepAliveResponse) {
	t.Helper()
	for i, ch := range leases {
		for {
			var ok bool
			if last, ok = Next(t, ch); !ok {
				t.Fatalf("lease %d was lost", i)
			}
			if len(ch) == 0 && time.Since(since) > time.Duration(last.TTL)*time.Second {
				break
			}
		}
	}
	// A lost lease's channel may have held old renewals.
	for i, ch := range leases {
		select {
		case _, ok := <-ch:
			if !ok {
				t.Fatalf("lease %d was lost", i)
			}
		default:
		}
	}
	return last
}

// ExpectRenewal requires a renewal other than those that have arrived already.
func ExpectRenewal(t *testing.T, lease Renewals) *clientv3.LeaseKeepAliveResponse {
	t.Helper()
	for range len(lease) {
		<-lease
	}
	resp, ok := Next(t, lease)
	if !ok {
		t.Fatal("the lease was lost")
	}
	return resp
}

// ExpectClosed requires the channel to close.
func ExpectClosed(t *testing.T, ch Renewals) {
	t.Helper()
	for deadline := time.Now().Add(Patience); time.Now().Before(deadline); {
		if _, ok := Next(t, ch); !ok {
			return
		}
	}
	t.Fatal("the lease is still being renewed")
}
