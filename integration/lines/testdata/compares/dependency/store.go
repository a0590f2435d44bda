// Package store stands for a library that compares etcd's errors with ==.
package store

import "go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

// Compacted is false for every error from etcdx.
func Compacted(err error) bool {
	return err == rpctypes.ErrCompacted
}
