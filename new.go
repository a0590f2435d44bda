package etcdx

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/forward"
	"github.com/etcdx/etcdx/internal/pool"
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
	c := newClient(cfg, opts)
	cli, err := c.start()
	if err != nil {
		c.pool.Release()
		return nil, c.present(err)
	}
	if cfg.AutoSyncInterval != 0 {
		go newAutoSync(c).run()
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
	return forward.KV(clientv3.NewKV(c), clientOf(c).finish)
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

// start builds the clientv3 client, wraps it and waits for what New waits for.
func (c *client) start() (*clientv3.Client, error) {
	cfg := c.cfg
	if cfg.Context == nil {
		cfg.Context = context.Background()
	}
	cfg.Context = context.WithValue(cfg.Context, clientKey{}, c)
	// Both of these would run before the wrappers are in place.
	cfg.AutoSyncInterval, cfg.RejectOldCluster = 0, false

	balanced := !pool.ChoosesPolicy(cfg.DialOptions)
	cfg.DialOptions = c.dialOptions(balanced, true)

	deadline := time.Now().Add(cfg.DialTimeout)
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, withoutPassword(err, cfg.Endpoints)
	}
	// clientv3 reads this slice again for each connection that Dial, Status and
	// their like make. Those must not pose as the main one.
	copy(cfg.DialOptions, c.dialOptions(balanced, false))
	if !balanced {
		cli.GetLogger().Info("etcdx: member health is off, because DialOptions choose their own balancer")
	}
	c.wrap(cli)

	if c.waitsForConnection() {
		ctx, cancel := context.WithDeadline(cli.Ctx(), deadline)
		err = c.awaitFirstConnection(ctx)
		cancel()
	}
	if err == nil && c.cfg.RejectOldCluster {
		err = c.checkVersions(cli)
	}
	if err != nil {
		_ = cli.Close()
		return nil, err
	}
	return cli, nil
}

// withoutPassword replaces gRPC's error for a first endpoint that it cannot
// parse, if that would quote a password.
func withoutPassword(err error, endpoints []string) error {
	if _, ok := errors.AsType[*url.Error](err); ok && len(endpoints) > 0 {
		if safe := cause.Redact(endpoints[0], endpoints[0]); safe != endpoints[0] {
			return &url.Error{Op: "parse", URL: safe, Err: errors.New("invalid endpoint")}
		}
	}
	return err
}

// dialOptions returns the options for the main connection or for any other. Both
// lists have the same length.
func (c *client) dialOptions(balanced, main bool) []grpc.DialOption {
	var pings grpc.DialOption = grpc.EmptyDialOption{}
	if main && balanced && c.healthInterval > 0 && c.cfg.DialKeepAliveTime <= 0 {
		pings = pool.Pings()
	}
	// The caller's come second, so that they override the first two, and their
	// chained interceptors run inside these.
	opts := slices.Concat([]grpc.DialOption{
		pings,
		pool.ShortBackoff(),
		grpc.WithChainUnaryInterceptor(c.interceptUnary),
		grpc.WithChainStreamInterceptor(c.interceptStream),
	}, c.cfg.DialOptions)
	switch {
	case !balanced:
		return opts
	case main:
		return append(opts, grpc.WithDisableServiceConfig(), c.pool.Main())
	default:
		return append(opts, grpc.WithDisableServiceConfig(), pool.Side())
	}
}

func (c *client) wrap(cli *clientv3.Client) {
	c.attach(cli)
	cli.KV = forward.KV(cli.KV, c.finish)
	cli.Cluster = forward.Cluster(cli.Cluster, c.finish)
	cli.Maintenance = forward.Maintenance(cli.Maintenance, c.finish)
	cli.Auth = &auth{Auth: forward.Auth(cli.Auth, c.finish), bare: cli.Auth, c: c}
	// clientv3's watcher and lessor hold nothing until they are first used.
	cli.Watcher = c.newWatcher()
	cli.Lease = c.newLease(true)
}

func (c *client) waitsForConnection() bool {
	return c.cfg.DialTimeout > 0 && !c.lazyDial
}

// awaitFirstConnection is WaitReady for New, where a Config.Context that was
// canceled is no failure to dial.
func (c *client) awaitFirstConnection(ctx context.Context) error {
	err := c.waitReady(ctx)
	if err != nil && errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return err
}
