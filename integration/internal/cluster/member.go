package cluster

import (
	"sync"
	"syscall"
	"time"

	"github.com/etcdx/etcdx/internal/testbed"
)

// A Member is one etcd server.
type Member struct {
	*testbed.Member
	cluster *Cluster

	mu      sync.Mutex
	release func() // ends HangDisk or LockBackend; nil unless one is in force
}

// PID returns the ID of the member's latest process.
func (m *Member) PID() int { return m.Process().PID() }

// CPUTime returns the user and system time that the running process has used.
// It works on Linux only.
func (m *Member) CPUTime() (time.Duration, error) { return cpuTime(m.PID()) }

// ClusterID asks the member which cluster it belongs to.
func (m *Member) ClusterID() (id uint64, err error) {
	err = m.Process().Await(func() error {
		status, err := m.Status()
		id = status.GetHeader().GetClusterId()
		return err
	})
	return id, err
}

// Kill is [testbed.Member.Kill], and also ends a fault of the member's storage.
func (m *Member) Kill() {
	m.BeginKill()
	m.releaseStorage() // a process does not go while strace holds it
	m.Member.Kill()
}

// Terminate sends SIGTERM, and returns while the member shuts down. It refuses new
// clients at once. With --listen-client-http-urls it gives open streams some seconds
// to end, and otherwise breaks them. Restart undoes it.
func (m *Member) Terminate() {
	m.Mark(testbed.Killed)
	m.Proxy.Refuse()
	m.Process().Signal(syscall.SIGTERM)
}

// Freeze is [testbed.Member.Freeze]. It panics on a system that cannot freeze a process.
func (m *Member) Freeze() {
	if err := m.Member.Freeze(); err != nil {
		panic(err)
	}
}

func (m *Member) faulted() bool { return m.Faults() != 0 }
