// Package cluster adds to the testbed what only etcdx's own tests need: rarer faults,
// changes of membership, restores, metrics, and proxies of other kinds.
//
// Programs call [New] and get errors. Tests call [Start], which cleans up and
// fails the test instead.
package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"log"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/testbed"
)

// A Cluster is a set of running etcd members. Its exported fields never change. Its
// methods are safe for concurrent use, except those that change the membership or
// replace the data.
type Cluster struct {
	*testbed.Cluster
	// Members are the voting members that the cluster started with.
	Members []*Member
	// GRPCProxy is what Endpoints leads to if ThroughGRPCProxy, and otherwise nil.
	GRPCProxy *GRPCProxy

	token string // what the cluster was last founded with

	mu       sync.Mutex
	learners []*Member
}

// New starts a cluster, and returns once every member serves and knows the
// leader. The caller must call Close.
func New(cfg Config) (*Cluster, error) {
	cfg.ElectionTimeout = cmp.Or(cfg.ElectionTimeout, ElectionTimeout())
	bed, err := testbed.New(cfg, log.Printf)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Cluster: bed, token: testbed.FirstToken}
	for _, m := range bed.Voters {
		c.Members = append(c.Members, &Member{Member: m, cluster: c})
	}
	if ThroughGRPCProxy() {
		if c.GRPCProxy, err = c.StartGRPCProxy(); err != nil {
			err = fmt.Errorf("starting grpc-proxy: %w\n%s", err, c.LogTails())
			c.Close()
			return nil, err
		}
	}
	return c, nil
}

// Wait is [testbed.Wait].
func Wait(timeout time.Duration, condition func() error) error {
	return testbed.Wait(timeout, condition)
}

// Endpoints returns the URLs for the client under test: each voter's proxy in
// the order of Members, or the one grpc-proxy if ThroughGRPCProxy.
func (c *Cluster) Endpoints() []string {
	if c.GRPCProxy != nil {
		return []string{c.GRPCProxy.Endpoint()}
	}
	return c.Cluster.Endpoints()
}

// ClientConfig is [testbed.Cluster.ClientConfig], with [Cluster.Endpoints].
func (c *Cluster) ClientConfig() clientv3.Config {
	cfg := c.Cluster.ClientConfig()
	cfg.Endpoints = c.Endpoints()
	return cfg
}

// all returns the voters and the learners.
func (c *Cluster) all() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Concat(c.Members, c.learners)
}

// peers is all, as the testbed knows them.
func (c *Cluster) peers() (peers []*testbed.Member) {
	for _, m := range c.all() {
		peers = append(peers, m.Member)
	}
	return peers
}

// Member returns the voter or learner with this ID, as found in a response
// header, or nil.
func (c *Cluster) Member(id uint64) *Member {
	for _, m := range c.all() {
		if m.ID == id {
			return m
		}
	}
	return nil
}

// AtLeast reports whether the members run the given release or a later one.
func (c *Cluster) AtLeast(major, minor, patch int64) bool {
	return slices.Compare(c.Version.Slice(), []int64{major, minor, patch}) >= 0
}

// Leader is [testbed.Cluster.Leader].
func (c *Cluster) Leader() (*Member, error) {
	leader, err := c.Cluster.Leader()
	if err != nil {
		return nil, err
	}
	return c.Member(leader.ID), nil
}

// Followers waits as Leader does, and returns the other voters that agreed.
func (c *Cluster) Followers() ([]*Member, error) {
	leader, err := c.Leader()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Clone(c.Members), func(m *Member) bool { return m == leader || m.faulted() }), nil
}

// MoveLeader hands the leadership to m, and waits as Leader does.
func (c *Cluster) MoveLeader(m *Member) error {
	leader, err := c.Leader()
	if err != nil {
		return err
	}
	ctx, cancel := c.Patiently()
	defer cancel()
	if _, err := leader.Client().MoveLeader(ctx, m.ID); err != nil {
		return fmt.Errorf("moving the leadership from %v to %v: %w", leader, m, err)
	}
	_, err = c.Leader()
	return err
}

// AddLearner starts a learner and waits until it serves. It becomes part of
// neither Members nor Endpoints. By default etcd allows one learner at a time.
func (c *Cluster) AddLearner() (*Member, error) {
	if slices.ContainsFunc(c.all(), (*Member).faulted) {
		return nil, errors.New("adding a learner: a member is under a fault")
	}
	m, err := c.NewMember()
	if err != nil {
		return nil, err
	}

	ctx, cancel := c.Patiently()
	defer cancel()
	resp, err := c.Admin().MemberAddAsLearner(ctx, []string{m.PeerURL()})
	if err != nil {
		return nil, fmt.Errorf("adding a learner: %w", err)
	}
	m.ID = resp.Member.ID

	// The learner gives up if the member that it asks has not yet heard of it.
	if _, err := c.Leader(); err != nil {
		return nil, err
	}
	m.Bootstrap(c.token, append(c.peers(), m), "existing")
	if err := m.Restart(); err != nil {
		return nil, err
	}
	if err := m.Connect(); err != nil {
		return nil, err
	}

	learner := &Member{Member: m, cluster: c}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.learners = append(c.learners, learner)
	return learner, nil
}
