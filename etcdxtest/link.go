package etcdxtest

import (
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/testbed"
	"github.com/etcdx/etcdx/internal/testbed/proxy"
)

// A Link is one program's own way to all members of a [Cluster], which can be cut while
// other programs carry on. Its methods may be called from any goroutine.
type Link struct {
	bed     *testbed.Cluster
	proxies []*proxy.Proxy // one for each member
}

// NewLink returns a link that works until it is cut, and closes when the test ends.
func (c *Cluster) NewLink() *Link {
	c.t.Helper()
	l := &Link{bed: c.bed}
	for _, m := range c.bed.Voters {
		p, err := proxy.New(m.Proxy.Addr())
		check(c.t, err)
		c.bed.OnClose(p.Close)
		l.proxies = append(l.proxies, p)
	}
	return l
}

// Config is [Cluster.Config], with endpoints that lead through the link. A client that
// syncs its endpoints learns the members' own, and leaves the link.
func (l *Link) Config() clientv3.Config {
	cfg := l.bed.ClientConfig()
	for i, p := range l.proxies {
		cfg.Endpoints[i] = l.bed.ClientURL(p.Addr())
	}
	return cfg
}

// Cut lets nothing through, on old connections or new ones, and closes none, as in a partition.
func (l *Link) Cut() {
	for _, p := range l.proxies {
		p.Pause()
	}
}

// Heal undoes Cut. What was sent meanwhile arrives late, as TCP would have it.
func (l *Link) Heal() {
	for _, p := range l.proxies {
		p.Resume()
	}
}
