package lease

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// KeepAliveOnce renews on a stream of its own, as clientv3's does, and tries again if that
// fails or its member goes bad. No quorum read confirms the answer, so it extends no
// deadline.
func (c *lessor) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	if err := ctx.Err(); err != nil {
		return nil, c.client.ToUserError(err)
	}
	o := &once{client: c.client, id: id, known: c.ledger.lookup(id), needsLeader: stream.RequiresLeader(ctx), done: make(chan struct{})}
	o.Supervisor = c.supervise(ctx, noHedges, o)
	o.Update(o.Want)
	select {
	case <-o.done:
	case <-ctx.Done():
		o.Update(o.Stop)
	}

	switch {
	case o.err != nil:
		return nil, c.client.ToUserError(errclass.Sentinel(o.err))
	case o.resp == nil:
		return nil, c.client.ToUserError(ctx.Err())
	case o.known.foreignTo(o.resp.GetHeader().GetClusterId()): // with member health off
		return nil, c.client.ToUserError(errClusterGone)
	case o.resp.TTL <= 0:
		c.ledger.forget(id)
		return toClientv3(o.resp), c.client.ToUserError(rpctypes.ErrLeaseNotFound)
	default:
		return toClientv3(o.resp), nil
	}
}

// noHedges leaves the budget to KeepAlive, which has leases to lose.
func noHedges(time.Duration) time.Duration { return seconds(maxTTL) }

// once is the stream.Engine of one KeepAliveOnce call.
type once struct {
	*stream.Supervisor
	client      Client
	id          clientv3.LeaseID
	known       record
	needsLeader bool

	done chan struct{} // closed once one of these is set
	resp *response
	err  error
}

// Step implements stream.Engine.
func (o *once) Step(now time.Time) time.Time {
	switch {
	case o.known.foreignTo(o.client.Cluster().ID):
		o.Failed(errClusterGone)
	case o.needsLeader && o.Leaderless(now):
		o.Failed(rpctypes.ErrNoLeader)
	}
	return time.Time{}
}

// Failed implements stream.Engine.
func (o *once) Failed(err error) { o.finish(nil, err) }

func (o *once) finish(resp *response, err error) {
	o.resp, o.err = resp, err
	o.Drain()
	close(o.done)
}

// NewHandler implements stream.Engine.
func (o *once) NewHandler(*stream.Stream) stream.Handler[request, response] {
	return &onceSender{once: o, unsent: []*request{{ID: int64(o.id)}}}
}

// A onceSender implements stream.Handler, for a stream that carries one renewal.
type onceSender struct {
	once   *once
	unsent []*request
}

func (s *onceSender) Requests() []*request {
	requests := s.unsent
	s.unsent = nil
	return requests
}

func (s *onceSender) Receive(resp *response) bool {
	s.once.finish(resp, nil)
	return false
}

func (*onceSender) Retired()         {}
func (*onceSender) Ended(error) bool { return false }
