package etcdx

import (
	"time"

	"github.com/etcdx/etcdx/internal/transport"
)

// An Option changes how [New] builds a client.
type Option func(*options)

type options struct {
	transport.Options
	observer func(Event)
}

const defaultHealthInterval = time.Second

// WithPlainErrors makes calls return clientv3's own error values, so that
// err == rpctypes.ErrCompacted and err == context.DeadlineExceeded keep
// working. New still returns a [DialError], and watches and leases recover
// just the same. By default errors carry a status or their dial causes.
func WithPlainErrors() Option {
	return func(o *options) { o.PlainErrors = true }
}

// WithLazyDial makes New return when clientv3's would: at once, or after the
// login if there is a password. By default New waits for a connection if
// Config.DialTimeout is set.
func WithLazyDial() Option {
	return func(o *options) { o.LazyDial = true }
}

// WithHealthInterval sets the time between probes of a member that is bad. One
// that carries streams is probed at twice that. The default is 1 s, and the most
// that counts is a day.
//
// Zero or less turns member health off: calls take plain turns, nothing is probed,
// held or moved, a half-open connection is not replaced, and a member of another cluster
// is not kept from calls.
//
// Probes pass through the caller's interceptors, where [IsProbe] recognizes them.
func WithHealthInterval(d time.Duration) Option {
	return func(o *options) { o.HealthInterval = d }
}

// WithDeadlineCauses makes a call whose deadline passed for want of a quorum
// return a [*QuorumError], which matches context.DeadlineExceeded with errors.Is.
// By default such a call returns the context's error itself. [WithPlainErrors]
// overrides this option.
func WithDeadlineCauses() Option {
	return func(o *options) { o.DeadlineCauses = true }
}

// WithObserver has f called for each [Event], one at a time and in order, on a
// goroutine of the client's. If f blocks, it holds nothing up: about a thousand
// events wait for it, later ones are dropped, and it gets an [EventsDropped] in
// their place. f may be called before New returns and after Close. By default
// events only go to the log.
func WithObserver(f func(Event)) Option {
	return func(o *options) { o.observer = f }
}
