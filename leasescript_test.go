package etcdx

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// A leaseScript plays the server for a keeper, on synctest's clock.
type leaseScript struct {
	*keeper
	t     *testing.T
	start time.Time
	logs  *observer.ObservedLogs
	// answer decides on each renewal. Streams are numbered from 0, and answer in
	// order, so a delay holds up what follows.
	answer func(r scriptedRenewal) scriptedAnswer

	mu        sync.Mutex
	streams   []*scriptedStream
	seen      []scriptedRenewal
	forgotten int
}

type scriptedRenewal struct {
	stream int
	id     clientv3.LeaseID
	at     time.Duration // since the start
}

type scriptedAnswer struct {
	after time.Duration
	ttl   int64
	err   error
	last  bool // the stream ends after this response
}

const never = time.Hour

func scriptLeases(t *testing.T, answer func(scriptedRenewal) scriptedAnswer, test func(*leaseScript)) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.DebugLevel)
		s := &leaseScript{t: t, start: time.Now(), logs: logs, answer: answer}
		s.keeper = newKeeper(context.Background(), &keeperEnv{
			open:       s.openScripted,
			needsLogin: func(err error) bool { return Classify(err) == ClassStaleToken },
			forgetToken: func(time.Time) {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.forgotten++
			},
			logger:    func() *zap.Logger { return zap.New(core) },
			book:      new(leaseBook),
			firstWait: 5 * time.Second,
		}, false)
		defer s.book.awaitStreams(closeWait)
		defer s.halt()
		test(s)
	})
}

type scriptedStream struct {
	grpc.ClientStream
	ctx      context.Context
	script   *leaseScript
	number   int
	requests chan scriptedRenewal
	over     bool
	ended    error // guarded by script.mu
}

func (s *leaseScript) openScripted(ctx context.Context) (pb.Lease_LeaseKeepAliveClient, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := &scriptedStream{ctx: ctx, script: s, number: len(s.streams), requests: make(chan scriptedRenewal, 1<<14)}
	s.streams = append(s.streams, stream)
	return stream, nil
}

func (s *scriptedStream) Send(req *pb.LeaseKeepAliveRequest) error {
	r := scriptedRenewal{stream: s.number, id: clientv3.LeaseID(req.ID), at: time.Since(s.script.start)}
	s.script.mu.Lock()
	s.script.seen = append(s.script.seen, r)
	s.script.mu.Unlock()
	s.requests <- r
	return nil
}

func (s *scriptedStream) CloseSend() error {
	close(s.requests)
	return nil
}

func (s *scriptedStream) Recv() (resp *pb.LeaseKeepAliveResponse, err error) {
	defer func() {
		s.script.mu.Lock()
		defer s.script.mu.Unlock()
		s.ended = err
	}()
	if s.over {
		return nil, io.EOF
	}
	select {
	case r, ok := <-s.requests:
		if !ok {
			return nil, io.EOF
		}
		answer := s.script.answer(r)
		if sleep(s.ctx, answer.after) {
			s.over = answer.last
			return &pb.LeaseKeepAliveResponse{ID: int64(r.id), TTL: answer.ttl}, answer.err
		}
	case <-s.ctx.Done():
	}
	return nil, status.FromContextError(s.ctx.Err()).Err()
}

// A heldLease is a listener that reads its channel to the end.
type heldLease struct {
	slot   *causeSlot
	cancel context.CancelFunc
	closed chan time.Duration
}

func (s *leaseScript) hold(ctx context.Context, id clientv3.LeaseID) *heldLease {
	h := &heldLease{closed: make(chan time.Duration, 1)}
	ctx, h.cancel = context.WithCancel(ctx)
	ctx, h.slot = withCauseSlot(ctx)
	ch, err := s.listen(ctx, id, 16)
	if err != nil {
		s.t.Fatal(err)
	}
	go func() {
		for range ch {
		}
		h.closed <- time.Since(s.start)
	}()
	return h
}

func (s *leaseScript) runFor(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (s *leaseScript) expectHeld(leases ...*heldLease) {
	s.t.Helper()
	for i, h := range leases {
		if len(h.closed) > 0 {
			s.t.Fatalf("lease %d was closed at %v: %v", i, <-h.closed, h.slot.get())
		}
	}
}

func (s *leaseScript) expectClosed(h *heldLease, from, to time.Duration, causes ...error) {
	s.t.Helper()
	if at := <-h.closed; at < from || at > to {
		s.t.Errorf("the channel closed at %v, want from %v to %v", at, from, to)
	}
	for _, want := range causes {
		if !errors.Is(h.slot.get(), want) {
			s.t.Errorf("the cause is %v, want %v", h.slot.get(), want)
		}
	}
}

func (s *leaseScript) renewalsSeen() []scriptedRenewal {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.seen)
}

// endings returns how each stream ended, with nil for those that are open.
func (s *leaseScript) endings() (errs []error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, stream := range s.streams {
		errs = append(errs, stream.ended)
	}
	return errs
}

func promptly(ttl int64) func(scriptedRenewal) scriptedAnswer {
	return func(scriptedRenewal) scriptedAnswer { return scriptedAnswer{ttl: ttl} }
}

// silent answers nothing.
func silent(scriptedRenewal) scriptedAnswer { return scriptedAnswer{after: never} }

// firstThen gives what is sent at the start the first answer, and all else the second.
func firstThen(first, then scriptedAnswer) func(scriptedRenewal) scriptedAnswer {
	return func(r scriptedRenewal) scriptedAnswer {
		if r.at > 0 {
			return then
		}
		return first
	}
}
