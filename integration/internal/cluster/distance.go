package cluster

import "time"

// DelayPeers holds all traffic between members for d in each direction.
func (c *Cluster) DelayPeers(d time.Duration) {
	for _, m := range c.all() {
		m.PeerProxy.Delay(d)
	}
}

// DelayClients holds all traffic between clients and members for d in each direction.
// [Member.Proxy] can then set one member apart.
func (c *Cluster) DelayClients(d time.Duration) {
	for _, m := range c.all() {
		m.Proxy.Delay(d)
	}
}

// PeerBytes returns how much the members have sent to each other so far.
func (c *Cluster) PeerBytes() (n int64) {
	for _, m := range c.all() {
		stats := m.PeerProxy.Stats()
		n += stats.BytesToServer + stats.BytesToClient
	}
	return n
}
