package cluster

import (
	"errors"

	"github.com/etcdx/etcdx/integration/internal/gateway"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// A Balancer is one address that gives each new TCP connection to the next voter,
// in the order of Members, through that member's Proxy.
type Balancer struct {
	// Proxy stands between the balancer and its clients.
	Proxy *proxy.Proxy

	cluster  *Cluster
	balancer *proxy.Balancer
}

// StartBalancer starts a TCP balancer, which closes with the cluster.
func (c *Cluster) StartBalancer() (*Balancer, error) {
	b, err := proxy.NewBalancer(c.proxyAddrs()...)
	if err != nil {
		return nil, err
	}
	c.OnClose(b.Close)
	return &Balancer{Proxy: b.Proxy, cluster: c, balancer: b}, nil
}

// Endpoint returns the URL that reaches the balancer.
func (b *Balancer) Endpoint() string { return b.cluster.ClientURL(b.Proxy.Addr()) }

// Drop sends no more new connections to m. Current ones carry on.
func (b *Balancer) Drop(m *Member) { b.balancer.Drop(m.Proxy.Addr()) }

// Add undoes Drop.
func (b *Balancer) Add(m *Member) { b.balancer.Add(m.Proxy.Addr()) }

// StartGateway starts a gateway that routes each gRPC call to the next voter, in
// the order of Members, through that member's Proxy. It closes with the cluster.
func (c *Cluster) StartGateway(rules gateway.Rules) (*gateway.Gateway, error) {
	if c.Config.TLS {
		return nil, errors.New("starting a gateway: it cannot reach members that serve TLS")
	}
	g, err := gateway.New(rules, c.proxyAddrs()...)
	if err != nil {
		return nil, err
	}
	c.OnClose(g.Close)
	return g, nil
}

func (c *Cluster) proxyAddrs() (addrs []string) {
	for _, m := range c.Members {
		addrs = append(addrs, m.Proxy.Addr())
	}
	return addrs
}
