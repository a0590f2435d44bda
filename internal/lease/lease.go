// Package lease keeps leases alive, and tells their holders before one can
// expire. It knows nothing of members or tokens, which are the Opener's concern.
package lease

import (
	"context"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

// Client is what this package needs of the client besides streams.
type Client interface {
	// ToUserError gives err the form in which a caller gets it.
	ToUserError(err error) error
	// WithDialCauses explains a context's error, if it is a deadline that passed
	// with no connection.
	WithDialCauses(ctxErr error) error
	// DialCauses returns why there is no connection, or nil if there is one.
	// stopped is what ended the wait, or nil.
	DialCauses(stopped error) error
	// Closing reports whether Close has begun, or Config.Context has ended.
	Closing() bool
	// Closed reports whether the connection has been closed.
	Closed() bool
	// OpenTimeout is how long Context waits for a first renewal.
	OpenTimeout() time.Duration
	// QuorumRead makes one linearizable read now.
	QuorumRead(ctx context.Context) (stream.Cluster, error)
}

// Service makes the lease calls other than renewals.
type Service interface {
	clientv3.Lease
	// TimedGrant is Grant, and also returns a time before the request was sent.
	TimedGrant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, time.Time, error)
}

// Config connects a lease client to the rest of its client.
type Config struct {
	Client   Client
	Opener   stream.Opener
	Registry *Registry
	// DialTimeout is the one in clientv3.Config.
	DialTimeout time.Duration
	// Main is set for the lease client that clientv3.Client.Close closes.
	Main bool
}

// firstTimeout is the longest wait for a lease's first renewal, as in clientv3.
func (c *Config) firstTimeout() time.Duration {
	if c.DialTimeout > 0 {
		return c.DialTimeout + time.Second
	}
	return 5 * time.Second
}

// errHalted is what clientv3's KeepAlive returns after Close.
var errHalted = clientv3.ErrKeepAliveHalted{Reason: context.Canceled}

// lessor is a clientv3.Lease that makes its own renewals.
type lessor struct {
	Service
	*Config
	renewer *renewer

	mu     sync.Mutex
	shared map[string]*sharedRenewer // for KeepAliveOnce, by metadata
}

// New returns a lease client with a keep-alive stream of its own.
func New(service Service, cfg Config) clientv3.Lease {
	return &lessor{Service: service, Config: &cfg, renewer: newRenewer(context.Background(), &cfg), shared: make(map[string]*sharedRenewer)}
}

func (l *lessor) Grant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	resp, sent, err := l.TimedGrant(ctx, ttl)
	if err != nil {
		return nil, err
	}
	l.Registry.recordGrant(resp.ID, l.clusterOf(resp.ResponseHeader), sent, resp.TTL, time.Now())
	l.renewer.granted(resp.ResponseHeader, sent)
	return resp, nil
}

func (l *lessor) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	resp, err := l.Service.Revoke(ctx, id)
	if err == nil {
		l.Registry.forget(id)
		for _, r := range l.Registry.active() {
			r.revoked(id)
		}
	}
	return resp, err
}

func (l *lessor) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	if l.Client.Closed() {
		l.renewer.halt()
	}
	return l.renewer.listen(ctx, id, clientv3.LeaseResponseChSize)
}

// Close stops all renewals, and gives their streams a moment to end cleanly.
func (l *lessor) Close() error {
	l.renewer.halt()
	if l.Main && l.Client.Closing() {
		// Closing the connection would cancel the other lease clients' streams.
		for _, r := range l.Registry.active() {
			r.halt()
		}
	}
	l.Registry.awaitDraining(closeWait)
	return l.Service.Close()
}
