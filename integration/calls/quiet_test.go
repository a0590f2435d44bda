package calls

import (
	"context"
	"fmt"
	"math"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestAnOccasionalWriteIsOneRequest(t *testing.T) {
	c := start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady, Auth: true})
	cfg := c.ClientConfig()
	left := noteDepartures(&cfg)
	cli := settled(t, c, cfg)

	// A write that a busy machine makes late does set off probes, so this waits for a run of them.
	cluster.Eventually(t, crowdPatience, func() error {
		for range 3 {
			before := left.count()
			time.Sleep(1500 * time.Millisecond)
			reach(t, c, cli, put, 1)
			if sent := left.count() - before; sent > 1 {
				return fmt.Errorf("a write took %d requests", sent)
			}
		}
		return nil
	})
}

func TestTheLongestHealthIntervalMakesProbesRare(t *testing.T) {
	c := start(t, trio)
	cfg := c.ClientConfig()
	left := noteDepartures(&cfg)
	cli := subject.Start(t, cfg, etcdx.WithHealthInterval(math.MaxInt64))
	watch := kit.Watch(t, cli, "key")
	reach(t, c, cli, put, 1)
	kit.ExpectEvent(t, watch, "v")

	before := left.count()
	time.Sleep(2 * time.Second)
	// The checks of the new connections may still be going on.
	if sent := left.count() - before; sent > 4*len(c.Members) {
		t.Errorf("the client sent %d requests in 2 s", sent)
	}
}

// gRPC logs a warning for each dial that fails.
func TestANameThatDoesNotResolveIsSeldomDialedUntilItIsNeeded(t *testing.T) {
	const pending, settling, window = "pending.invalid:2379", 12 * time.Second, 24 * time.Second
	cluster.Long(t)
	c := start(t, trio)
	var resolves atomic.Bool
	var failedDials atomic.Int64
	cfg := c.ClientConfig()
	cfg.Endpoints[2] = "http://" + pending
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		switch {
		case addr != pending:
		case resolves.Load():
			addr = c.Members[2].Proxy.Addr()
		default:
			failedDials.Add(1)
			return nil, &net.OpError{Op: "dial", Net: "tcp", Err: &net.DNSError{Err: "no such host", Name: "pending.invalid", IsNotFound: true}}
		}
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	})}
	cli := subject.Start(t, cfg)
	kit.Watch(t, cli, "watched")
	callFor := func(d time.Duration) {
		for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(500 * time.Millisecond) {
			reach(t, c, cli, get(), 1)
		}
	}

	callFor(settling)
	before := failedDials.Load()
	callFor(window)
	if n := failedDials.Load() - before; n > 2 {
		t.Errorf("%d dials failed in %v, want five a minute at most", n, window)
	}

	// It takes more than one dial to get through, so the pace must stay quick.
	for _, m := range c.Members[:2] {
		m.Proxy.Refuse()
		m.Proxy.Reset()
	}
	time.Sleep(time.Second)
	resolves.Store(true)
	if _, err := get()(kit.Within(t, 6*time.Second), cli); err != nil {
		t.Errorf("with no other member in reach: %v", err)
	}
}
