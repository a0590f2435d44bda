package leases

import (
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// The proxy renews these leases every 3.5 s, and answers only then. So the pause leaves
// some of them only a second, whatever the client.
func TestAPauseBehindGRPCProxyCostsNoMoreLeasesThanWithClientv3(t *testing.T) {
	long(t)
	const ttl, pause = 10, 5500 * time.Millisecond
	c := startServer(t, cluster.Config{})
	cfg := logged(t, c.ClientConfig())
	cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
	ours, theirs := holdSpread(t, subject.Start(t, cfg), 40, ttl), holdSpread(t, kit.Clientv3.Start(t, cfg), 40, ttl)
	time.Sleep(seconds(ttl) / 2)
	c.Members[0].Proxy.Pause()
	time.Sleep(pause)
	c.Members[0].Proxy.Resume()
	time.Sleep(seconds(ttl) / 2)
	if n, plain := countClosed(ours), countClosed(theirs); n > plain {
		c.fatalUnlessStalled(t, 400*time.Millisecond, "%d channels were closed, and %d of clientv3's", n, plain)
	}
}
