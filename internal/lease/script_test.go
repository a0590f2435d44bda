package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
	"github.com/etcdx/etcdx/internal/transport"
)

// A leaseScript plays a member for a lease client, on synctest's clock. gRPC and transport
// are real. Member health is off, so the script also plays its part, and the quorum reads.
type leaseScript struct {
	*lessor
	t      *testing.T
	start  time.Time
	server *etcdtest.Server
	// answer decides on each renewal. Streams are numbered from 0, and answer in
	// order, so a delay holds up what follows.
	answer func(r scriptedRenewal) scriptedAnswer
	// read decides on each quorum read. By default they are answered at once.
	read func(at time.Duration) scriptedAnswer
	// grantRoundTrip is how long a Grant takes.
	grantRoundTrip time.Duration
	// dropsAtEOF has a stream answer nothing once the client has closed its side.
	dropsAtEOF bool
	// swapFirst has a stream answer its first two renewals out of order.
	swapFirst   bool
	dialTimeout time.Duration
	// beforeOpen, if set, may hold up or fail the opening of a stream.
	beforeOpen func(context.Context) error
	// cluster is the one that member health has chosen, or zero.
	cluster atomic.Uint64
	// version is the member's. By default it is unknown, so that no time is earned.
	version string
	// probed, if set, returns the reading of the client's latest probe.
	probed func(at time.Duration) stream.Reading

	mu       sync.Mutex
	streams  []*scriptedStream
	seen     []scriptedRenewal
	reads    int
	notifies []func(error) // of each attempt
	events   []reportedEvent
}

type reportedEvent struct {
	Kind   event.Kind
	Err    error
	Leases []clientv3.LeaseID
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
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		s := &leaseScript{t: t, start: time.Now(), answer: answer}
		s.read = func(time.Duration) scriptedAnswer { return scriptedAnswer{} }
		s.server = etcdtest.StartInMemory(t, s.serve)
		cfg := s.server.Config(grpc.WithChainStreamInterceptor(s.open))
		cfg.Username, cfg.Password = "user", "password"
		client := scriptedClient{Client: transport.New(cfg, transport.Options{}, scriptedFront{script: s}), script: s}
		cli, err := client.Start(t.Context(), func(cli *clientv3.Client) { cli.Auth = client.Auth(cli.Auth) })
		etcdtest.Check(t, err)
		defer func() { _ = cli.Close() }()
		s.lessor = New(client, client, new(Registry), true).(*lessor)
		defer func() { _ = s.Close() }()
		test(s)
	})
}

func (a scriptedAnswer) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: cmp.Or(a.cluster, 1), RaftTerm: cmp.Or(a.term, 1)}
}

func (s *leaseScript) now() time.Duration { return time.Since(s.start) }

// scriptedClient is the script's Client and Service.
type scriptedClient struct {
	*transport.Client
	Service
	script *leaseScript
}

func (scriptedClient) Closing() bool                { return true }
func (scriptedClient) Close() error                 { return nil }
func (c scriptedClient) DialTimeout() time.Duration { return c.script.dialTimeout }

func (c scriptedClient) Cluster() stream.Reading {
	if c.script.probed != nil {
		return c.script.probed(c.script.now())
	}
	return stream.Reading{ID: c.script.cluster.Load()}
}

type scriptedAttempt struct {
	stream.Attempt
	version string
}

func (a scriptedAttempt) Version() string { return a.version }

func (c scriptedClient) NewAttempt(prev stream.Attempt, req stream.Request) stream.Attempt {
	c.script.mu.Lock()
	defer c.script.mu.Unlock()
	c.script.notifies = append(c.script.notifies, req.Notify)
	if scripted, ok := prev.(scriptedAttempt); ok {
		prev = scripted.Attempt
	}
	return scriptedAttempt{c.Client.NewAttempt(prev, req), c.script.version}
}

type scriptedFront struct {
	transport.Front
	script *leaseScript
}

func (f scriptedFront) Publish(kind event.Kind, _, _ string, err error) {
	f.script.report(reportedEvent{Kind: kind, Err: err})
}

func (c scriptedClient) ReportLoss(_ stream.Attempt, why error, lost []clientv3.LeaseID) {
	c.script.report(reportedEvent{event.LeaseLost, why, lost})
}

func (s *leaseScript) report(e reportedEvent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, e)
}

func (c scriptedClient) QuorumRead(ctx context.Context) (stream.Reading, error) {
	s := c.script
	s.mu.Lock()
	s.reads++
	s.mu.Unlock()
	answer := s.read(s.now())
	if answer.after == never {
		<-ctx.Done() // a timer would count as growth of the heap
	}
	if !retry.Sleep(ctx, answer.roundTrip+answer.after) {
		return stream.Reading{}, ctx.Err()
	}
	if answer.err != nil {
		return stream.Reading{}, answer.err
	}
	return stream.Reading{ID: s.cluster.Load(), Term: answer.header().GetRaftTerm()}, nil
}

// TimedGrant grants the ID that equals the TTL, in the client's cluster.
func (c scriptedClient) TimedGrant(_ context.Context, ttl int64) (*clientv3.LeaseGrantResponse, time.Time, error) {
	header, sent := scriptedAnswer{cluster: c.script.cluster.Load()}.header(), time.Now()
	time.Sleep(c.script.grantRoundTrip)
	return &clientv3.LeaseGrantResponse{ResponseHeader: header, ID: clientv3.LeaseID(ttl), TTL: ttl}, sent, nil
}

// granted records a Grant that was sent at the start.
func (s *leaseScript) granted(id clientv3.LeaseID, ttl int64) {
	s.ledger.granted(id, ack{sent: s.start, cluster: 1, term: 1, ttl: seconds(ttl)})
}

func (s *leaseScript) open(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if s.beforeOpen != nil {
		if err := s.beforeOpen(ctx); err != nil {
			return nil, err
		}
	}
	return streamer(ctx, desc, cc, method, opts...)
}

type scriptedStream struct {
	metadata metadata.MD
	ended    error // guarded by script.mu; io.EOF after a clean end
}

// serve is the member's etcdtest.Handler.
func (s *leaseScript) serve(method string, nth int, call grpc.ServerStream) error {
	if method == compat.MethodAuthenticate {
		return call.SendMsg(&pb.AuthenticateResponse{Token: fmt.Sprint(nth)})
	}
	st := new(scriptedStream)
	st.metadata, _ = metadata.FromIncomingContext(call.Context())
	s.mu.Lock()
	s.streams = append(s.streams, st)
	s.mu.Unlock()

	renewals := make(chan scriptedRenewal, 1<<11)
	ctx, cancel := context.WithCancel(call.Context())
	defer cancel()
	go func() {
		if s.receive(call, nth-1, renewals); s.dropsAtEOF {
			cancel()
		}
	}()
	err := s.respond(ctx, call, renewals)
	s.mu.Lock()
	defer s.mu.Unlock()
	st.ended = cmp.Or(err, io.EOF)
	return err
}

// receive notes each renewal as it arrives, however far behind the answers are.
func (s *leaseScript) receive(call grpc.ServerStream, number int, renewals chan<- scriptedRenewal) {
	defer close(renewals)
	for req := new(request); call.RecvMsg(req) == nil; {
		r := scriptedRenewal{stream: number, id: clientv3.LeaseID(req.ID), at: s.now()}
		s.mu.Lock()
		s.seen = append(s.seen, r)
		s.mu.Unlock()
		select {
		case renewals <- r:
		case <-call.Context().Done():
		}
	}
}

func (s *leaseScript) respond(ctx context.Context, call grpc.ServerStream, renewals <-chan scriptedRenewal) error {
	var swapped []scriptedRenewal
	if s.swapFirst {
		swapped = append(swapped, <-renewals)
	}
	for next := range renewals {
		for _, r := range append([]scriptedRenewal{next}, swapped...) {
			answer := s.answer(r)
			if !retry.Sleep(ctx, max(r.at+answer.roundTrip-s.now(), 0)+answer.after) {
				return call.Context().Err()
			}
			if answer.err != nil {
				return answer.err
			}
			err := call.SendMsg(&response{Header: answer.header(), ID: int64(r.id), TTL: answer.ttl})
			if err != nil || answer.last {
				return err
			}
		}
		swapped = nil
	}
	return call.Context().Err()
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

func (s *leaseScript) expectEnded(h *heldLease) {
	s.t.Helper()
	if len(h.closed) == 0 {
		s.t.Fatalf("the channel is still open at %v", s.now())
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
	notify := s.notifies[number]
	s.mu.Unlock()
	notify(err)
}

func (s *leaseScript) reported() []reportedEvent {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.events)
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
