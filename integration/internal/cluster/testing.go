package cluster

import (
	"errors"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/gateway"
)

// A Fixture is a Cluster whose methods fail the test instead of returning an
// error. Call those from the test's own goroutine; other goroutines, subtests
// included, use the embedded Cluster or For. What this machine or this release of
// etcd cannot do skips the test, with the reason.
type Fixture struct {
	*Cluster
	t testing.TB
}

// Start starts a cluster that closes when the test ends. If the test has failed,
// it first shows the end of each log.
func Start(t testing.TB, cfg Config) *Fixture {
	t.Helper()
	c, err := New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	c.CloseWith(t)
	return &Fixture{c, t}
}

// For returns the same cluster, for a subtest to use.
func (f *Fixture) For(t testing.TB) *Fixture { return &Fixture{f.Cluster, t} }

// Eventually polls condition until it returns nil, and fails the test with the
// last error if that takes longer than timeout.
func Eventually(t testing.TB, timeout time.Duration, condition func() error) {
	t.Helper()
	if err := Wait(timeout, condition); err != nil {
		t.Fatal(err)
	}
}

func (f *Fixture) check(err error) {
	f.t.Helper()
	if errors.Is(err, errors.ErrUnsupported) {
		f.t.Skip(err)
	}
	if err != nil {
		f.t.Fatal(err)
	}
}

// Leader is [Cluster.Leader].
func (f *Fixture) Leader() *Member {
	f.t.Helper()
	m, err := f.Cluster.Leader()
	f.check(err)
	return m
}

// Followers is [Cluster.Followers].
func (f *Fixture) Followers() []*Member {
	f.t.Helper()
	members, err := f.Cluster.Followers()
	f.check(err)
	return members
}

// EnableAuth is [Cluster.EnableAuth].
func (f *Fixture) EnableAuth() {
	f.t.Helper()
	f.check(f.Cluster.EnableAuth())
}

// AddUser is [Cluster.AddUser]. It returns ClientConfig with the new user's login.
func (f *Fixture) AddUser(name, password, prefix string, perm clientv3.PermissionType) clientv3.Config {
	f.t.Helper()
	f.check(f.Cluster.AddUser(name, password, prefix, perm))
	cfg := f.ClientConfig()
	cfg.Username, cfg.Password = name, password
	return cfg
}

// AddLearner is [Cluster.AddLearner].
func (f *Fixture) AddLearner() *Member {
	f.t.Helper()
	m, err := f.Cluster.AddLearner()
	f.check(err)
	return m
}

// StartGRPCProxy is [Cluster.StartGRPCProxy].
func (f *Fixture) StartGRPCProxy(flags ...string) *GRPCProxy {
	f.t.Helper()
	g, err := f.Cluster.StartGRPCProxy(flags...)
	f.check(err)
	return g
}

// Restart is [Member.Restart] for each of members.
func (f *Fixture) Restart(members ...*Member) {
	f.t.Helper()
	for _, m := range members {
		f.check(m.Restart())
	}
}

// Metric is [Member.Metric].
func (f *Fixture) Metric(m *Member, name string, labels ...string) float64 {
	f.t.Helper()
	value, err := m.Metric(name, labels...)
	f.check(err)
	return value
}

// MetricSum adds up [Member.Metric] over Members, which must all be running.
func (f *Fixture) MetricSum(name string, labels ...string) (sum float64) {
	f.t.Helper()
	for _, m := range f.Members {
		sum += f.Metric(m, name, labels...)
	}
	return sum
}

// HangDisk is [Member.HangDisk].
func (f *Fixture) HangDisk(m *Member) {
	f.t.Helper()
	f.check(m.HangDisk())
}

// LockBackend is [Member.LockBackend].
func (f *Fixture) LockBackend(m *Member) {
	f.t.Helper()
	f.check(m.LockBackend())
}

// RestartAlone is [Member.RestartAlone].
func (f *Fixture) RestartAlone(m *Member) {
	f.t.Helper()
	f.check(m.RestartAlone())
}

// RestartAsMember is [Member.RestartAsMember].
func (f *Fixture) RestartAsMember(m *Member) {
	f.t.Helper()
	f.check(m.RestartAsMember())
}

// ClusterID is [Member.ClusterID].
func (f *Fixture) ClusterID(m *Member) uint64 {
	f.t.Helper()
	id, err := m.ClusterID()
	f.check(err)
	return id
}

// MoveLeader is [Cluster.MoveLeader].
func (f *Fixture) MoveLeader(m *Member) {
	f.t.Helper()
	f.check(f.Cluster.MoveLeader(m))
}

// Replace is [Cluster.Replace].
func (f *Fixture) Replace(m *Member) {
	f.t.Helper()
	f.check(f.Cluster.Replace(m))
}

// Rebuild is [Cluster.Rebuild].
func (f *Fixture) Rebuild() {
	f.t.Helper()
	f.check(f.Cluster.Rebuild())
}

// CopyFolders is [Cluster.CopyFolders].
func (f *Fixture) CopyFolders() string {
	f.t.Helper()
	path, err := f.Cluster.CopyFolders()
	f.check(err)
	return path
}

// RestoreFolders is [Cluster.RestoreFolders].
func (f *Fixture) RestoreFolders(path string) {
	f.t.Helper()
	f.check(f.Cluster.RestoreFolders(path))
}

// SaveSnapshot is [Cluster.SaveSnapshot].
func (f *Fixture) SaveSnapshot() string {
	f.t.Helper()
	path, err := f.Cluster.SaveSnapshot()
	f.check(err)
	return path
}

// RestoreSnapshot is [Cluster.RestoreSnapshot].
func (f *Fixture) RestoreSnapshot(path string, bump uint64) {
	f.t.Helper()
	f.check(f.Cluster.RestoreSnapshot(path, bump))
}

// StartBalancer is [Cluster.StartBalancer].
func (f *Fixture) StartBalancer() *Balancer {
	f.t.Helper()
	b, err := f.Cluster.StartBalancer()
	f.check(err)
	return b
}

// StartGateway is [Cluster.StartGateway].
func (f *Fixture) StartGateway(rules gateway.Rules) *gateway.Gateway {
	f.t.Helper()
	g, err := f.Cluster.StartGateway(rules)
	f.check(err)
	return g
}
