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
func (l *lessor) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	if err := ctx.Err(); err != nil {
		return nil, l.Client.ToUserError(err)
	}
	o := &once{
		cfg: l.Config, id: id, cluster: l.Registry.ledger.lookup(id).cluster,
		needsLeader: stream.RequiresLeader(ctx), done: make(chan struct{}),
	}
	c := newCrew(ctx)
	o.Supervisor = supervise(c, l.Opener, noHedges, o)
	o.Update(o.Want)
	select {
	case <-o.done:
	case <-ctx.Done():
		o.Update(o.Stop)
	}
	l.Registry.dismiss(c)

	switch {
	case o.err != nil:
		return nil, l.Client.ToUserError(errclass.Sentinel(o.err))
	case o.resp == nil:
		return nil, l.Client.ToUserError(ctx.Err())
	case o.resp.TTL <= 0:
		l.Registry.ledger.forget(id)
		return toClientv3(o.resp), l.Client.ToUserError(rpctypes.ErrLeaseNotFound)
	default:
		return toClientv3(o.resp), nil
	}
}

// noHedges leaves the budget to KeepAlive, which has leases to lose.
func noHedges(time.Duration) time.Duration { return seconds(maxTTL) }

// once is the stream.Engine of one KeepAliveOnce call.
type once struct {
	*stream.Supervisor
	cfg         *Config
	id          clientv3.LeaseID
	cluster     uint64 // the lease's, or zero
	needsLeader bool

	done chan struct{} // closed once one of these is set
	resp *response
	err  error
}

// Step implements stream.Engine.
func (o *once) Step(now time.Time) time.Time {
	switch {
	case differ(o.cluster, o.cfg.Opener.Cluster().ID):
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

// NewSession implements stream.Engine.
func (o *once) NewSession(*stream.Stream) stream.Session[request, response] {
	return &onceSession{once: o, unsent: []*request{{ID: int64(o.id)}}}
}

// A onceSession implements stream.Session, for a stream that carries one renewal.
type onceSession struct {
	once   *once
	unsent []*request
}

func (s *onceSession) Requests() []*request {
	requests := s.unsent
	s.unsent = nil
	return requests
}

func (s *onceSession) Receive(resp *response) bool {
	if differ(s.once.cluster, resp.GetHeader().GetClusterId()) {
		s.once.Failed(errClusterGone)
	} else {
		s.once.finish(resp, nil)
	}
	return false
}

func (*onceSession) Retired()         {}
func (*onceSession) Ended(error) bool { return false }
