package cluster

import (
	"context"
	"errors"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// localRead needs neither a leader nor peers, and reports whether m has key.
func localRead(t *testing.T, m *Member, key string, timeout time.Duration) (bool, error) {
	resp, err := m.Client().Get(within(t, timeout), key, clientv3.WithSerializable())
	return err == nil && resp.Count == 1, err
}

func wantKey(t *testing.T, m *Member, key string, want bool) {
	t.Helper()
	if got, err := localRead(t, m, key, patience); err != nil || got != want {
		t.Fatalf("%v has %q: %v, %v; want %v", m, key, got, err, want)
	}
}

func TestAdminDoesWithoutAFrozenMember(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Size: 3, TLS: true, Auth: true})
	m := c.Followers()[0]

	m.Freeze()
	if _, err := localRead(t, m, "key", 300*time.Millisecond); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("reading from a frozen member: %v; want silence", err)
	}
	for range 6 {
		if put(t, c.Admin(), "key").MemberId == m.ID {
			t.Fatal("the frozen member answered")
		}
	}

	m.Thaw()
	c.Leader()
	wantKey(t, m, "key", true)
}

func TestIsolatedFollowerCannotForwardRenewals(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Size: 3})
	lease, err := c.Admin().Grant(within(t, patience), 60)
	if err != nil {
		t.Fatal(err)
	}
	renew := func(m *Member, timeout time.Duration) error {
		stream, err := pb.NewLeaseClient(m.Client().ActiveConnection()).LeaseKeepAlive(within(t, timeout))
		if err != nil {
			return err
		}
		if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease.ID)}); err != nil {
			return err
		}
		_, err = stream.Recv()
		return err
	}
	followers := c.Followers()
	cut, other := followers[0], followers[1]
	if err := renew(cut, patience); err != nil {
		t.Fatal(err)
	}

	// For the next second the follower still knows where to forward.
	cut.Isolate()
	if renew(cut, 500*time.Millisecond) == nil {
		t.Error("a renewal got through the isolated follower")
	}
	if err := renew(other, patience); err != nil {
		t.Errorf("renewing through the other follower: %v", err)
	}
}
