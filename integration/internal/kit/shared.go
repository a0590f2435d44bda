package kit

import (
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// A Shared is a cluster for tests that break nothing, each under keys of its own.
// It starts on first use, and Main closes it.
type Shared struct {
	Config cluster.Config

	once    sync.Once
	cluster *cluster.Cluster
	err     error
}

var sharedClusters Record[*cluster.Cluster]

// Get returns the cluster.
func (s *Shared) Get(t testing.TB) *cluster.Cluster {
	t.Helper()
	s.once.Do(func() {
		s.cluster, s.err = cluster.New(s.Config)
		if s.err == nil {
			sharedClusters.Add(s.cluster)
		}
	})
	Check(t, s.err)
	return s.cluster
}

// thenCloseShared closes the shared clusters before the check for leaks.
type thenCloseShared struct{ goleak.TestingM }

func (m thenCloseShared) Run() int {
	code := m.TestingM.Run()
	for _, c := range sharedClusters.All() {
		c.Close()
	}
	return code
}
