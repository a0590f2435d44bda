package integration

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// withAndWithoutAuth runs test twice, each time on a cluster of its own.
func withAndWithoutAuth(t *testing.T, cfg cluster.Config, test func(*testing.T, *cluster.Fixture)) {
	t.Parallel()
	for _, cfg.Auth = range []bool{false, true} {
		cfg := cfg
		t.Run(fmt.Sprintf("auth=%t", cfg.Auth), func(t *testing.T) {
			t.Parallel()
			test(t, cluster.Start(t, cfg))
		})
	}
}

// startOn returns a client whose first streams go to m. Call spread once they
// are open, to give it the other members too.
func startOn(t *testing.T, c *cluster.Fixture, m *cluster.Member, cfg clientv3.Config, opts ...etcdx.Option) (cli *clientv3.Client, spread func()) {
	t.Helper()
	cfg.Endpoints = []string{m.Endpoint()}
	cli = subject.Start(t, cfg, opts...)
	return cli, func() { cli.SetEndpoints(c.Endpoints()...) }
}

// fronts returns the proxies that the client under test connects to.
func fronts(c *cluster.Fixture) []*proxy.Proxy {
	if c.GRPCProxy != nil {
		return []*proxy.Proxy{c.GRPCProxy.Proxy}
	}
	var all []*proxy.Proxy
	for _, m := range c.Members {
		all = append(all, m.Proxy)
	}
	return all
}

func eachFront(c *cluster.Fixture, fault func(*proxy.Proxy)) {
	for _, p := range fronts(c) {
		fault(p)
	}
}

// put writes past the client under test, and returns the revision.
func put(t *testing.T, c *cluster.Fixture, key, value string) int64 {
	t.Helper()
	resp, err := c.Admin().Put(kit.Bounded(t), key, value)
	kit.Check(t, err)
	return resp.Header.Revision
}

// expectEnd requires the next response to be the last, and returns its error.
func expectEnd(t *testing.T, ch clientv3.WatchChan) error {
	t.Helper()
	resp, ok := kit.Next(t, ch)
	if !ok || resp.Err() == nil {
		t.Fatalf("got %+v (open: %t), want a final error", resp, ok)
	}
	if _, ok := kit.Next(t, ch); ok {
		t.Fatal("the channel stayed open after its error")
	}
	return resp.Err()
}

type renewals = <-chan *clientv3.LeaseKeepAliveResponse

// hold grants a lease, keeps it alive, and returns after the first renewal.
func hold(ctx context.Context, t *testing.T, lease clientv3.Lease, ttl int64) (*clientv3.LeaseKeepAliveResponse, renewals) {
	t.Helper()
	grant, err := lease.Grant(kit.Bounded(t), ttl)
	kit.Check(t, err)
	ch, err := lease.KeepAlive(ctx, grant.ID)
	kit.Check(t, err)
	first, ok := kit.Next(t, ch)
	if !ok {
		t.Fatal("the lease was never renewed")
	}
	return first, ch
}

// expectKept requires each lease to be renewed after it would have expired, had
// renewals stopped at since. It returns the latest renewal.
func expectKept(t *testing.T, since time.Time, leases ...renewals) (last *clientv3.LeaseKeepAliveResponse) {
	t.Helper()
	for i, ch := range leases {
		for {
			var ok bool
			if last, ok = kit.Next(t, ch); !ok {
				t.Fatalf("lease %d was lost", i)
			}
			if len(ch) == 0 && time.Since(since) > time.Duration(last.TTL)*time.Second {
				break
			}
		}
	}
	// A lost lease's channel may have held old renewals.
	for i, ch := range leases {
		select {
		case _, ok := <-ch:
			if !ok {
				t.Fatalf("lease %d was lost", i)
			}
		default:
		}
	}
	return last
}

func expectClosed(t *testing.T, ch renewals) {
	t.Helper()
	for deadline := time.Now().Add(kit.Patience); time.Now().Before(deadline); {
		if _, ok := kit.Next(t, ch); !ok {
			return
		}
	}
	t.Fatal("the lease is still being renewed")
}

func passThrough(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoker(ctx, method, req, reply, cc, opts...)
}

// probeCalls stands in for a method, to count the calls that etcdx makes for itself.
const probeCalls = "probes"

// A tally counts the calls and streams that a client starts, by method.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func countCalls(cfg *clientv3.Config) *tally {
	n := &tally{counts: make(map[string]int)}
	add := func(method string) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.counts[method]++
	}
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if add(method); etcdx.IsProbe(ctx) {
				add(probeCalls)
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			add(method)
			return streamer(ctx, desc, cc, method, opts...)
		}))
	return n
}

func (n *tally) of(method string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.counts[method]
}

// A tap stands in for RecvMsg on the streams of one method.
type tap struct {
	grpc.ClientStream
	recv func(grpc.ClientStream, any) error
}

func (s tap) RecvMsg(m any) error { return s.recv(s.ClientStream, m) }

func tapStreams(cfg *clientv3.Config, tapped string, recv func(grpc.ClientStream, any) error) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			s, err := streamer(ctx, desc, cc, method, opts...)
			if err != nil || method != tapped {
				return s, err
			}
			return tap{s, recv}, nil
		}))
}

// A fault makes a member useless, until it is undone.
type fault struct {
	name    string
	inflict func(*cluster.Member)
	undo    func(*cluster.Member) error
}

var (
	kill    = fault{"killed", (*cluster.Member).Kill, (*cluster.Member).Restart}
	freeze  = fault{"frozen", (*cluster.Member).Freeze, func(m *cluster.Member) error { m.Thaw(); return nil }}
	isolate = fault{"isolated", (*cluster.Member).Isolate, func(m *cluster.Member) error { m.Rejoin(); return nil }}
)
