package leases

import (
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// The proxy renews these leases every 3.5 s, and answers only then. So the pause leaves
// some of them only a second, if their TTL counts from a renewal that was repeated.
func TestAPauseBehindGRPCProxyCostsNoLease(t *testing.T) {
	long(t)
	const ttl, pause = 10, 5 * time.Second
	c := startServer(t, cluster.Config{})
	cfg := logged(t, c.ClientConfig())
	cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
	leases := holdSpread(t, subject.Start(t, cfg), 40, ttl)
	time.Sleep(13 * time.Second) // for the renewals to drift out of step with the proxy's
	c.Members[0].Proxy.Pause()
	time.Sleep(pause)
	c.Members[0].Proxy.Resume()
	c.expectKept(t, seconds(ttl)/2, leases...)
}
