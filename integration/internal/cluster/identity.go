package cluster

import (
	"errors"
	"fmt"
	"os"

	"github.com/etcdx/etcdx/internal/testbed"
)

// RestartAlone takes the member's data away, and restarts it at its addresses as a
// cluster of its own, with auth off. It keeps its member ID, as it would in real
// life. It returns once the member serves.
func (m *Member) RestartAlone() error {
	if len(m.cluster.Members) == 1 {
		return errors.New("restarting alone: the only member would keep its cluster ID; use Rebuild")
	}
	m.Kill()
	m.Mark(testbed.Absent)
	m.cluster.ForgetTokens() // etcd 3.4 waits for a token's index even with auth off
	if err := os.Rename(m.DataDir(), m.DataDir()+".kept"); err != nil {
		return err
	}
	m.Bootstrap(m.cluster.token, []*testbed.Member{m.Member}, "new")
	if err := m.Restart(); err != nil {
		return err
	}
	return m.Process().Await(m.CatchUp)
}

// RestartAsMember undoes RestartAlone, and returns as Restart does.
func (m *Member) RestartAsMember() error {
	if _, err := os.Stat(m.DataDir() + ".kept"); err != nil {
		return fmt.Errorf("%v was not restarted alone: %w", m, err)
	}
	m.Kill()
	if err := os.RemoveAll(m.DataDir()); err != nil {
		return err
	}
	if err := os.Rename(m.DataDir()+".kept", m.DataDir()); err != nil {
		return err
	}
	m.Bootstrap(m.cluster.token, m.cluster.Voters, "existing")
	m.Unmark(testbed.Absent)
	return m.Restart()
}

// Replace removes m from the cluster, and adds an empty member with a new ID at the
// same addresses, which m then stands for. It waits as Leader does.
func (c *Cluster) Replace(m *Member) error {
	m.Kill()
	if _, err := c.Leader(); err != nil {
		return err
	}
	ctx, cancel := c.Patiently()
	defer cancel()
	if _, err := c.Admin().MemberRemove(ctx, m.ID); err != nil {
		return fmt.Errorf("removing %v: %w", m, err)
	}
	added, err := c.Admin().MemberAdd(ctx, []string{m.PeerURL()})
	if err != nil {
		return fmt.Errorf("adding %v: %w", m, err)
	}
	m.ID = added.Member.ID
	// The new member gives up if the one that it asks has not yet heard of it.
	if _, err := c.Leader(); err != nil {
		return err
	}
	if err := os.RemoveAll(m.DataDir()); err != nil {
		return err
	}
	m.Bootstrap(c.token, c.peers(), "existing")
	if err := m.Restart(); err != nil {
		return err
	}
	_, err = c.Leader()
	return err
}

// Rebuild replaces the cluster by an empty one at the same addresses, with new
// cluster and member IDs. If auth was on it is on again, with only the root user,
// before any client gets in.
func (c *Cluster) Rebuild() error {
	auth := c.AuthEnabled()
	c.token += "-again"
	if err := c.restartOn(func(*Member) error { return nil }); err != nil {
		return fmt.Errorf("rebuilding the cluster: %w", err)
	}
	if auth {
		if err := c.EnableAuth(); err != nil {
			return err
		}
	}
	return c.AdmitClients()
}

// restartOn kills every member, has fill make each voter's data folder anew, and
// waits for a leader. Learners stay dead, and the client proxies go on refusing.
func (c *Cluster) restartOn(fill func(*Member) error) error {
	// A client that loses one member must not reconnect to the next.
	for _, m := range c.all() {
		m.Proxy.Refuse()
	}
	for _, m := range c.all() {
		m.Kill()
	}
	c.ForgetTokens()
	for _, m := range c.Members {
		if err := os.RemoveAll(m.DataDir()); err != nil {
			return err
		}
		if err := fill(m); err != nil {
			return err
		}
		m.Unmark(testbed.Absent)
	}
	return c.Found(c.token)
}
