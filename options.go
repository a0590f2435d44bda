package etcdx

import "time"

// An Option changes how [New] builds a client.
type Option func(*options)

type options struct {
	plainErrors    bool
	lazyDial       bool
	healthInterval time.Duration
}

const defaultHealthInterval = time.Second

// WithPlainErrors makes calls return clientv3's own error values, so that
// err == rpctypes.ErrCompacted and err == context.DeadlineExceeded keep
// working. New still returns a [DialError], and watches and leases recover
// just the same. By default errors carry a status or their dial causes.
func WithPlainErrors() Option {
	return func(o *options) { o.plainErrors = true }
}

// WithLazyDial makes New return when clientv3's would: at once, or after the
// login if there is a password. By default New waits for a connection if
// Config.DialTimeout is set.
func WithLazyDial() Option {
	return func(o *options) { o.lazyDial = true }
}

// WithHealthInterval sets the time between probes of a member that is in use.
// The default is 1 s. Zero or less turns member health off: nothing is probed,
// avoided or moved, and a connection that goes dark is not replaced.
//
// Probes pass through the caller's interceptors, as calls of
// grpc.health.v1.Health/Check.
func WithHealthInterval(d time.Duration) Option {
	return func(o *options) { o.healthInterval = d }
}
