package sidebyside

import (
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// A side is the clients of one kind, with a link of their own to each endpoint.
type side struct {
	kind  kit.Kind
	cfg   clientv3.Config
	links []*proxy.Proxy
	auth  bool

	// The busy clients hold the watches and the leases, and make every sort of call.
	clients  []*clientv3.Client
	requests *requestCounter
}

func newSide(t *testing.T, c *cluster.Fixture, setup setup, kind kit.Kind) *side {
	s := &side{kind: kind, cfg: c.ClientConfig(), auth: setup.auth(), requests: newRequestCounter()}
	s.cfg.Endpoints, s.cfg.DialTimeout = nil, patience
	for _, m := range c.Members[:setup.links()] {
		target := m.Proxy
		if *grpcProxy {
			target = c.StartGRPCProxy().Proxy
		}
		link := proxy.Start(t, target.Addr())
		s.links, s.cfg.Endpoints = append(s.links, link), append(s.cfg.Endpoints, "http://"+link.Addr())
	}
	for range setup.clients {
		s.clients = append(s.clients, s.connect(t, s.requests))
	}
	return s
}

// connect returns a new client. It tries again, since clientv3 gives up on a login that meets an election.
func (s *side) connect(t *testing.T, counter *requestCounter) (cli *clientv3.Client) {
	cfg := s.cfg
	cfg.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(counter)}
	cluster.Eventually(t, patience, func() (err error) {
		cli, err = s.kind(cfg)
		return err
	})
	t.Cleanup(func() { _ = cli.Close() })
	return cli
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

func (s *side) impair(step step, p plan) {
	switch step.action {
	case slowDown:
		s.links[step.target].Delay((p.roundTrips[step.target] + slowerBy) / 2)
	case speedUp:
		s.links[step.target].Delay(p.roundTrips[step.target] / 2)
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
