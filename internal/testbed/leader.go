package testbed

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// probeTimeout cuts short a read that an election has orphaned.
const probeTimeout = 2 * time.Second

// Leader waits until all voters that are under no fault name the same leader, and
// have applied all that was committed before the call. That makes it the way to
// wait for recovery, too. The leader is one of them, or is Stuck, which causes no
// election. Without a quorum it fails after 30 s or more.
func (c *Cluster) Leader() (*Member, error) { return c.LeaderWithin(c.patience()) }

// LeaderWithin is Leader with a limit of the caller's.
func (c *Cluster) LeaderWithin(timeout time.Duration) (*Member, error) {
	var leader *Member
	err := Wait(timeout, func() (err error) {
		leader, err = c.agreedLeader()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for a leader: %w", errors.Join(c.CheckMajority(), err))
	}
	c.steerAdmin()
	return leader, nil
}

// CheckMajority returns an error that names the faults, if they leave too few voters
// for a quorum.
func (c *Cluster) CheckMajority() error {
	var missing []string
	for _, m := range c.Voters {
		if faults := m.Faults(); faults&outOfRaft != 0 {
			missing = append(missing, fmt.Sprintf("%v is %v", m, faults))
		}
	}
	size, quorum := len(c.Voters), len(c.Voters)/2+1
	if size-len(missing) >= quorum {
		return nil
	}
	return fmt.Errorf("there is no quorum: it takes %d of %d members, and %s", quorum, size, strings.Join(missing, ", "))
}

// Unfaulted returns the voters that are under no fault.
func (c *Cluster) Unfaulted() []*Member {
	return slices.DeleteFunc(slices.Clone(c.Voters), func(m *Member) bool { return m.Faults() != 0 })
}

// WithID returns the member that has this ID, as found in a response header, or nil.
func (c *Cluster) WithID(id uint64) *Member {
	for _, m := range c.all() {
		if id != 0 && m.ID == id {
			return m
		}
	}
	return nil
}

func (c *Cluster) agreedLeader() (*Member, error) {
	members := c.Unfaulted()
	if len(members) == 0 {
		return nil, errors.New("every member is under a fault")
	}
	var leader *Member
	for _, m := range members {
		status, err := m.Status()
		if err != nil {
			return nil, fmt.Errorf("%v: %w", m, err)
		}
		named := c.WithID(status.Leader)
		switch {
		case named == nil:
			return nil, fmt.Errorf("%v has no leader", m)
		case named.Faults()&outOfRaft != 0:
			return nil, fmt.Errorf("%v still follows %v", m, named)
		case leader != nil && named != leader:
			return nil, fmt.Errorf("%v follows %v, and others follow %v", m, named, leader)
		}
		leader = named
	}
	for _, m := range members {
		if err := m.CatchUp(); err != nil {
			return nil, fmt.Errorf("%v: %w", m, err)
		}
	}
	for _, m := range members {
		m.clearSuspicion()
	}
	return leader, nil
}

// Status asks the member once. It avoids Client.Status, which would dial and log in each time.
func (m *Member) Status() (*pb.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	status, err := pb.NewMaintenanceClient(m.client.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
	return status, rpctypes.Error(err)
}

// CatchUp makes a linearizable read, which takes a quorum and waits for m to
// apply everything committed.
func (m *Member) CatchUp() error {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	_, err := m.client.Get(ctx, "\x00")
	return err
}
