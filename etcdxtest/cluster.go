package etcdxtest

import (
	"errors"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/testbed"
)

const (
	// loneElectionTimeout is for a cluster of one. Its member waits for up to one timeout
	// before it elects itself, and has no peer whom a short one could mislead.
	loneElectionTimeout = 500 * time.Millisecond
	// quorumGrace is how long Leader waits for a timer or a goroutine of the test's to undo
	// faults that leave no quorum.
	quorumGrace = 5 * time.Second
)

// A Cluster is a set of running etcd members that belongs to one test.
type Cluster struct {
	t       testing.TB
	bed     *testbed.Cluster
	members []*Member // in the order of bed.Voters
}

// NewCluster starts a cluster of size members, and returns once it takes writes. Its
// processes, ports and files are gone when t ends, whatever faults it is under. Tests that
// each have a cluster can run in parallel.
//
// The members have etcd's default timing, except that a cluster of one has an election
// timeout of 500 ms, to start sooner. They do not sync to disk, and hash passwords cheaply.
func NewCluster(t testing.TB, size int, opts ...Option) *Cluster {
	t.Helper()
	if size < 1 {
		t.Fatalf("etcdxtest: a cluster needs at least 1 member, and the size is %d", size)
	}
	s := settings{testbed.Config{Size: size}}
	if size == 1 {
		s.ElectionTimeout = loneElectionTimeout
	}
	for _, opt := range opts {
		opt(&s)
	}
	check(t, checkFlags(s.Flags))

	bed, err := testbed.New(s.Config, func(format string, args ...any) { t.Logf("etcdxtest: "+format, args...) })
	check(t, err)
	bed.CloseWith(t)
	c := &Cluster{t: t, bed: bed}
	for _, m := range bed.Voters {
		c.members = append(c.members, &Member{t: t, bed: m, alone: size == 1})
	}
	return c
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("etcdxtest: %v", err)
	}
}

// Config returns a new configuration for a client of all members, which works with
// [etcdx.New] and [clientv3.New]. It has what WithTLS and WithAuth call for, a DialTimeout
// of 10 s and a silent logger.
func (c *Cluster) Config() clientv3.Config { return c.bed.ClientConfig() }

// Client returns a new client from [etcdx.New] and Config. It is closed when the test ends.
func (c *Cluster) Client(opts ...etcdx.Option) *clientv3.Client {
	c.t.Helper()
	cli, err := etcdx.New(c.Config(), opts...)
	check(c.t, err)
	c.bed.OnClose(func() { _ = cli.Close() })
	return cli
}

// Members returns all members, dead ones included, in the order of Config's endpoints.
func (c *Cluster) Members() []*Member { return slices.Clone(c.members) }

// Leader returns the one of Members that leads a quorum. It waits until each member that is
// under no fault follows that leader and has caught up, so it is also the way to wait for an
// election or a recovery. If the faults leave no quorum, it fails the test after 5 s.
func (c *Cluster) Leader() *Member {
	c.t.Helper()
	leader, err := c.bed.LeaderWithin(quorumGrace)
	if err != nil {
		if err := c.bed.CheckMajority(); err != nil {
			c.t.Fatalf("etcdxtest: no member can lead, because %v", err)
		}
		if errors.Is(err, rpctypes.ErrAuthFailed) {
			c.t.Fatalf("etcdxtest: Leader cannot ask the members, because the test has set root's password; use WithAuth, and add users of your own")
		}
		leader, err = c.bed.Leader()
		check(c.t, err)
	}
	return c.members[slices.Index(c.bed.Voters, leader)]
}
