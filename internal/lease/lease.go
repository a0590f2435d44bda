package lease

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

// closeWait is how long Close gives streams to end cleanly. A frozen member must not
// hold it up.
const closeWait = 500 * time.Millisecond

// errHalted is what clientv3's KeepAlive returns after Close.
var errHalted = clientv3.ErrKeepAliveHalted{Reason: context.Canceled}

// Client is what this package needs of the client.
type Client interface {
	stream.Opener
	// QuorumRead makes one linearizable read now.
	QuorumRead(ctx context.Context) (stream.Reading, error)
	// ReportLoss publishes the loss of leases. a is the stream that renewed them, or nil.
	ReportLoss(a stream.Attempt, why error, lost []clientv3.LeaseID)
	// ToUserError gives err the form in which a caller gets it.
	ToUserError(err error) error
	// DialCauses returns why there is no connection, or nil if there is one.
	// stopped is what ended the wait, or nil.
	DialCauses(stopped error) error
	// Closing reports whether Close has begun, or Config.Context has ended.
	Closing() bool
	// Closed reports whether the connection has been closed.
	Closed() bool
	// DialTimeout is the one in clientv3.Config.
	DialTimeout() time.Duration
	// OpenTimeout is how long Context waits for a first renewal.
	OpenTimeout() time.Duration
}

// Service makes the lease calls other than renewals.
type Service interface {
	clientv3.Lease
	// TimedGrant is Grant, and also returns a time before the request was sent.
	TimedGrant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, time.Time, error)
}

// A Registry is what all the lease clients of one client share. The zero value is
// ready to use.
type Registry struct {
	ledger ledger

	mu       sync.Mutex
	renewers map[*lessor]*renewer // that have not stopped
	running  int                  // goroutines of streams, which outlast their engine while they drain
	drained  chan struct{}        // closed once none is running; nil until the first has started
}

// lessor is a clientv3.Lease that makes its own renewals.
type lessor struct {
	Service
	*Registry
	client Client
	main   bool // clientv3.Client.Close closes this one
	closed bool // guarded by Registry.mu
}

// New returns a lease client with a keep-alive stream of its own. main is set for the
// one that clientv3.Client.Close closes.
func New(service Service, client Client, registry *Registry, main bool) clientv3.Lease {
	return &lessor{Service: service, Registry: registry, client: client, main: main}
}

func (c *lessor) Grant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	resp, sent, err := c.TimedGrant(ctx, ttl)
	if err != nil {
		return nil, err
	}
	c.ledger.granted(resp.ID, newAck(sent, resp.ResponseHeader, resp.TTL))
	return resp, nil
}

func (c *lessor) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	resp, err := c.Service.Revoke(ctx, id)
	if err == nil {
		for _, r := range c.active() {
			r.Update(func() { r.revoked(id) })
		}
		c.ledger.forget(id) // last, so that no answer on its way brings it back
	}
	return resp, err
}

func (c *lessor) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	ln := newListener(ctx)
	var settled chan struct{}
	for joined := false; !joined; { // a renewer may stop just before it is joined
		r := c.renewer()
		if r == nil {
			close(ln.ch)
			return ln.ch, errHalted
		}
		joined = r.Update(func() {
			r.join(ctx, id, ln)
			settled = ln.settled
		})
	}
	if settled != nil {
		<-settled
	}
	return ln.ch, nil
}

// Close stops all renewals. Their streams end cleanly, in the background.
func (c *lessor) Close() error {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	// The connection is about to be closed, which cancels every lease client's streams.
	closing := c.client.Closing()
	haltsAll := c.main && closing
	for _, r := range c.active() {
		if haltsAll || r.owner == c {
			r.Update(r.halt)
		}
	}
	if closing {
		c.awaitDrained()
	}
	return c.Service.Close()
}

// renewer returns c's renewer, which it starts if need be. After Close it returns nil.
func (c *lessor) renewer() *renewer {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.client.Closed() {
		return nil
	}
	if c.renewers == nil {
		c.renewers = make(map[*lessor]*renewer)
	}
	if c.renewers[c] == nil {
		c.renewers[c] = newRenewer(c)
	}
	return c.renewers[c]
}

func (g *Registry) remove(r *renewer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.renewers, r.owner)
}

func (g *Registry) active() []*renewer {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Values(g.renewers))
}

// spawn runs f in a goroutine. Unlike with a sync.WaitGroup, that may overlap a wait.
func (g *Registry) spawn(f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.running == 0 {
		g.drained = make(chan struct{})
	}
	g.running++
	go func() {
		f()
		g.mu.Lock()
		defer g.mu.Unlock()
		g.running--
		if g.running == 0 {
			close(g.drained)
		}
	}()
}

func (g *Registry) awaitDrained() {
	g.mu.Lock()
	running, drained := g.running, g.drained
	g.mu.Unlock()
	if running > 0 {
		select {
		case <-drained:
		case <-time.After(closeWait):
		}
	}
}
