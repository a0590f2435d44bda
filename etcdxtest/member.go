package etcdxtest

import (
	"testing"

	"github.com/etcdx/etcdx/internal/testbed"
)

// A Member is one etcd server of a [Cluster].
//
// A fault is in force when its method returns, and faults can be combined. Inflicting one
// on a member that is dead fails the test. Thaw and Rejoin do nothing if there is nothing
// to undo, so they can be deferred.
type Member struct {
	t     testing.TB
	bed   *testbed.Member
	alone bool
}

// String returns the member's name in etcd and in the logs: m0, m1 and so on.
func (m *Member) String() string { return m.bed.Name }

// Endpoint returns the member's URL, which a restart does not change.
func (m *Member) Endpoint() string { return m.bed.Endpoint() }

// Kill ends the member's process at once, as a crash does. Its connections break, and new
// ones are refused.
func (m *Member) Kill() {
	m.t.Helper()
	m.mustLive("kill")
	m.bed.Kill()
}

// Restart starts a dead member again, with its data. It returns once the member listens,
// since serving may take a quorum that is yet to be restarted. [Cluster.Leader] waits for
// the rest. A member that was isolated stays so.
func (m *Member) Restart() {
	m.t.Helper()
	if !m.dead() {
		m.t.Fatalf("etcdxtest: cannot restart %v, because it is running; Kill it first", m)
	}
	check(m.t, m.bed.Restart())
}

// Freeze stops the member's process, as a paused virtual machine is stopped. Its
// connections stay open and silent, and so are new ones. On Windows it fails the test.
func (m *Member) Freeze() {
	m.t.Helper()
	m.mustLive("freeze")
	check(m.t, m.bed.Freeze())
}

// Thaw undoes Freeze.
func (m *Member) Thaw() { m.bed.Thaw() }

// Isolate cuts the member off from its peers, in both directions. Clients still reach it.
// In a cluster of one it fails the test.
func (m *Member) Isolate() {
	m.t.Helper()
	m.mustLive("isolate")
	if m.alone {
		m.t.Fatalf("etcdxtest: cannot isolate %v, because it has no peers; to cut off a client, use NewLink and Cut", m)
	}
	m.bed.Isolate()
}

// Rejoin undoes Isolate. What was sent meanwhile can arrive late, as when a real
// partition heals.
func (m *Member) Rejoin() { m.bed.Rejoin() }

func (m *Member) dead() bool { return m.bed.Faults()&testbed.Killed != 0 }

func (m *Member) mustLive(verb string) {
	m.t.Helper()
	if m.dead() {
		m.t.Fatalf("etcdxtest: cannot %s %v, because it is dead; Restart it first", verb, m)
	}
}
