package watch

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/stream"
)

const (
	method = "/etcdserverpb.Watch/Watch"
	// maxBackoff is the longest wait between two attempts.
	maxBackoff = 1500 * time.Millisecond
	// versionTries bounds the attempts to learn a server's version, which behind
	// a gateway reach any member. versionTimeout bounds each of them.
	versionTries   = 6
	versionTimeout = 5 * time.Second
)

// An attempt is one gRPC stream of a group, with a goroutine for each direction.
type attempt struct {
	stream.Attempt
	group  *group
	ctx    context.Context
	cancel context.CancelFunc
	wake   chan struct{} // there is something to send

	// The rest is guarded by group.mu.

	session  *session  // nil until the stream is open
	worked   time.Time // when the first response came
	memberID uint64
	dropped  bool
	// suspect is set while a replacement is sought, and unmovable once one has
	// failed for good.
	suspect, unmovable bool
	// minRevision is what a replacement must show to be better than what it replaces.
	minRevision int64
	// immediate is set for a replacement that followed another with no wait.
	immediate bool
	lag       lag
	// denied holds refusals that wait for the server's version.
	denied  []*refusal
	version struct {
		tries           int
		checking, known bool
		// old is set for a server before 3.4.25 or 3.5.8. Unless known is set,
		// another member may have answered, or none.
		old bool
	}
}

func (g *group) newAttempt() *attempt {
	a := &attempt{group: g, wake: make(chan struct{}, 1)}
	a.ctx, a.cancel = context.WithCancel(g.ctx)
	a.Attempt = g.opener().NewAttempt(g.prev, stream.Request{
		Method:     method,
		MaxBackoff: maxBackoff,
		Notify:     func(err error) { a.update(func() { g.notified(a, err) }) },
	})
	return a
}

// update is the group's update, unless a has been dropped.
func (a *attempt) update(f func()) {
	a.group.update(func() {
		if !a.dropped {
			f()
		}
	})
}

func (a *attempt) fail(err error) { a.update(func() { a.group.failed(a, err) }) }

// run opens the stream, and sends requests until the attempt is dropped.
func (a *attempt) run() {
	g := a.group
	s, err := a.Open(a.ctx)
	if err != nil {
		a.fail(err)
		return
	}
	a.update(func() { a.session = g.set.open() })
	g.owner.running.Go(func() { a.receive(s) })
	for {
		select {
		case <-a.wake:
		case <-a.ctx.Done():
			return
		}
		if err := a.flush(s); err != nil {
			if !errors.Is(err, io.EOF) { // then the reason is on its way to receive
				a.fail(err)
			}
			return
		}
	}
}

func (a *attempt) flush(s grpc.ClientStream) error {
	g := a.group
	g.mu.Lock()
	if a.dropped || g.ctx.Err() != nil {
		g.mu.Unlock()
		return nil
	}
	requests, sent := a.session.outbox, g.progressSent
	a.session.outbox, g.progressSent = nil, nil
	if slices.ContainsFunc(requests, func(req *pb.WatchRequest) bool { return req.GetProgressRequest() != nil }) {
		a.checkVersion()
	}
	g.mu.Unlock()

	if sent != nil {
		defer close(sent) // even on failure, as the next stream will ask again
	}
	for _, req := range requests {
		if err := s.SendMsg(req); err != nil {
			return err
		}
	}
	return nil
}

func (a *attempt) receive(s grpc.ClientStream) {
	for {
		resp := new(pb.WatchResponse)
		if err := s.RecvMsg(resp); err != nil {
			a.fail(err)
			return
		}
		a.received(resp)
	}
}

func (a *attempt) received(resp *pb.WatchResponse) {
	g := a.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if a.dropped || g.ctx.Err() != nil {
		return
	}
	if a.worked.IsZero() {
		a.worked = time.Now()
		g.leader.Reset()
	}
	if a.memberID == 0 {
		a.memberID = resp.GetHeader().GetMemberId()
	}

	switch r := a.session.receive(resp); {
	case r != nil:
		g.refused(a, r)
	case resp.Created:
		g.remindSoon()
	case resp.WatchId == clientv3.InvalidWatchID:
		g.handOver()
	case len(resp.Events) > 0 && a == g.primary:
		return // the usual case, which changes nothing but the watch
	}
	g.reconcile()
}

// checkVersion sets about finding out whether progress replies can be trusted.
func (a *attempt) checkVersion() {
	v := &a.version
	if v.checking || v.known || v.tries == versionTries || a.worked.IsZero() {
		return
	}
	v.checking = true
	v.tries++
	g, memberID := a.group, a.memberID
	g.owner.running.Go(func() {
		ctx, cancel := context.WithTimeout(a.ctx, versionTimeout)
		defer cancel()
		orders, known := a.OrdersProgress(ctx, memberID)
		a.update(func() {
			v.checking, v.known, v.old = false, known, !orders
			if known && orders {
				a.session.trustProgress()
				g.handOver()
			}
			g.resolveDenied(a)
		})
	})
}
