// Package watches tests watches against real etcd: their tokens, their history after a
// compaction or a restore, and their way through proxies.
package watches
