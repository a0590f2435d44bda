// Package unrelated knows nothing of etcd, so its comparison is not to be reported.
package unrelated

import "context"

// TimedOut reports whether err is the context's own.
func TimedOut(err error) bool { return err == context.DeadlineExceeded }
