package kit

import (
	"fmt"
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// A Fault makes a member useless, until it is undone. It takes the fixture, because
// it may skip the test.
type Fault struct {
	Name          string
	Inflict, Undo func(*cluster.Fixture, *cluster.Member)
}

func faultOf(f func(*cluster.Member)) func(*cluster.Fixture, *cluster.Member) {
	return func(_ *cluster.Fixture, m *cluster.Member) { f(m) }
}

// The faults.
var (
	Killed        = Fault{"killed", faultOf((*cluster.Member).Kill), func(c *cluster.Fixture, m *cluster.Member) { c.Restart(m) }}
	Frozen        = Fault{"frozen", faultOf((*cluster.Member).Freeze), faultOf((*cluster.Member).Thaw)}
	Isolated      = Fault{"isolated", faultOf((*cluster.Member).Isolate), faultOf((*cluster.Member).Rejoin)}
	DiskHangs     = Fault{"disk hangs", (*cluster.Fixture).HangDisk, faultOf((*cluster.Member).ReleaseDisk)}
	BackendLocked = Fault{"backend locked", (*cluster.Fixture).LockBackend, faultOf((*cluster.Member).UnlockBackend)}
)

// Strike inflicts f on m until the test ends, and then waits for the cluster to be
// whole, so that the next subtest can use it.
func (f Fault) Strike(t *testing.T, c *cluster.Fixture, m *cluster.Member) {
	t.Helper()
	f.Inflict(c, m)
	t.Cleanup(func() {
		f.Undo(c, m)
		c.Leader()
	})
}

// Fronts returns the proxies that the client under test connects to.
func Fronts(c *cluster.Fixture) []*proxy.Proxy {
	if c.GRPCProxy != nil {
		return []*proxy.Proxy{c.GRPCProxy.Proxy}
	}
	var all []*proxy.Proxy
	for _, m := range c.Members {
		all = append(all, m.Proxy)
	}
	return all
}

// EachFront applies a fault to each of Fronts.
func EachFront(c *cluster.Fixture, fault func(*proxy.Proxy)) {
	for _, p := range Fronts(c) {
		fault(p)
	}
}

// AwaitNoLeader waits until none of members knows of a leader.
func AwaitNoLeader(t *testing.T, c *cluster.Fixture, members ...*cluster.Member) {
	t.Helper()
	Eventually(t, func() error {
		for _, m := range members {
			if c.Metric(m, "etcd_server_has_leader") != 0 {
				return fmt.Errorf("%v has a leader", m)
			}
		}
		return nil
	})
}

// StaleTokens are the ways in which a token goes stale. Each returns once the
// tokens issued so far have.
var StaleTokens = map[string]struct {
	Config cluster.Config
	Spoil  func(*testing.T, *cluster.Fixture)
}{
	// Using a simple token renews it, so its expiry cannot be polled for.
	"simple, expired": {cluster.Config{Auth: true, TokenTTL: 3 * time.Second}, func(*testing.T, *cluster.Fixture) { time.Sleep(5 * time.Second) }},
	"JWT, expired":    {cluster.Config{Auth: true, JWT: true, TokenTTL: 4 * time.Second}, func(*testing.T, *cluster.Fixture) { time.Sleep(5 * time.Second) }},
	"JWT, user added": {cluster.Config{Auth: true, JWT: true}, func(_ *testing.T, c *cluster.Fixture) { c.AddUser("new", "password", "x", cluster.Read) }},
}
