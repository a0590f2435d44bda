package etcdx

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/pool"
)

const (
	// lingerLimit is how long a stream that is no longer needed has to end
	// cleanly. Servers before 3.7 count one that is canceled as Unavailable,
	// which trips the usual alert on failed requests.
	lingerLimit = 5 * time.Second
	// closeWait is the same within Close, which a silent member must not hold up.
	closeWait = 500 * time.Millisecond
)

// A renewalStream is one LeaseKeepAlive call. It has a goroutine for each
// direction, so that a member that is stuck holds up nothing else.
type renewalStream struct {
	k      *keeper
	ctx    context.Context
	cancel context.CancelFunc
	call   *pool.Call
	began  time.Time
	wake   chan struct{}

	// The rest is guarded by k.mu.
	queue []*lease
	sent  []sentRenewal // and not answered, in order

	opened, worked time.Time // zero until it has
	retired        bool
}

type sentRenewal struct {
	lease *lease
	round uint32
	at    time.Time
}

// openStream starts a stream that renews leases as soon as it is open.
func (k *keeper) openStream(now time.Time, leases []*lease) *renewalStream {
	s := &renewalStream{k: k, began: now, wake: make(chan struct{}, 1), queue: leases}
	s.ctx, s.cancel = context.WithCancel(k.ctx)
	plan := &loginPlan{reuse: true, stale: k.stale > 0, observe: s.loginResult}
	s.call = pool.NewCall(withLoginPlan(s.ctx, plan), pool.Route{Avoid: k.avoid, NeedsLeader: true})
	go func() {
		defer s.cancel()
		k.ended(s, s.run())
	}()
	return s
}

func (s *renewalStream) loginResult(err error) {
	k := s.k
	k.mu.Lock()
	defer k.mu.Unlock()
	if err != nil && !s.retired {
		now := time.Now()
		k.failed(err, time.Time{}, now)
		k.advance(now)
	}
}

func (s *renewalStream) run() error {
	stream, err := s.k.open(s.call)
	if err != nil {
		return err
	}
	s.k.mu.Lock()
	s.opened = time.Now()
	s.k.mu.Unlock()

	go s.send(stream)
	for {
		resp, err := stream.Recv()
		if err != nil {
			return err
		}
		s.k.answered(s, resp)
	}
}

func (s *renewalStream) send(stream pb.Lease_LeaseKeepAliveClient) {
	for {
		requests, retired := s.takeQueue()
		if retired {
			_ = stream.CloseSend()
			return
		}
		for i := range requests {
			if err := stream.Send(&requests[i]); err != nil {
				// On io.EOF the reason is on its way to Recv.
				if !errors.Is(err, io.EOF) {
					s.cancel()
				}
				return
			}
		}
		select {
		case <-s.wake:
		case <-s.ctx.Done():
			return
		}
	}
}

// takeQueue returns the renewals to send, and stamps them as sent now.
func (s *renewalStream) takeQueue() (requests []pb.LeaseKeepAliveRequest, retired bool) {
	s.k.mu.Lock()
	defer s.k.mu.Unlock()
	if s.retired {
		return nil, true
	}
	now := time.Now()
	requests = make([]pb.LeaseKeepAliveRequest, 0, len(s.queue))
	s.sent = slices.Grow(s.sent, len(s.queue))
	for _, l := range s.queue {
		if l.due {
			s.sent = append(s.sent, sentRenewal{lease: l, round: l.round, at: now})
			requests = append(requests, pb.LeaseKeepAliveRequest{ID: int64(l.id)})
		}
	}
	s.queue = nil
	return requests, false
}

func (s *renewalStream) enqueue(l *lease) {
	s.queue = append(s.queue, l)
	poke(s.wake)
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

// retire ends s cleanly: it closes the sending side, and reads to the end.
func (s *renewalStream) retire() {
	s.retired = true
	if s.call.Blocked() {
		s.cancel() // there is no server to take leave of
		return
	}
	s.k.book.seeOff(s)
	poke(s.wake)
	timer := time.AfterFunc(lingerLimit, s.cancel)
	context.AfterFunc(s.ctx, func() { timer.Stop() })
}
