package bench

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// BenchmarkPausedMembers gives what a pause of all three members, for 1 s, costs them
// with 1,000 etcdx clients that have one idle watch each. clientv3 sends nothing.
func BenchmarkPausedMembers(b *testing.B) {
	// window is a whole number of the clients' rounds of probes.
	const window = 6 * time.Second
	c := cluster.Start(b, cluster.Config{Size: 3})
	streams := kit.CountRequests(b, "Watch", c.Members...)
	for i := range idleClients {
		kit.Watch(b, connect(b, kit.Etcdx, c), fmt.Sprint(key, i))
	}
	time.Sleep(3 * time.Second) // until all have been idle for a round of probes
	requestsPerClient := func(meanwhile func()) float64 {
		requests, end := kit.CountRequests(b, kit.AnyMethod, c.Members...), time.Now().Add(window)
		meanwhile()
		time.Sleep(time.Until(end))
		return float64(requests.Total()) / idleClients
	}
	pause := func() {
		for _, m := range c.Members {
			m.Freeze()
		}
		time.Sleep(time.Second)
		for _, m := range c.Members {
			m.Thaw()
		}
	}

	atRest, opened := requestsPerClient(func() {}), streams.Total()
	var during, after float64
	for b.Loop() {
		during += requestsPerClient(pause) - atRest
		after += requestsPerClient(func() {}) - atRest
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(atRest/window.Seconds(), "requests/client/s")
	b.ReportMetric(during/float64(b.N), "more-requests/client")
	b.ReportMetric(after/float64(b.N), "more-requests-later/client")
	b.ReportMetric(float64(opened-idleClients), "moves-at-start")
	b.ReportMetric(float64(streams.Total()-opened)/float64(b.N), "moves/pause")
	requireWatches(b, c, idleClients)
}

// BenchmarkBurstCPURatio compares the client's CPU for 10,000 Gets at once, over 50
// endpoints. A dialer leads those to three members.
func BenchmarkBurstCPURatio(b *testing.B) {
	const calls, endpoints = 10_000, 50
	c := oneZone.start(b)
	cfg, addrs := c.ClientConfig(), make(map[string]string)
	for i := range endpoints {
		addrs[fmt.Sprint("member-", i)] = kit.HostPort(c.Members[i%len(c.Members)].DirectEndpoint())
	}
	cfg.Endpoints = slices.Collect(maps.Keys(addrs))
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, name string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", addrs[name])
	})}
	takeTurns(b, func() time.Duration { return clientCPU(b) }, func(k kit.Kind) func() {
		cli := k.Start(b, cfg)
		return func() { load{calls, get}.burst(b, cli) }
	})
}
