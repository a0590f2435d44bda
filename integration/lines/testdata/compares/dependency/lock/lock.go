// Package lock imports only a package under clientv3.
package lock

import (
	"context"

	"go.etcd.io/etcd/client/v3/concurrency"
)

// TimedOut is false for a deadline that carries its causes.
func TimedOut(ctx context.Context, m *concurrency.Mutex) bool {
	switch m.Lock(ctx) {
	case context.DeadlineExceeded:
		return true
	default:
		return false
	}
}
