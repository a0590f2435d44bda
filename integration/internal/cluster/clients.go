package cluster

import (
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
)

// dialTimeout is long enough for a login on a crowded machine.
const dialTimeout = 10 * time.Second

// Endpoints returns the URLs for the client under test: each voter's proxy in
// the order of Members, or the one grpc-proxy if ThroughGRPCProxy.
func (c *Cluster) Endpoints() []string {
	if c.GRPCProxy != nil {
		return []string{c.GRPCProxy.Endpoint()}
	}
	return endpoints(c.Members)
}

func endpoints(members []*Member) (urls []string) {
	for _, m := range members {
		urls = append(urls, m.Endpoint())
	}
	return urls
}

func directEndpoints(members []*Member) (urls []string) {
	for _, m := range members {
		urls = append(urls, m.DirectEndpoint())
	}
	return urls
}

// ClientConfig returns a fresh configuration for the client under test. It has
// Endpoints, the TLS settings that the cluster needs, root's login if auth is
// on, a DialTimeout of 10 s and a silent logger.
func (c *Cluster) ClientConfig() clientv3.Config {
	cfg := clientv3.Config{Endpoints: c.Endpoints(), DialTimeout: dialTimeout, Logger: zap.NewNop()}
	switch {
	case c.cfg.ClientCertAuth:
		cfg.TLS = c.CA.ClientTLS(c.ClientCert)
	case c.cfg.TLS:
		cfg.TLS = c.CA.ClientTLS(nil)
	}
	if c.authEnabled() {
		cfg.Username, cfg.Password = RootUser, RootPassword
	}
	return cfg
}

// Admin returns a plain clientv3 client, logged in as root, that bypasses the
// client proxies. The cluster owns it.
//
// It sends no new call to a member that is under a fault, and goes
// back to that member once Leader has seen it recover. A write during an election
// can still be lost, so call Leader first if the leader was hit.
func (c *Cluster) Admin() *clientv3.Client { return c.admin }

// steerAdmin points Admin at the members that are known to work, or at all of
// them if there is none.
func (c *Cluster) steerAdmin() {
	c.steering.Lock()
	defer c.steering.Unlock()
	members := slices.DeleteFunc(slices.Clone(c.Members), (*Member).suspect)
	if len(members) == 0 {
		members = c.Members
	}
	if urls := directEndpoints(members); !slices.Equal(urls, c.admin.Endpoints()) {
		c.admin.SetEndpoints(urls...)
	}
}

// dial returns a client for the harness's own use, which logs in as root when
// it has to.
func (c *Cluster) dial(urls []string, opts ...grpc.DialOption) (*clientv3.Client, error) {
	cfg := c.ClientConfig()
	cfg.Endpoints = urls
	cfg.Username, cfg.Password = "", ""
	if cfg.TLS != nil {
		cfg.TLS.InsecureSkipVerify = true // Config.ServerCert may be flawed on purpose
	}
	login := c.newLogin()
	cfg.DialOptions = append(login.dialOptions(), grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: 250 * time.Millisecond},
		MinConnectTimeout: patience,
	}))
	cfg.DialOptions = append(cfg.DialOptions, opts...)

	client, err := clientv3.New(cfg)
	if err != nil {
		return nil, fmt.Errorf("connecting to %v: %w", urls, err)
	}
	c.onClose(func() { _ = client.Close() })
	return client, nil
}

// awaitServing waits until p answers gRPC at url. A member listens long before
// that, but answers only once it has joined its cluster.
func (c *Cluster) awaitServing(p *process, url string) (*clientv3.Client, error) {
	client, err := c.dial([]string{url})
	if err != nil {
		return nil, err
	}
	conn := client.ActiveConnection()
	conn.Connect()
	return client, p.await(func() error {
		if state := conn.GetState(); state != connectivity.Ready {
			return fmt.Errorf("connection to %s is %v", url, state)
		}
		return nil
	})
}
