package leases

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, 12) }

// A held lease is one that is being kept alive.
type held struct {
	id       clientv3.LeaseID
	renewals <-chan *clientv3.LeaseKeepAliveResponse
}

// closed empties the channel, and reports whether it has been closed.
func (h held) closed() bool {
	for {
		select {
		case _, open := <-h.renewals:
			if !open {
				return true
			}
		default:
			return false
		}
	}
}

func grant(t *testing.T, cli *clientv3.Client, ttl int64) clientv3.LeaseID {
	t.Helper()
	resp, err := cli.Grant(kit.Bounded(t), ttl)
	kit.Check(t, err)
	return resp.ID
}

func keep(ctx context.Context, t *testing.T, cli *clientv3.Client, id clientv3.LeaseID) held {
	t.Helper()
	renewals, err := cli.KeepAlive(ctx, id)
	kit.Check(t, err)
	return held{id, renewals}
}

// hold grants a lease, keeps it alive, and returns after its first renewal.
func hold(t *testing.T, cli *clientv3.Client, ttl int64) held {
	t.Helper()
	h := keep(t.Context(), t, cli, grant(t, cli, ttl))
	kit.Receive(t, h.renewals)
	return h
}

// holdSpread holds n leases, which it spreads over a third of their TTL. It returns once
// each has been renewed or closed.
func holdSpread(t *testing.T, cli *clientv3.Client, n int, ttl int64) (leases []held) {
	t.Helper()
	for range n {
		leases = append(leases, keep(t.Context(), t, cli, grant(t, cli, ttl)))
		time.Sleep(seconds(ttl) / 3 / time.Duration(n))
	}
	for _, h := range leases {
		kit.Next(t, h.renewals)
	}
	return leases
}

func countClosed(leases []held) int {
	return len(leases) - len(slices.DeleteFunc(slices.Clone(leases), held.closed))
}

// A server is a cluster that suffers no fault, so that any stall in it is the machine's.
type server struct {
	*cluster.Fixture
	longestStall atomic.Int64
}

// startServer also reads from the cluster all the time, past the proxies, to measure stalls.
func startServer(t *testing.T, cfg cluster.Config) *server {
	s := &server{Fixture: cluster.Start(t, cfg)}
	var reading sync.WaitGroup
	t.Cleanup(reading.Wait)
	reading.Go(func() {
		const gap = 50 * time.Millisecond
		for t.Context().Err() == nil {
			began := time.Now()
			time.Sleep(gap)
			_, _ = s.Admin().Get(t.Context(), "absent")
			s.longestStall.Store(max(s.longestStall.Load(), int64(time.Since(began)-gap)))
		}
	})
	return s
}

// fatalUnlessStalled is for channels that have closed. A test leaves its leases only so
// much slack, and a machine that has used that up has made an outage of its own.
func (s *server) fatalUnlessStalled(t *testing.T, slack time.Duration, format string, args ...any) {
	t.Helper()
	if stall := time.Duration(s.longestStall.Load()); stall > slack {
		t.Skipf("%s, but the machine stalled for %v", fmt.Sprintf(format, args...), stall)
	}
	t.Fatalf(format, args...)
}

// expectKept requires the leases to be open, and alive, after d.
func (s *server) expectKept(t *testing.T, d time.Duration, leases ...held) {
	t.Helper()
	time.Sleep(d)
	if n := countClosed(leases); n > 0 {
		s.fatalUnlessStalled(t, 400*time.Millisecond, "%d of %d channels were closed", n, len(leases))
	}
	expectAlive(t, s.Fixture, leases)
}

func expectAlive(t *testing.T, c *cluster.Fixture, leases []held) {
	t.Helper()
	for _, h := range leases {
		resp, err := c.Admin().TimeToLive(kit.Bounded(t), h.id)
		kit.Check(t, err)
		if resp.TTL < 0 {
			t.Fatalf("lease %x is gone, and its channel is open", h.id)
		}
	}
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }

// long marks a test that waits through several TTLs, beside the others.
func long(t *testing.T) {
	t.Helper()
	cluster.Long(t)
	kit.SkipBehindProxy(t, "is not on the path that this test lays out")
	t.Parallel()
}

// configFor returns the client's configuration: with auth on, that of a user who may
// use the keys under "mine", and so not the key of a quorum read.
func configFor(c *cluster.Fixture, auth bool) clientv3.Config {
	if auth {
		return c.AddUser("user", "password", "mine", cluster.ReadWrite)
	}
	return c.ClientConfig()
}

// logged returns cfg with a log that is shown if the test fails. It says why a lease was lost.
func logged(t *testing.T, cfg clientv3.Config) clientv3.Config {
	core, logs := observer.New(zap.InfoLevel)
	cfg.Logger = zap.New(core)
	t.Cleanup(func() {
		for _, line := range logs.All() {
			t.Log(line.Time.Format(time.StampMilli), line.Message, line.ContextMap())
		}
	})
	return cfg
}
