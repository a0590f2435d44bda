package lease

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

// Client is what this package needs of the client besides streams.
type Client interface {
	// ToUserError gives err the form in which a caller gets it.
	ToUserError(err error) error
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

// firstTimeout is clientv3's wait for a lease's first renewal.
func (c *Config) firstTimeout() time.Duration {
	if c.DialTimeout > 0 {
		return c.DialTimeout + time.Second
	}
	return 5 * time.Second
}

// clusterOf returns the cluster of a lease that was granted or first renewed with
// this header. It is unknown while the client is in the middle of a change.
func (c *Config) clusterOf(header *pb.ResponseHeader) uint64 {
	if differ(header.GetClusterId(), c.Opener.Cluster().ID) {
		return 0
	}
	return header.GetClusterId()
}

// errHalted is what clientv3's KeepAlive returns after Close.
var errHalted = clientv3.ErrKeepAliveHalted{Reason: context.Canceled}

// lessor is a clientv3.Lease that makes its own renewals.
type lessor struct {
	Service
	*Config

	mu      sync.Mutex
	closed  bool
	renewer *renewer // the latest, which may have stopped; nil at first
}

// New returns a lease client with a keep-alive stream of its own.
func New(service Service, cfg Config) clientv3.Lease { return &lessor{Service: service, Config: &cfg} }

func (l *lessor) Grant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	resp, sent, err := l.TimedGrant(ctx, ttl)
	if err != nil {
		return nil, err
	}
	l.Registry.ledger.granted(resp.ID, ack{sent: sent, cluster: l.clusterOf(resp.ResponseHeader), term: resp.GetRaftTerm(), ttl: seconds(resp.TTL)})
	return resp, nil
}

func (l *lessor) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	resp, err := l.Service.Revoke(ctx, id)
	if err == nil {
		for _, r := range l.Registry.active() {
			r.Update(func() { r.revoked(id) })
		}
		l.Registry.ledger.forget(id) // last, so that no answer on its way brings it back
	}
	return resp, err
}

func (l *lessor) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	ln := &listener{ch: make(chan *clientv3.LeaseKeepAliveResponse, clientv3.LeaseResponseChSize), slot: stream.ClaimCauseSlot(ctx)}
	var settled <-chan struct{}
	var r *renewer
	for joined := false; !joined; {
		r = l.renewerAfter(r)
		if r == nil {
			close(ln.ch)
			return ln.ch, errHalted
		}
		joined = r.Update(func() { settled = r.join(ctx, id, ln) })
	}
	if settled != nil {
		select {
		case <-settled:
		case <-ctx.Done():
			r.Update(func() { r.leave(ln, nil) }) // so that the channel is not returned open
		}
	}
	return ln.ch, nil
}

// renewerAfter returns the renewer in use, or a new one if that is the one that the
// caller has found stopped. After Close it returns nil.
func (l *lessor) renewerAfter(stopped *renewer) *renewer {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.Client.Closed() {
		return nil
	}
	if l.renewer == stopped {
		l.renewer = newRenewer(l.Config)
	}
	return l.renewer
}

// Close stops all renewals, and gives their streams a moment to end cleanly.
func (l *lessor) Close() error {
	l.mu.Lock()
	l.closed = true
	own := l.renewer
	l.mu.Unlock()
	// Closing the connection would cancel the other lease clients' streams.
	all := l.Main && l.Client.Closing()
	for _, r := range l.Registry.active() {
		if all || r == own {
			r.Update(r.halt)
		}
	}
	l.Registry.awaitEnding()
	return l.Service.Close()
}
