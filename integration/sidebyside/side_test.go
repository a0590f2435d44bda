package sidebyside

import (
	"context"
	"path"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// A side is the clients of one kind, with a link of their own to each endpoint.
type side struct {
	clients  []*clientv3.Client
	links    []*proxy.Proxy
	auth     bool
	requests requestCounter
}

func newSide(t *testing.T, c *cluster.Fixture, setup setup, kind kit.Kind) *side {
	s := &side{auth: setup.auth, requests: requestCounter{probes: counts{}, others: counts{}}}
	cfg := c.ClientConfig()
	cfg.Endpoints, cfg.DialOptions = nil, []grpc.DialOption{grpc.WithStatsHandler(&s.requests)}
	for _, m := range c.Members[:setup.links()] {
		target := m.Proxy
		if *grpcProxy {
			target = c.StartGRPCProxy().Proxy
		}
		link := proxy.Start(t, target.Addr())
		s.links, cfg.Endpoints = append(s.links, link), append(cfg.Endpoints, "http://"+link.Addr())
	}
	for range setup.clients {
		s.clients = append(s.clients, kind.Start(t, cfg))
	}
	return s
}

// client shares out numbered work among the clients.
func (s *side) client(n int) *clientv3.Client { return s.clients[n%len(s.clients)] }

// shape gives the links the plan's round trips, and the bandwidth that they share.
func (s *side) shape(p plan) {
	var shared *proxy.Bottleneck
	if p.bytesPerSecond > 0 {
		shared = proxy.NewBottleneck(p.bytesPerSecond)
	}
	for i, link := range s.links {
		link.Delay(p.roundTrips[i] / 2)
		link.Share(shared)
	}
}

// mend undoes shape.
func (s *side) mend() { s.shape(plan{roundTrips: make([]time.Duration, len(s.links))}) }

func (s *side) impair(step step) {
	switch step.action {
	case pause:
		s.links[step.target].Pause()
	case resume:
		s.links[step.target].Resume()
	case reset:
		for _, link := range s.links {
			link.Reset()
		}
	}
}

// A requestCounter is a stats handler. It counts the calls and streams that go out on
// a connection, whoever made them, apart from the witness's.
type requestCounter struct {
	mu             sync.Mutex
	probes, others counts
}

// counts are by method.
type counts map[string]int

func (c counts) total() (sum int) {
	for _, n := range c {
		sum += n
	}
	return sum
}

func (*requestCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*requestCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*requestCounter) HandleConn(context.Context, stats.ConnStats)                       {}

func (c *requestCounter) HandleRPC(ctx context.Context, s stats.RPCStats) {
	out, sent := s.(*stats.OutHeader)
	if !sent || ctx.Value(witnessKey{}) != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if etcdx.IsProbe(ctx) {
		c.probes[path.Base(out.FullMethod)]++
	} else {
		c.others[path.Base(out.FullMethod)]++
	}
}

// take returns the counts, and starts them afresh.
func (c *requestCounter) take() (probes, others counts) {
	c.mu.Lock()
	defer c.mu.Unlock()
	probes, others = c.probes, c.others
	c.probes, c.others = counts{}, counts{}
	return probes, others
}
