package testbed

import (
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// dialTimeout is long enough for a login on a crowded machine.
const dialTimeout = 10 * time.Second

// Endpoints returns the URLs of the voters' proxies, in order.
func (c *Cluster) Endpoints() (urls []string) {
	for _, m := range c.Voters {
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
	case c.Config.ClientCertAuth:
		cfg.TLS = c.CA.ClientTLS(c.ClientCert)
	case c.Config.TLS:
		cfg.TLS = c.CA.ClientTLS(nil)
	}
	if c.AuthEnabled() {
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
	members := slices.DeleteFunc(slices.Clone(c.Voters), (*Member).suspect)
	if len(members) == 0 {
		members = c.Voters
	}
	if urls := directEndpoints(members); !slices.Equal(urls, c.admin.Endpoints()) {
		c.admin.SetEndpoints(urls...)
	}
}

// Dial returns a client for the harness's own use, which logs in as root when
// it has to.
func (c *Cluster) Dial(urls []string, opts ...grpc.DialOption) (*clientv3.Client, error) {
	cfg := c.ClientConfig()
	cfg.Endpoints = urls
	cfg.Username, cfg.Password = "", ""
	if cfg.TLS != nil {
		cfg.TLS.InsecureSkipVerify = true // Config.ServerCert may be flawed on purpose
	}
	login := c.newLogin()
	cfg.DialOptions = append(login.dialOptions(), grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: 250 * time.Millisecond},
		MinConnectTimeout: c.patience(),
	}))
	cfg.DialOptions = append(cfg.DialOptions, opts...)

	client, err := clientv3.New(cfg)
	if err != nil {
		return nil, fmt.Errorf("connecting to %v: %w", urls, err)
	}
	c.OnClose(func() { _ = client.Close() })
	return client, nil
}
