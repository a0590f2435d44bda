package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// probeTimeout cuts short a read that an election has orphaned.
const probeTimeout = 2 * time.Second

// Leader waits until all voters that are under no fault name the same leader, and
// have applied all that was committed before the call. That makes it the way to
// wait for recovery, too. The leader is one of them, or has a locked backend, which
// causes no election. Without a quorum it fails after 30 s.
func (c *Cluster) Leader() (*Member, error) {
	var leader *Member
	err := Wait(patience, func() (err error) {
		leader, err = c.agreedLeader()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for a leader: %w", err)
	}
	c.steerAdmin()
	return leader, nil
}

// Followers waits as Leader does, and returns the other voters that agreed.
func (c *Cluster) Followers() ([]*Member, error) {
	leader, err := c.Leader()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(c.unfaulted(), func(m *Member) bool { return m == leader }), nil
}

// MoveLeader hands the leadership to m, and waits as Leader does.
func (c *Cluster) MoveLeader(m *Member) error {
	leader, err := c.Leader()
	if err != nil {
		return err
	}
	ctx, cancel := patiently()
	defer cancel()
	if _, err := leader.client.MoveLeader(ctx, m.ID); err != nil {
		return fmt.Errorf("moving the leadership from %v to %v: %w", leader, m, err)
	}
	_, err = c.Leader()
	return err
}

func (c *Cluster) unfaulted() []*Member {
	return slices.DeleteFunc(slices.Clone(c.Members), (*Member).faulted)
}

func (c *Cluster) agreedLeader() (*Member, error) {
	members := c.unfaulted()
	if len(members) == 0 {
		return nil, errors.New("every member is under a fault")
	}
	var leader *Member
	for _, m := range members {
		status, err := m.status()
		if err != nil {
			return nil, fmt.Errorf("%v: %w", m, err)
		}
		named := c.Member(status.Leader)
		switch {
		case named == nil:
			return nil, fmt.Errorf("%v has no leader", m)
		case named.outOfRaft():
			return nil, fmt.Errorf("%v still follows %v", m, named)
		case leader != nil && named != leader:
			return nil, fmt.Errorf("%v follows %v, and others follow %v", m, named, leader)
		}
		leader = named
	}
	for _, m := range members {
		if err := m.catchUp(); err != nil {
			return nil, fmt.Errorf("%v: %w", m, err)
		}
	}
	for _, m := range members {
		m.clearSuspicion()
	}
	return leader, nil
}

// status avoids Client.Status, which would dial and log in each time.
func (m *Member) status() (*pb.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	return pb.NewMaintenanceClient(m.client.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
}

// catchUp makes a linearizable read, which takes a quorum and waits for m to
// apply everything committed.
func (m *Member) catchUp() error {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	_, err := m.client.Get(ctx, "\x00")
	return err
}
