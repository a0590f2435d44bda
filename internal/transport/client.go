// Package transport is what stands between clientv3 and gRPC in an etcdx client:
// the interceptors, the opening of streams, and what clientv3.New does besides dialing.
// It wires up packages login and sidecall, and knows nothing of resume points or leases.
package transport

import (
	"context"
	"errors"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/login"
	"github.com/etcdx/etcdx/internal/sidecall"
	"github.com/etcdx/etcdx/internal/stream"
)

// defaultOpenTimeout stands in for an unset DialTimeout, as it does in
// clientv3's lease client.
const defaultOpenTimeout = 5 * time.Second

// Options are the choices that the root package's options make.
type Options struct {
	PlainErrors    bool
	DeadlineCauses bool
	LazyDial       bool
	HealthInterval time.Duration
	// Only, if set, is the one endpoint to connect to. The first of Config.Endpoints
	// still decides on TLS. It takes LazyDial, and no password.
	Only string
}

// A Client is etcdx's state for one clientv3.Client.
type Client struct {
	*sidecall.Caller
	logins *login.Keeper

	opts  Options
	front Front
	cfg   clientv3.Config // the caller's; zero for a plain clientv3 client
	pool  *balancer.Pool  // nil until Start
	// balanced is set if the balancer is in place, and monitored if it checks health.
	balanced, monitored bool
	adopted             bool // it stands in for a plain clientv3 client
	invocations         sync.Pool

	// cli is nil until clientv3.New has returned. conn is set earlier if clientv3.New logs in,
	// and stays nil on a client that is embedded in a server.
	cli  atomic.Pointer[clientv3.Client]
	conn atomic.Pointer[grpc.ClientConn]
	// dialed is closed once conn is set. Probes wait for it, because a dial with grpc.WithBlock
	// connects, and so starts probes, before conn is set.
	dialed chan struct{}
	// lifetime ends after Close, on a client from New. The client's own context
	// also ends with Config.Context, which watches and leases outlive.
	lifetime context.Context
	end      context.CancelFunc

	// newTokenRefusals counts how many of clientv3's own watch streams in a row have had a newly
	// issued token refused.
	newTokenRefusals atomic.Int32
	hedges           stream.Budget
}

// New returns the state for a client that Start will build.
func New(cfg clientv3.Config, opts Options, front Front) *Client {
	c := &Client{cfg: cfg, opts: opts, front: front, dialed: make(chan struct{})}
	c.lifetime, c.end = context.WithCancel(context.Background())
	c.initOwnCalls()
	return c
}

// Adopt returns a stand-in for a plain clientv3 client. It has the default
// options, and knows no members.
func Adopt(cli *clientv3.Client, front Front) *Client {
	c := &Client{front: front, pool: new(balancer.Pool), lifetime: context.Background(), adopted: true}
	c.initOwnCalls()
	c.cli.Store(cli)
	c.conn.Store(cli.ActiveConnection())
	return c
}

// Start builds the clientv3 client, with ctx as its Config.Context. It calls wrap
// before anything else can use the client, and then waits for what New waits for.
func (c *Client) Start(ctx context.Context, wrap func(*clientv3.Client)) (*clientv3.Client, error) {
	c.pool = balancer.New(balancer.Config{
		Interval: c.opts.HealthInterval, Probe: c.probe, Names: c.endpoints,
		MemberChanged: c.memberChanged, ClusterChanged: c.clusterChanged,
		// If neither is set, grpc.WithBlock is left to mean what it does to clientv3.
		Held: c.cfg.DialTimeout > 0 || c.opts.LazyDial,
	})
	c.balanced = !balancer.ChoosesPolicy(c.cfg.DialOptions)
	c.monitored = c.balanced && c.opts.HealthInterval > 0

	cfg := c.cfg
	cfg.Context, cfg.DialOptions = c.NewContext(ctx), c.dialOptions()
	// Both of these would run before the wrappers are in place.
	cfg.AutoSyncInterval, cfg.RejectOldCluster = 0, false
	deadline := time.Now().Add(cfg.DialTimeout)
	cli, err := clientv3.New(cfg)
	c.pool.Release()
	if err != nil {
		return nil, withoutPassword(err, cfg.Endpoints)
	}
	if !c.balanced {
		cli.GetLogger().Info("etcdx: member health is off, because DialOptions choose their own balancer")
	}
	if c.opts.Only != "" {
		cli.SetEndpoints(c.opts.Only)
	}
	c.attach(cli)
	wrap(cli)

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
	if c.cfg.AutoSyncInterval != 0 {
		go newAutoSync(c).run()
	}
	return cli, nil
}

func (c *Client) dialOptions() []grpc.DialOption {
	opts := []grpc.DialOption{
		balancer.ShortBackoff(),
		grpc.WithChainUnaryInterceptor(c.interceptUnary),
		grpc.WithChainStreamInterceptor(c.interceptStream),
	}
	if c.logins.HasPassword() {
		opts = append(opts, grpc.WithPerRPCCredentials(c.logins))
	}
	// The caller's come second, so that they override the backoff, and their
	// chained interceptors run inside these.
	opts = append(opts, c.cfg.DialOptions...)
	if c.balanced {
		opts = append(opts, c.pool.DialOptions()...)
	}
	return opts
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

// setConn takes the main connection, once clientv3 has dialed it.
func (c *Client) setConn(conn *grpc.ClientConn) {
	if c.conn.CompareAndSwap(nil, conn) {
		close(c.dialed)
		c.pool.Proceed()
	}
}

func (c *Client) attach(cli *clientv3.Client) {
	conn := cli.ActiveConnection()
	c.cli.Store(cli)
	c.setConn(conn)
	// Workaround: clientv3 has no hook for Close. The client's context ends on Close, but also
	// when Config.Context ends. So once it has ended, wait until the connection has shut down.
	context.AfterFunc(cli.Ctx(), func() {
		for s := conn.GetState(); s != connectivity.Shutdown; s = conn.GetState() {
			conn.WaitForStateChange(context.Background(), s)
		}
		c.pool.Close()
		c.end()
	})
}

// Serves reports whether c is the state of cli.
func (c *Client) Serves(cli *clientv3.Client) bool { return c.conn.Load() == cli.ActiveConnection() }

// Lifetime returns a context that ends once the client has been closed. For a
// plain clientv3 client it never ends.
func (c *Client) Lifetime() context.Context { return c.lifetime }

// Closing reports whether Close has begun, or Config.Context has ended.
func (c *Client) Closing() bool {
	ctx := c.cli.Load().Ctx()
	return ctx != nil && ctx.Err() != nil
}

// Closed reports whether the connection has been closed.
func (c *Client) Closed() bool {
	conn := c.conn.Load()
	return conn != nil && conn.GetState() == connectivity.Shutdown
}

// Logger returns the client's logger, which the program may have replaced.
func (c *Client) Logger() *zap.Logger {
	if cli := c.cli.Load(); cli != nil && cli.GetLogger() != nil {
		return cli.GetLogger()
	}
	if c.cfg.Logger != nil {
		return c.cfg.Logger
	}
	return zap.NewNop()
}

// DialTimeout returns Config.DialTimeout, which is zero if it is not known.
func (c *Client) DialTimeout() time.Duration { return c.cfg.DialTimeout }

// OpenTimeout returns how long a watch or a lease may take to start.
func (c *Client) OpenTimeout() time.Duration {
	if c.cfg.DialTimeout > 0 {
		return c.cfg.DialTimeout
	}
	return defaultOpenTimeout
}

func (c *Client) endpoints() []string {
	if cli := c.cli.Load(); cli != nil {
		return cli.Endpoints()
	}
	return c.cfg.Endpoints
}

func (c *Client) waitsForConnection() bool { return c.cfg.DialTimeout > 0 && !c.opts.LazyDial }
