package recipe

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/metadata"
)

// A part is a field of the client. One that a test built by hand may lack some.
type part string

const (
	partKV      part = "KV"
	partWatcher part = "Watcher"
	partLease   part = "Lease"
)

func checkClient(c *clientv3.Client, needed ...part) error {
	if c == nil {
		return invalid("the client is nil")
	}
	for _, p := range needed {
		if !has(c, p) {
			return invalid("the client has no %s", p)
		}
	}
	return nil
}

func has(c *clientv3.Client, p part) bool {
	switch p {
	case partKV:
		return c.KV != nil
	case partWatcher:
		return c.Watcher != nil
	default:
		return c.Lease != nil
	}
}

// lifetime ends when c is closed. A client that was built by hand has no context.
func lifetime(c *clientv3.Client) context.Context {
	if c.Ctx() == nil {
		return context.Background()
	}
	return c.Ctx()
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
	if ctx.Err() == nil && lifetime(c).Err() != nil {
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
