package cluster

import (
	"errors"
	"fmt"
	"os"
)

// token is what etcd derives the IDs of a new cluster and its members from.
func (c *Cluster) token() string { return fmt.Sprintf("etcdx-%d", c.rebuilds) }

// RestartAlone takes the member's data away, and restarts it at its addresses as a
// cluster of its own, with auth off. It keeps its member ID, as it would in real
// life. It returns once the member serves.
func (m *Member) RestartAlone() error {
	if len(m.cluster.Members) == 1 {
		return errors.New("restarting alone: the only member would keep its cluster ID; use Rebuild")
	}
	m.Kill()
	m.fault(&m.stray)
	m.cluster.forgetTokens() // etcd 3.4 waits for a token's index even with auth off
	if err := os.Rename(m.dataDir(), m.dataDir()+".kept"); err != nil {
		return err
	}
	m.args = m.flags(initialCluster([]*Member{m}), "new")
	if err := m.Restart(); err != nil {
		return err
	}
	return m.process().await(m.catchUp)
}

// RestartAsMember undoes RestartAlone, and returns as Restart does.
func (m *Member) RestartAsMember() error {
	if _, err := os.Stat(m.dataDir() + ".kept"); err != nil {
		return fmt.Errorf("%v was not restarted alone: %w", m, err)
	}
	m.Kill()
	if err := os.RemoveAll(m.dataDir()); err != nil {
		return err
	}
	if err := os.Rename(m.dataDir()+".kept", m.dataDir()); err != nil {
		return err
	}
	m.args = m.flags(initialCluster(m.cluster.Members), "existing")
	m.mend(&m.stray)
	return m.Restart()
}

// Replace removes m from the cluster, and adds an empty member with a new ID at the
// same addresses, which m then stands for. It waits as Leader does.
func (c *Cluster) Replace(m *Member) error {
	m.Kill()
	if _, err := c.Leader(); err != nil {
		return err
	}
	ctx, cancel := patiently()
	defer cancel()
	if _, err := c.admin.MemberRemove(ctx, m.ID); err != nil {
		return fmt.Errorf("removing %v: %w", m, err)
	}
	added, err := c.admin.MemberAdd(ctx, []string{m.peerURL()})
	if err != nil {
		return fmt.Errorf("adding %v: %w", m, err)
	}
	m.ID = added.Member.ID
	// The new member gives up if the one that it asks has not yet heard of it.
	if _, err := c.Leader(); err != nil {
		return err
	}
	if err := os.RemoveAll(m.dataDir()); err != nil {
		return err
	}
	m.args = m.flags(initialCluster(c.all()), "existing")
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
	auth := c.authEnabled()
	c.rebuilds++
	if err := c.restartOn(func(*Member) error { return nil }); err != nil {
		return fmt.Errorf("rebuilding the cluster: %w", err)
	}
	if auth {
		if err := c.EnableAuth(); err != nil {
			return err
		}
	}
	return c.admitClients()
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
	c.forgetTokens()
	for _, m := range c.Members {
		if err := os.RemoveAll(m.dataDir()); err != nil {
			return err
		}
		if err := fill(m); err != nil {
			return err
		}
	}
	for _, m := range c.Members {
		m.args = m.flags(initialCluster(c.Members), "new")
		m.mend(&m.stray)
		if err := m.launch(); err != nil {
			return err
		}
	}
	for _, step := range []func(*Member) error{(*Member).openToPeers, (*Member).identify} {
		for _, m := range c.Members {
			if err := step(m); err != nil {
				return err
			}
		}
	}
	_, err := c.Leader()
	return err
}

func (c *Cluster) admitClients() error {
	for _, m := range c.Members {
		if err := m.Proxy.Accept(); err != nil {
			return err
		}
	}
	return nil
}
