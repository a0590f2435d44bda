package lease

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	keepAliveMethod = "/etcdserverpb.Lease/LeaseKeepAlive"
	// drainTimeout is how long a stream that is no longer needed has to end
	// cleanly. Servers before 3.7 count one that is canceled as Unavailable,
	// which trips the usual alert on failed requests.
	drainTimeout = 5 * time.Second
	// closeWait is the same within Close, which a frozen member must not hold up.
	closeWait = 500 * time.Millisecond
	// maxInFlight limits a stream's unanswered renewals, for each lease that is due.
	maxInFlight = 16
)

// A renewalStream is one LeaseKeepAlive call. It has a goroutine for each
// direction, so that a member that is stuck holds up nothing else.
type renewalStream struct {
	r       *renewer
	ctx     context.Context
	cancel  context.CancelFunc
	attempt stream.Attempt
	began   time.Time
	wake    chan struct{}

	// The rest is guarded by r.mu.
	queue []*lease
	sent  []sentRenewal // and not answered, in order

	// lastAnswer is zero until there is one. Its renewal was sent at lastSent.
	lastAnswer, lastSent time.Time
	// serviceTime is about how long each renewal holds up the one behind it.
	serviceTime time.Duration

	opened      bool
	draining    bool // it ends after what is queued
	picksLease  bool // it is a hedge, and has yet to send its one renewal
	replacement bool // it is a hedge that takes over even if the primary answers first
	bisecting   bool // it was opened by bisect
}

type sentRenewal struct {
	lease *lease
	round uint32
	sent  time.Time
}

// openStream starts a stream that renews leases as soon as it is open.
func (r *renewer) openStream(prev stream.Attempt, now time.Time, leases []*lease) *renewalStream {
	s := &renewalStream{r: r, began: now, wake: make(chan struct{}, 1), queue: leases}
	s.ctx, s.cancel = context.WithCancel(r.ctx)
	s.attempt = r.Opener.NewAttempt(prev, stream.Request{
		Method:     keepAliveMethod,
		MaxBackoff: maxBackoff,
		Notify:     func(err error) { r.update(func(now time.Time) { r.notified(s, err, now) }) },
	})
	go func() {
		defer s.cancel()
		err := s.run()
		r.update(func(now time.Time) { r.ended(s, err, now) })
	}()
	return s
}

func (s *renewalStream) run() error {
	call, err := s.attempt.Open(s.ctx)
	if err != nil {
		return err
	}
	go s.send(call)
	for {
		resp := new(pb.LeaseKeepAliveResponse)
		if err := call.RecvMsg(resp); err != nil {
			return err
		}
		s.r.update(func(now time.Time) { s.r.answered(s, resp, now) })
	}
}

func (s *renewalStream) send(call grpc.ClientStream) {
	for {
		var requests []pb.LeaseKeepAliveRequest
		var last bool
		s.r.update(func(now time.Time) { requests, last = s.takeQueue(now), s.draining })
		for i := range requests {
			if err := call.SendMsg(&requests[i]); err != nil {
				// On io.EOF the reason is on its way to RecvMsg.
				if !errors.Is(err, io.EOF) {
					s.cancel()
				}
				return
			}
		}
		if last {
			_ = call.CloseSend()
			return
		}
		select {
		case <-s.wake:
		case <-s.ctx.Done():
			return
		}
	}
}

// takeQueue returns the renewals to send, and stamps them as sent now.
func (s *renewalStream) takeQueue(now time.Time) []pb.LeaseKeepAliveRequest {
	r, cluster := s.r, s.r.Opener.Cluster().ID
	s.opened = true
	requests := make([]pb.LeaseKeepAliveRequest, 0, len(s.queue))
	s.sent = slices.Grow(s.sent, len(s.queue))
	add := func(l *lease) {
		if differ(l.cluster, cluster) {
			r.lose(l, errClusterGone)
			return
		}
		s.sent = append(s.sent, sentRenewal{lease: l, round: l.round, sent: now})
		requests = append(requests, pb.LeaseKeepAliveRequest{ID: int64(l.id)})
	}
	for _, l := range s.queue {
		if l.due {
			add(l)
		}
	}
	if s.picksLease && !s.draining && len(r.leases) > 0 {
		add(r.mostUrgent())
	}
	s.queue, s.picksLease = nil, false
	// A cluster that has no leader needs no more requests, and will change its term.
	if len(requests) > 0 && (r.lastErr == nil || !errclass.Is(r.lastErr, rpctypes.ErrNoLeader)) {
		r.checkLeader(now, now)
	}
	return requests
}

func (s *renewalStream) enqueue(l *lease) {
	s.queue = append(s.queue, l)
	stream.Signal(s.wake)
}

// hasRoom reports whether s can take a renewal of a lease whose last one is still
// unanswered, if that many leases want one in each interval. On a long link that
// helps. The server takes renewals one at a time, so if it is the server that is
// slow, more of them would only delay the others.
func (s *renewalStream) hasRoom(leases int, interval time.Duration) bool {
	return s.opened && len(s.sent)+len(s.queue) < maxInFlight*leases && time.Duration(leases)*s.serviceTime < interval/2
}

// measure notes the answer to a renewal that was sent at sent, and returns how
// long it took, not counting its turn in a burst.
func (s *renewalStream) measure(sent, now time.Time) time.Duration {
	took := now.Sub(latest(sent, s.lastAnswer))
	if !s.lastAnswer.IsZero() {
		// A link keeps the spacing of renewals, and a queue widens it. The limit keeps
		// one pause from counting for much.
		widening := min(max(now.Sub(s.lastAnswer)-sent.Sub(s.lastSent), 0), timerStep)
		s.serviceTime += (widening - s.serviceTime) / 16
	}
	s.lastAnswer, s.lastSent = now, sent
	return took
}

// takeSent removes and returns the oldest unanswered renewal of a lease. That is
// the first of all, except through grpc-proxy.
func (s *renewalStream) takeSent(id clientv3.LeaseID) (sentRenewal, bool) {
	i := slices.IndexFunc(s.sent, func(r sentRenewal) bool { return r.lease.id == id })
	if i < 0 {
		return sentRenewal{}, false
	}
	found := s.sent[i]
	copy(s.sent[1:], s.sent[:i])
	s.sent[0], s.sent = sentRenewal{}, s.sent[1:]
	return found, true
}

// unanswered returns the leases that are still waiting for s.
func (s *renewalStream) unanswered() []*lease {
	leases := slices.Clone(s.queue)
	for _, request := range s.sent {
		leases = append(leases, request.lease)
	}
	leases = slices.DeleteFunc(leases, func(l *lease) bool { return !l.due })
	slices.SortFunc(leases, byUrgency)
	return slices.Compact(leases)
}

// drain ends s, cleanly if it can. Answers that are on their way still count.
func (s *renewalStream) drain() {
	s.queue = nil
	// A stream of KeepAliveOnce that is stuck must not outlast its call.
	if s.attempt.Waiting() || s.r.once && (len(s.sent) > 0 || s.lastAnswer.IsZero()) {
		s.draining = true
		s.cancel()
		return
	}
	s.closeAfterQueue()
}

// closeAfterQueue closes the sending side, and has s read to its end.
func (s *renewalStream) closeAfterQueue() {
	s.draining = true
	s.r.Registry.trackDraining(s)
	stream.Signal(s.wake)
	timer := time.AfterFunc(drainTimeout, s.cancel)
	context.AfterFunc(s.ctx, func() { timer.Stop() })
}
