package lease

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
	keepAliveMethod = "/etcdserverpb.Lease/LeaseKeepAlive"
	// drainTimeout is how long a stream that is no longer needed has to end
	// cleanly. Servers before 3.7 count one that is canceled as Unavailable,
	// which trips the usual alert on failed requests.
	drainTimeout = 5 * time.Second
	// closeWait is the same within Close, which an unresponsive member must not hold up.
	closeWait = 500 * time.Millisecond
)

// A renewalStream is one LeaseKeepAlive call. It has a goroutine for each
// direction, so that a member that is stuck holds up nothing else.
type renewalStream struct {
	k       *renewer
	ctx     context.Context
	cancel  context.CancelFunc
	attempt stream.Attempt
	began   time.Time
	wake    chan struct{}

	// The rest is guarded by k.mu.
	queue []*lease
	sent  []sentRenewal // and not answered, in order

	opened, worked time.Time // zero until it has
	draining       bool
}

type sentRenewal struct {
	lease *lease
	round uint32
	at    time.Time
}

// openStream starts a stream that renews leases as soon as it is open.
func (k *renewer) openStream(now time.Time, leases []*lease) *renewalStream {
	s := &renewalStream{k: k, began: now, wake: make(chan struct{}, 1), queue: leases}
	s.ctx, s.cancel = context.WithCancel(k.ctx)
	s.attempt = k.Opener.NewAttempt(k.prev, stream.Request{Method: keepAliveMethod, MaxBackoff: maxBackoff, Notify: s.notify})
	go func() {
		defer s.cancel()
		k.ended(s, s.run())
	}()
	return s
}

func (s *renewalStream) notify(err error) {
	k := s.k
	k.mu.Lock()
	defer k.mu.Unlock()
	if err != nil && !errors.Is(err, stream.ErrMove) && !s.draining {
		now := time.Now()
		k.failed(s, err, time.Time{}, now)
		k.advance(now)
	}
}

func (s *renewalStream) run() error {
	call, err := s.attempt.Open(s.ctx)
	if err != nil {
		return err
	}
	s.k.mu.Lock()
	s.opened = time.Now()
	s.k.mu.Unlock()

	go s.send(call)
	for {
		resp := new(pb.LeaseKeepAliveResponse)
		if err := call.RecvMsg(resp); err != nil {
			return err
		}
		s.k.answered(s, resp)
	}
}

func (s *renewalStream) send(call grpc.ClientStream) {
	for {
		requests, draining := s.takeQueue()
		if draining {
			_ = call.CloseSend()
			return
		}
		for i := range requests {
			if err := call.SendMsg(&requests[i]); err != nil {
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
func (s *renewalStream) takeQueue() (requests []pb.LeaseKeepAliveRequest, draining bool) {
	s.k.mu.Lock()
	defer s.k.mu.Unlock()
	if s.draining {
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
	stream.Signal(s.wake)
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

// drain ends s cleanly: it closes the sending side, and reads to the end.
func (s *renewalStream) drain() {
	s.draining = true
	if s.attempt.Waiting() {
		s.cancel() // no server has seen it
		return
	}
	s.k.Registry.trackDraining(s)
	stream.Signal(s.wake)
	timer := time.AfterFunc(drainTimeout, s.cancel)
	context.AfterFunc(s.ctx, func() { timer.Stop() })
}
