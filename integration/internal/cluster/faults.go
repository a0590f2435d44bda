package cluster

import "syscall"

// Every fault is in force when its method returns, and repeating one is harmless.
// Different members may be faulted concurrently; one member, by one goroutine at
// a time.

// Kill ends the member with SIGKILL. Its connections break and its ports refuse,
// the proxied ones included.
func (m *Member) Kill() {
	m.fault(&m.killed)
	m.Proxy.Refuse()
	m.peerProxy.Refuse()
	m.process().Signal(syscall.SIGKILL)
	m.releaseStorage()
	m.process().Kill()
}

// Terminate sends SIGTERM, and returns while the member shuts down. It refuses new
// clients at once. With --listen-client-http-urls it gives open streams some seconds
// to end, and otherwise breaks them. Restart undoes it.
func (m *Member) Terminate() {
	m.fault(&m.killed)
	m.Proxy.Refuse()
	m.process().Signal(syscall.SIGTERM)
}

// Restart starts a killed member again, with its data and addresses. It returns
// once the ports are open, because serving may take a quorum that is yet to be
// restarted; Cluster.Leader waits for the rest. Isolation outlasts a restart.
func (m *Member) Restart() error {
	if err := m.launch(); err != nil {
		return err
	}
	return m.open()
}

// Freeze stops the member with SIGSTOP. Its connections stay open and silent,
// and so are new ones.
func (m *Member) Freeze() {
	m.fault(&m.frozen)
	_ = m.process().Freeze()
}

// Thaw undoes Freeze.
func (m *Member) Thaw() {
	m.process().Thaw()
	m.mend(&m.frozen)
}

// Isolate silences all traffic between the member and its peers, in both
// directions. Clients still reach it.
//
// The peers' proxies know the member by its certificate. Raft's X-Server-From
// header would not do, since a forwarded lease renewal does not carry it.
func (m *Member) Isolate() {
	m.fault(&m.isolated)
	m.peerProxy.Pause()
	for _, peer := range m.cluster.all() {
		peer.peerProxy.PauseFrom(m.Name)
	}
}

// Rejoin undoes Isolate. What was sent meanwhile arrives late, as it can when a
// real partition heals.
func (m *Member) Rejoin() {
	for _, peer := range m.cluster.all() {
		peer.peerProxy.ResumeFrom(m.Name)
	}
	m.peerProxy.Resume()
	m.mend(&m.isolated)
}

// fault sets one of the member's fault flags, and takes Admin off the member.
func (m *Member) fault(flag *bool) {
	m.mu.Lock()
	*flag, m.suspected = true, true
	m.mu.Unlock()
	m.cluster.steerAdmin()
}

func (m *Member) mend(flag *bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	*flag = false
}

func (m *Member) faulted() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.faultedLocked()
}

func (m *Member) faultedLocked() bool { return m.locked || m.outOfRaftLocked() }

// outOfRaft reports whether a fault keeps the member from leading its peers.
func (m *Member) outOfRaft() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.outOfRaftLocked()
}

func (m *Member) outOfRaftLocked() bool {
	return m.killed || m.frozen || m.isolated || m.diskHung || m.stray
}

func (m *Member) suspect() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.suspected
}

func (m *Member) clearSuspicion() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.suspected = m.faultedLocked()
}
