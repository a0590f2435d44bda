package etcdx

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/lease"
	"github.com/etcdx/etcdx/internal/pool"
)

// defaultOpenTimeout stands in for an unset DialTimeout, as it does in
// clientv3's lease client.
const defaultOpenTimeout = 5 * time.Second

// client is what etcdx knows about a clientv3.Client. It travels in the
// client's context, where it is safe from a program that replaces the fields.
type client struct {
	options
	cfg  clientv3.Config // the caller's; zero for a plain clientv3 client
	pool *pool.Pool

	// cli is nil until clientv3.New has returned, by when conn may have carried
	// a login.
	cli  atomic.Pointer[clientv3.Client]
	conn atomic.Pointer[grpc.ClientConn]
	// closed ends after Close, on a client from New. The client's own context
	// also ends with Config.Context, which watches and leases outlive.
	closed     context.Context
	markClosed context.CancelFunc

	// A caller's grpc.WithUnaryInterceptor or WithStreamInterceptor displaces
	// clientv3's, which is what logs in. These are set once that has been seen.
	unaryDisplaced, streamDisplaced atomic.Bool

	// freshRefusals counts the new tokens that were refused in a row.
	freshRefusals atomic.Int32

	opener opener
	token  tokenCache
	leases lease.Registry
}

type clientKey struct{}

func newClient(cfg clientv3.Config, opts []Option) *client {
	c := &client{cfg: cfg, options: options{healthInterval: defaultHealthInterval}}
	for _, opt := range opts {
		if opt != nil {
			opt(&c.options)
		}
	}
	c.opener.c = c
	c.closed, c.markClosed = context.WithCancel(context.Background())
	c.pool = pool.New(pool.Config{Interval: c.healthInterval, Probe: c.probe, Changed: c.logMember})
	return c
}

// clientOf returns the state of a client from New. For any other it returns a
// stand-in with the default options, and a pool that knows no members.
func clientOf(cli *clientv3.Client) *client {
	if ctx := cli.Ctx(); ctx != nil {
		// Another client may have been given this one's context.
		if c, ok := ctx.Value(clientKey{}).(*client); ok && c.conn.Load() == cli.ActiveConnection() {
			return c
		}
	}
	c := &client{pool: new(pool.Pool), closed: context.Background()}
	c.opener.c = c
	c.cli.Store(cli)
	c.conn.Store(cli.ActiveConnection())
	return c
}

func (c *client) attach(cli *clientv3.Client) {
	conn := cli.ActiveConnection()
	c.conn.Store(conn)
	c.cli.Store(cli)
	context.AfterFunc(cli.Ctx(), func() {
		for s := conn.GetState(); s != connectivity.Shutdown; s = conn.GetState() {
			conn.WaitForStateChange(context.Background(), s)
		}
		c.markClosed()
		c.pool.Release()
	})
}

// isClosing reports whether Close has begun, or Config.Context has ended.
func (c *client) isClosing() bool {
	ctx := c.cli.Load().Ctx()
	return ctx != nil && ctx.Err() != nil
}

func (c *client) isClosed() bool {
	conn := c.conn.Load()
	return conn != nil && conn.GetState() == connectivity.Shutdown
}

func (c *client) logger() *zap.Logger {
	if cli := c.cli.Load(); cli != nil && cli.GetLogger() != nil {
		return cli.GetLogger()
	}
	if c.cfg.Logger != nil {
		return c.cfg.Logger
	}
	return zap.NewNop()
}

func (c *client) logMember(addr string, now pool.Condition, err error) {
	member := zap.String("address", cause.Redact(addr, addr))
	switch now {
	case pool.Healthy:
		c.logger().Info("etcdx: member is back", member)
	case pool.Unreachable:
		c.logger().Warn("etcdx: member is unreachable", member, zap.String("cause", cause.Redact(cause.Describe(err), addr)))
	default:
		c.logger().Warn("etcdx: member is "+now.String(), member)
	}
}

func (c *client) endpoints() []string {
	if cli := c.cli.Load(); cli != nil {
		return cli.Endpoints()
	}
	return c.cfg.Endpoints
}

func (c *client) openTimeout() time.Duration {
	if c.cfg.DialTimeout > 0 {
		return c.cfg.DialTimeout
	}
	return defaultOpenTimeout
}

// callOptions returns the options that clientv3 passes with each call, such as
// the message size limits. It keeps them private, but shows them to any stub.
func callOptions(cli *clientv3.Client) []grpc.CallOption {
	var spy optionSpy
	_, _ = clientv3.NewKVFromKVClient(&spy, cli).Compact(context.Background(), 0)
	return spy.opts
}

type optionSpy struct {
	pb.KVClient
	opts []grpc.CallOption
}

func (s *optionSpy) Compact(_ context.Context, _ *pb.CompactionRequest, opts ...grpc.CallOption) (*pb.CompactionResponse, error) {
	s.opts = opts
	return nil, nil
}
