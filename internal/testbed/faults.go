package testbed

import (
	"os"
	"strings"
)

// Every fault is in force when its method returns, and repeating one is harmless.
// Different members may be faulted concurrently; one member, by one goroutine at
// a time.

// Faults is the set of faults that a member is under.
type Faults uint8

// The faults. The last two are for a caller's own: see [Member.Mark].
const (
	Killed Faults = 1 << iota // or its process has ended by itself
	Frozen
	Isolated
	// Absent keeps the member from its part in raft.
	Absent
	// Stuck leaves the member its part in raft, but it completes no work.
	Stuck

	outOfRaft = Killed | Frozen | Isolated | Absent
)

// String names the faults, as in "frozen and isolated".
func (f Faults) String() string {
	var names []string
	for bit, name := range []string{"dead", "frozen", "isolated", "absent", "stuck"} {
		if f&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, " and ")
}

// Kill ends the member with SIGKILL. Its connections break and its ports refuse,
// the proxied ones included.
func (m *Member) Kill() {
	m.BeginKill()
	m.Process().Kill()
}

// BeginKill is Kill, but does not wait for the process to go.
func (m *Member) BeginKill() {
	m.Mark(Killed)
	m.Proxy.Refuse()
	m.PeerProxy.Refuse()
	m.Process().Signal(os.Kill)
}

// Restart starts a killed member again, with its data and addresses. It returns
// once the ports are open, because serving may take a quorum that is yet to be
// restarted; Cluster.Leader waits for the rest. Isolation outlasts a restart.
func (m *Member) Restart() error {
	if err := m.launch(); err != nil {
		return err
	}
	if err := m.openToPeers(); err != nil {
		return err
	}
	return m.Proxy.Accept()
}

// Freeze stops the member with SIGSTOP. Its connections stay open and silent,
// and so are new ones. On Windows the error is [errors.ErrUnsupported].
func (m *Member) Freeze() error {
	m.Mark(Frozen)
	return m.Process().Freeze()
}

// Thaw undoes Freeze.
func (m *Member) Thaw() {
	m.Process().Thaw()
	m.Unmark(Frozen)
}

// Isolate silences all traffic between the member and its peers, in both
// directions. Clients still reach it.
//
// The peers' proxies know the member by its certificate. Raft's X-Server-From
// header would not do, since a forwarded lease renewal does not carry it.
func (m *Member) Isolate() {
	m.Mark(Isolated)
	m.PeerProxy.Pause()
	for _, peer := range m.cluster.all() {
		peer.PeerProxy.PauseFrom(m.Name)
	}
}

// Rejoin undoes Isolate. What was sent meanwhile arrives late, as it can when a
// real partition heals.
func (m *Member) Rejoin() {
	for _, peer := range m.cluster.all() {
		peer.PeerProxy.ResumeFrom(m.Name)
	}
	m.PeerProxy.Resume()
	m.Unmark(Isolated)
}

// Mark records that the member is under a fault, so that Leader and Admin do without it.
func (m *Member) Mark(f Faults) {
	m.mu.Lock()
	m.faults |= f
	m.suspected = true
	m.mu.Unlock()
	m.cluster.steerAdmin()
}

// Unmark records that a fault has ended.
func (m *Member) Unmark(f Faults) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.faults &^= f
}

// Faults returns what the member is under now.
func (m *Member) Faults() Faults {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.faultsLocked()
}

func (m *Member) faultsLocked() Faults {
	if m.proc != nil && m.proc.Exited() {
		return m.faults | Killed
	}
	return m.faults
}

func (m *Member) suspect() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.suspected
}

func (m *Member) clearSuspicion() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.suspected = m.faultsLocked() != 0
}
