package cluster

import (
	"context"
	"errors"
	"testing"
	"time"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

func TestAMemberWithStuckStorageAnswersButDoesNoWork(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Size: 3, Auth: true, Fsync: true})
	stuck := func(t *testing.T, m *Member, undo func()) {
		t.Helper()
		c := c.For(t)
		put(t, c.Admin(), t.Name())
		if _, err := healthpb.NewHealthClient(m.Client().ActiveConnection()).Check(within(t, patience), &healthpb.HealthCheckRequest{}); err != nil {
			t.Errorf("checking the member's gRPC health: %v", err)
		}
		if _, err := m.Client().Get(within(t, 500*time.Millisecond), "key"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("reading from the member: %v; want silence", err)
		}
		undo()
		c.Leader()
		wantKey(t, m, t.Name(), true)
	}

	t.Run("backend locked", func(t *testing.T) {
		c := c.For(t)
		m := c.Leader()
		c.LockBackend(m)
		c.Leader()
		stuck(t, m, m.UnlockBackend)
	})
	t.Run("disk hangs", func(t *testing.T) {
		c := c.For(t)
		m := c.Leader()
		c.HangDisk(m)
		if c.Leader() == m {
			t.Fatal("the member whose disk hangs still leads")
		}
		stuck(t, m, m.ReleaseDisk)
	})
}
