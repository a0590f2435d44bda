package etcdx

import (
	"context"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/forward"
	"github.com/etcdx/etcdx/internal/lease"
	"github.com/etcdx/etcdx/internal/transport"
)

// New returns a client for cfg, as clientv3.New does, and leaves cfg as it is.
// Blanks around an endpoint and empty entries are ignored.
//
// If cfg.DialTimeout is set, New waits until one endpoint is connected, and
// otherwise returns a [*DialError] with each endpoint's cause. It does not wait
// out the timeout if every endpoint has refused a certificate, or had its own
// refused. The package documentation lists the other differences.
func New(cfg clientv3.Config, opts ...Option) (*clientv3.Client, error) {
	cfg.Endpoints = cleanEndpoints(cfg.Endpoints)
	o := options{Options: transport.Options{HealthInterval: defaultHealthInterval}}
	for _, opt := range opts {
		if opt != nil {
			opt(&o)
		}
	}
	ctx := cfg.Context
	if ctx == nil {
		ctx = context.Background()
	}
	c := &client{observer: o.observer}
	c.cfg = c.bindTLSFiles(cfg)
	c.Client = transport.New(c.cfg, o.Options, c)
	cli, err := c.Start(context.WithValue(ctx, clientKey{}, c), c.wrap)
	if err != nil {
		return nil, c.ToUserError(err)
	}
	return cli, nil
}

// NewFromURL returns a client for one endpoint.
func NewFromURL(url string) (*clientv3.Client, error) {
	return NewFromURLs([]string{url})
}

// NewFromURLs returns a client for several endpoints.
func NewFromURLs(urls []string) (*clientv3.Client, error) {
	return New(clientv3.Config{Endpoints: urls})
}

// NewKV is the counterpart of clientv3.NewKV, which builds on the bare
// connection and so returns errors without a status.
func NewKV(c *clientv3.Client) clientv3.KV {
	return forward.KV(clientv3.NewKV(c), clientOf(c).Finish)
}

func cleanEndpoints(endpoints []string) []string {
	var clean []string
	for _, ep := range endpoints {
		if ep = strings.TrimSpace(ep); ep != "" {
			clean = append(clean, ep)
		}
	}
	return clean
}

// client is what etcdx knows about a clientv3.Client. It travels in the
// client's context, where it is safe from a program that replaces the fields.
type client struct {
	*transport.Client
	cfg    clientv3.Config // zero for a plain clientv3 client
	leases lease.Registry

	observer func(Event) // or nil
	// The log and the observer each have a queue, so that neither holds anything up.
	logged, observed event.Queue
}

type clientKey struct{}

// clientOf returns the state of a client from New, or a stand-in for any other.
func clientOf(cli *clientv3.Client) *client {
	if ctx := cli.Ctx(); ctx != nil {
		// Another client may have been given this one's context.
		if c, ok := ctx.Value(clientKey{}).(*client); ok && c.Serves(cli) {
			return c
		}
	}
	c := new(client)
	c.Client = transport.Adopt(cli, c)
	return c
}

// wrap replaces each of cli's services with etcdx's.
func (c *client) wrap(cli *clientv3.Client) {
	cli.KV = forward.KV(cli.KV, c.Finish)
	cli.Cluster = forward.Cluster(cli.Cluster, c.Finish)
	cli.Maintenance = forward.Maintenance(cli.Maintenance, c.Finish)
	cli.Auth = c.Auth(forward.Auth(cli.Auth, c.Finish))
	// clientv3's watcher and lessor hold nothing until they are first used.
	cli.Watcher = c.newWatcher(cli)
	cli.Lease = c.newLease(cli, true)
}
