package soak

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/url"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

var (
	duration        = flag.Duration("duration", 0, "start new rounds for this long; the default is one round")
	seed            = flag.Uint64("seed", 0, "seed of the faults and the workload; the default is a random one")
	jwt             = flag.Bool("jwt", false, "have the members issue signed tokens instead of simple ones")
	electionTimeout = flag.Duration("election", cluster.ElectionTimeout(), "the members' election timeout; their faults last in proportion")
	spinners        = flag.Int("starve", 0, "starve the clients: run on one thread, beside so many goroutines that spin")
)

const (
	clientCount = 3
	// patience bounds each wait for something that must happen.
	patience = time.Minute
)

func TestSoak(t *testing.T) {
	if *duration == 0 {
		cluster.Long(t)
	}
	seed := *seed
	if seed == 0 {
		seed = rand.Uint64()
	}
	t.Logf("repeat with -seed %d", seed)
	random := rand.New(rand.NewPCG(seed, 0))

	auth := !cluster.ThroughGRPCProxy() // which renews no lease with auth on
	c := cluster.Start(t, cluster.Config{Size: 3, TLS: true, Auth: auth, JWT: *jwt, Fsync: true, ElectionTimeout: *electionTimeout})
	awaitAnswers(t, c.Admin(), len(c.Members)) // so that the harness's own connections are counted
	withoutClients := measureFootprint()
	var clients []*client
	for i := range clientCount {
		clients = append(clients, newClient(t, c, fmt.Sprintf("c%d", i)))
	}
	withIdleClients := measureFootprint()

	var overlaps []error
	for n, start := 1, time.Now(); n == 1 || time.Since(start) < *duration; n++ {
		r := newRound(t, c, clients, n, fork(random))
		r.run()
		if t.Failed() {
			return
		}
		overlaps = append(overlaps, r.lock.overlaps...)
	}

	t.Run("no lock has two holders", func(t *testing.T) {
		if !hasFix(c, 31, 13) {
			t.Skipf("in etcd %v, a deposed leader can revoke leases that its successor has renewed (%d overlaps)", c.Version, len(overlaps))
		}
		report(t, overlaps)
	})
	if !ordersProgress(c) {
		t.Run("progress follows events", func(t *testing.T) {
			t.Skipf("in etcd %v, a progress response can overtake events, so they were ignored", c.Version)
		})
	}
	if cluster.ThroughGRPCProxy() {
		t.Run("watches share a range", func(t *testing.T) {
			t.Skip("grpc-proxy skips events when it merges watches, so each had a range of its own")
		})
	}
	t.Run("goroutines and heap come back", func(t *testing.T) {
		for _, cli := range clients {
			cli.connectToAll(t)
		}
		withIdleClients.awaitReturn(t, "with the clients idle")
		for _, cli := range clients {
			_ = cli.Close()
		}
		withoutClients.awaitReturn(t, "with the clients closed")
	})
}

// hasFix reports whether the members have a fix that came with these patch
// releases of etcd 3.4 and 3.5.
func hasFix(c *cluster.Fixture, in34, in35 int64) bool {
	return c.AtLeast(3, 5, in35) || c.AtLeast(3, 4, in34) && !c.AtLeast(3, 5, 0)
}

// A client has a proxy of its own before each endpoint, so that it can be cut
// off while the others carry on.
type client struct {
	*clientv3.Client
	name  string
	links []*proxy.Proxy
}

func newClient(t *testing.T, c *cluster.Fixture, name string) *client {
	cli := &client{name: name}
	cfg := c.ClientConfig()
	for i, endpoint := range cfg.Endpoints {
		u, err := url.Parse(endpoint)
		if err != nil {
			t.Fatal(err)
		}
		link := proxy.Start(t, u.Host)
		cli.links = append(cli.links, link)
		u.Host = link.Addr()
		cfg.Endpoints[i] = u.String()
	}
	cli.Client = subject.Start(t, cfg)
	cli.connectToAll(t)
	return cli
}

func (c *client) eachLink(f func(*proxy.Proxy)) {
	for _, link := range c.links {
		f(link)
	}
}

// connectToAll waits until every endpoint has answered a call.
func (c *client) connectToAll(t *testing.T) {
	t.Helper()
	awaitAnswers(t, c.Client, len(c.links))
}

// awaitAnswers waits until so many members have answered a call.
func awaitAnswers(t *testing.T, c *clientv3.Client, members int) {
	t.Helper()
	answered := make(map[uint64]bool)
	cluster.Eventually(t, patience, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), longestCall)
		defer cancel()
		resp, err := c.Get(ctx, "absent")
		if err != nil {
			return err
		}
		if answered[resp.Header.MemberId] = true; len(answered) < members {
			return fmt.Errorf("the client reaches %d of %d members", len(answered), members)
		}
		return nil
	})
}

// report fails the test with the first few of problems, since one bug makes many.
func report(t *testing.T, problems []error) {
	t.Helper()
	const shown = 3
	for _, err := range problems[:min(len(problems), shown)] {
		t.Error(err)
	}
	if len(problems) > shown {
		t.Errorf("and %d more like these", len(problems)-shown)
	}
}

// fork returns a source for another goroutine.
func fork(random *rand.Rand) *rand.Rand {
	return rand.New(rand.NewPCG(random.Uint64(), random.Uint64()))
}

func between(random *rand.Rand, shortest, longest time.Duration) time.Duration {
	return shortest + time.Duration(random.Int64N(int64(longest-shortest)))
}

// pause waits for d, and reports whether ctx is still alive.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
