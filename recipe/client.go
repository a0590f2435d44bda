package recipe

import (
	"cmp"
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
)

// needs says which fields of the client a recipe uses besides KV. A client that a test
// built by hand may lack some.
type needs struct{ watcher, lease bool }

func checkClient(c *clientv3.Client, n needs) error {
	switch {
	case c == nil:
		return invalid("the client is nil")
	case c.KV == nil:
		return invalid("the client has no KV")
	case n.watcher && c.Watcher == nil:
		return invalid("the client has no Watcher")
	case n.lease && c.Lease == nil:
		return invalid("the client has no Lease")
	default:
		return nil
	}
}

// checkHolder is for a recipe that holds a key on a lease. what says what key is.
func checkHolder(c *clientv3.Client, what, key string, ttl time.Duration) error {
	if key == "" {
		return emptyKeyError(what)
	}
	return cmp.Or(checkTTL(ttl), checkClient(c, needs{watcher: true, lease: true}))
}

// closed reports whether c has been closed. Its context alone does not tell, since
// that also ends with Config.Context, after which calls still work.
func closed(c *clientv3.Client) bool {
	conn := c.ActiveConnection()
	return contextEnded(c) && (conn == nil || conn.GetState() == connectivity.Shutdown)
}

// contextEnded is false for a client that was built by hand, which has no context.
func contextEnded(c *clientv3.Client) bool { return c.Ctx() != nil && c.Ctx().Err() != nil }

// whileOpen returns a child of ctx that also ends soon after c is closed.
func whileOpen(ctx context.Context, c *clientv3.Client) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	if c.Ctx() == nil {
		return ctx, cancel
	}
	stop := context.AfterFunc(c.Ctx(), func() {
		defer cancel()
		if conn := c.ActiveConnection(); conn != nil {
			awaitShutdown(ctx, conn)
		}
	})
	return ctx, func() {
		stop()
		cancel()
	}
}

func awaitShutdown(ctx context.Context, conn *grpc.ClientConn) {
	for state := conn.GetState(); state != connectivity.Shutdown; state = conn.GetState() {
		if !conn.WaitForStateChange(ctx, state) {
			return
		}
	}
}

// logger is silent for a client that was built by hand, where GetLogger can panic.
func logger(c *clientv3.Client) *zap.Logger {
	if c.Ctx() == nil {
		return zap.NewNop()
	}
	return c.GetLogger()
}

// ended returns an error if ctx has ended or c is closed.
func ended(ctx context.Context, c *clientv3.Client) error {
	if ctx.Err() == nil && closed(c) {
		return errClientClosed
	}
	return ctx.Err()
}

// watchAfter watches for the events that follow revision.
//
// On an idle store that watch starts in the future, and etcd then ignores all
// progress requests on its stream. Metadata gives the recipes a stream of their
// own, so that the program's requests are answered.
func watchAfter(ctx context.Context, c *clientv3.Client, key string, revision int64, opts ...clientv3.OpOption) clientv3.WatchChan {
	ctx = metadata.AppendToOutgoingContext(ctx, "etcdx-stream", "recipe")
	return c.Watch(ctx, key, append(opts, clientv3.WithRev(revision+1))...)
}
