package lease

import (
	"cmp"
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
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
	"github.com/etcdx/etcdx/internal/stream/streamtest"
)

// A leaseScript plays the server for a renewer, on synctest's clock.
type leaseScript struct {
	*lessor
	t      *testing.T
	start  time.Time
	opener *streamtest.Opener
	// answer decides on each renewal. Streams are numbered from 0, and answer in
	// order, so a delay holds up what follows.
	answer func(r scriptedRenewal) scriptedAnswer
	// read decides on each quorum read. By default they are answered at once.
	read func(at time.Duration) scriptedAnswer
	// grantRoundTrip is how long a Grant takes.
	grantRoundTrip time.Duration
	// swapFirst has a stream answer its first two renewals out of order.
	swapFirst   bool
	dialTimeout time.Duration

	mu      sync.Mutex
	streams []*scriptedStream
	seen    []scriptedRenewal
	reads   int
}

type scriptedRenewal struct {
	stream int
	id     clientv3.LeaseID
	at     time.Duration // since the start
}

type scriptedAnswer struct {
	after         time.Duration // holds up the renewals behind it
	roundTrip     time.Duration // does not
	term, cluster uint64        // 1 by default
	ttl           int64
	err           error
	last          bool // the stream ends after this response
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const never = time.Hour

func scriptLeases(t *testing.T, answer func(scriptedRenewal) scriptedAnswer, test func(*leaseScript)) {
	synctest.Test(t, func(t *testing.T) {
		s := &leaseScript{t: t, start: time.Now(), answer: answer}
		s.opener = &streamtest.Opener{Dial: s.openScripted}
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{} }
		client := scriptedClient{Opener: s.opener, script: s}
		s.lessor = New(client, client, new(Registry), true).(*lessor)
		defer func() {
			_ = s.Close()
			time.Sleep(time.Minute) // for the streams to drain
		}()
		test(s)
	})
}

func (a scriptedAnswer) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: cmp.Or(a.cluster, 1), RaftTerm: cmp.Or(a.term, 1)}
}

func (s *leaseScript) now() time.Duration { return time.Since(s.start) }

// scriptedClient is the script's Client and Service.
type scriptedClient struct {
	*streamtest.Opener
	Service
	script *leaseScript
}

func (scriptedClient) ToUserError(err error) error  { return err }
func (scriptedClient) DialCauses(error) error       { return nil }
func (scriptedClient) OpenTimeout() time.Duration   { return never }
func (c scriptedClient) DialTimeout() time.Duration { return c.script.dialTimeout }
func (scriptedClient) Closing() bool                { return true }
func (scriptedClient) Closed() bool                 { return false }
func (scriptedClient) Close() error                 { return nil }

func (c scriptedClient) QuorumRead(ctx context.Context) (stream.Cluster, error) {
	s := c.script
	s.mu.Lock()
	s.reads++
	s.mu.Unlock()
	answer := s.read(s.now())
	if answer.after == never {
		<-ctx.Done() // a timer would count as growth of the heap
	}
	if !retry.Sleep(ctx, answer.roundTrip+answer.after) {
		return stream.Cluster{}, ctx.Err()
	}
	if answer.err != nil {
		return stream.Cluster{}, answer.err
	}
	return stream.Cluster{ID: s.opener.Cluster().ID, Term: answer.header().GetRaftTerm()}, nil
}

// TimedGrant grants the ID that equals the TTL, in the client's cluster.
func (c scriptedClient) TimedGrant(_ context.Context, ttl int64) (*clientv3.LeaseGrantResponse, time.Time, error) {
	header, sent := scriptedAnswer{cluster: c.script.opener.Cluster().ID}.header(), time.Now()
	time.Sleep(c.script.grantRoundTrip)
	return &clientv3.LeaseGrantResponse{ResponseHeader: header, ID: clientv3.LeaseID(ttl), TTL: ttl}, sent, nil
}

// granted records a Grant that was sent at the start.
func (s *leaseScript) granted(id clientv3.LeaseID, ttl int64) {
	s.Registry.ledger.granted(id, ack{sent: s.start, cluster: 1, term: 1, ttl: seconds(ttl)})
}

type scriptedStream struct {
	grpc.ClientStream
	ctx      context.Context
	script   *leaseScript
	attempt  *streamtest.Attempt
	number   int
	requests chan scriptedRenewal
	sent     int
	first    scriptedRenewal
	over     bool
	ended    error // guarded by script.mu
}

func (s *leaseScript) openScripted(ctx context.Context, a *streamtest.Attempt) (grpc.ClientStream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := &scriptedStream{ctx: ctx, script: s, attempt: a, number: len(s.streams), requests: make(chan scriptedRenewal, 1<<11)}
	s.streams = append(s.streams, stream)
	return stream, nil
}

func (s *scriptedStream) SendMsg(m any) error {
	req := m.(*pb.LeaseKeepAliveRequest)
	r := scriptedRenewal{stream: s.number, id: clientv3.LeaseID(req.ID), at: time.Since(s.script.start)}
	s.script.mu.Lock()
	s.script.seen = append(s.script.seen, r)
	s.script.mu.Unlock()
	s.sent++
	if s.sent == 1 && s.script.swapFirst {
		s.first = r
		return nil
	}
	select {
	case s.requests <- r:
	case <-s.ctx.Done():
	}
	if s.sent == 2 && s.script.swapFirst {
		s.requests <- s.first
	}
	return nil
}

func (s *scriptedStream) CloseSend() error {
	close(s.requests)
	return nil
}

func (s *scriptedStream) RecvMsg(m any) (err error) {
	defer func() {
		s.script.mu.Lock()
		defer s.script.mu.Unlock()
		s.ended = err
	}()
	if s.over {
		return io.EOF
	}
	select {
	case r, ok := <-s.requests:
		if !ok {
			return io.EOF
		}
		answer := s.script.answer(r)
		if retry.Sleep(s.ctx, max(r.at+answer.roundTrip-s.script.now(), 0)+answer.after) {
			s.over = answer.last
			resp := m.(*pb.LeaseKeepAliveResponse)
			resp.Header, resp.ID, resp.TTL = answer.header(), int64(r.id), answer.ttl
			return answer.err
		}
	case <-s.ctx.Done():
	}
	return status.FromContextError(s.ctx.Err()).Err()
}

// A heldLease is a listener that reads its channel to the end.
type heldLease struct {
	slot   *stream.CauseSlot
	cancel context.CancelFunc
	closed chan time.Duration
}

func (s *leaseScript) hold(ctx context.Context, id clientv3.LeaseID) *heldLease {
	h := &heldLease{closed: make(chan time.Duration, 1)}
	ctx, h.cancel = context.WithCancel(ctx)
	ctx, h.slot = stream.WithCauseSlot(ctx)
	ch, err := s.KeepAlive(ctx, id)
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
			s.t.Fatalf("lease %d was closed at %v: %v", i, <-h.closed, h.slot.Get())
		}
	}
}

func (s *leaseScript) expectClosed(h *heldLease, from, to time.Duration, causes ...error) {
	s.t.Helper()
	if at := <-h.closed; at < from || at > to {
		s.t.Errorf("the channel closed at %v, want from %v to %v", at, from, to)
	}
	for _, want := range causes {
		if !errors.Is(h.slot.Get(), want) {
			s.t.Errorf("the cause is %v, want %v", h.slot.Get(), want)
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

func (s *leaseScript) openStreams() int {
	return len(slices.DeleteFunc(s.endings(), func(err error) bool { return err != nil }))
}

func (s *leaseScript) quorumReads() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reads
}

// notify passes err to a stream's Notify.
func (s *leaseScript) notify(number int, err error) {
	s.mu.Lock()
	attempt := s.streams[number].attempt
	s.mu.Unlock()
	attempt.Notify(err)
}

// holdMany holds the leases from 1 to n.
func (s *leaseScript) holdMany(n clientv3.LeaseID) (held []*heldLease) {
	for id := range n {
		held = append(held, s.hold(s.t.Context(), id+1))
	}
	return held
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
