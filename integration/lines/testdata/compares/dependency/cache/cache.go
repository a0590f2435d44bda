// Package cache imports clientv3, and not rpctypes.
package cache

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// TimedOut is false for a deadline that carries its causes.
func TimedOut(ctx context.Context, kv clientv3.KV) bool {
	_, err := kv.Get(ctx, "key")
	return err == context.DeadlineExceeded
}
