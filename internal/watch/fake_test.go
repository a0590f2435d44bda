package watch

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/etcdx/etcdx/internal/stream/streamtest"
)

var errReset = status.Error(codes.Unavailable, "connection reset")

// A member is how the server behind one stream behaves.
type member struct {
	dialErr         error
	frozen          bool
	stuckAt         int64 // it applies nothing after this revision, if that is set
	proxy           bool  // it assigns IDs, and ignores progress requests
	kine            bool  // it assigns IDs, ignores a create that has one, and names no member
	old             bool  // its progress replies cannot be trusted
	ignoresProgress bool
	maxEvents       int              // a response with more breaks the stream, if that is set
	refuse          map[string]error // by key, or "*" for all
}

// A fakeCluster answers watch streams on synctest's clock.
type fakeCluster struct {
	roundTrip time.Duration

	mu                  sync.Mutex
	history             []*mvccpb.Event
	revision, compacted int64
	// The coming streams go to the members in next, and after that to usual.
	next    []member
	usual   member
	streams []*fakeStream
}

type fakeStream struct {
	grpc.ClientStream
	member
	c       *fakeCluster
	ctx     context.Context
	stop    context.CancelCauseFunc
	attempt *streamtest.Attempt
	out     chan *pb.WatchResponse

	requests          []*pb.WatchRequest
	arrived, answered int // counts of requests
	watchers          map[int64]*modelWatcher
	nextID            int64
	servedThrough     int64
}

// do runs f under the lock, and then lets the members act.
func (c *fakeCluster) do(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
	for _, s := range c.streams {
		if !s.frozen && s.ctx.Err() == nil {
			s.serve()
		}
	}
}

func (c *fakeCluster) dial(ctx context.Context, a *streamtest.Attempt) (grpc.ClientStream, error) {
	s := &fakeStream{c: c, attempt: a, out: make(chan *pb.WatchResponse, 1<<14), watchers: make(map[int64]*modelWatcher)}
	s.ctx, s.stop = context.WithCancelCause(ctx)
	var err error
	c.do(func() {
		if s.member = c.usual; len(c.next) > 0 {
			s.member, c.next = c.next[0], c.next[1:]
		}
		c.streams = append(c.streams, s)
		if err = s.dialErr; err != nil {
			s.stop(err)
		}
	})
	return s, err
}

// call answers a unary call on a's connection.
func (c *fakeCluster) call(_ context.Context, a *streamtest.Attempt, req, reply any) (err error) {
	c.do(func() {
		if read, ok := req.(*pb.RangeRequest); ok {
			if read.Revision < c.compacted {
				err = rpctypes.ErrGRPCCompacted
			}
			return
		}
		s := c.streams[slices.IndexFunc(c.streams, func(s *fakeStream) bool { return s.attempt == a })]
		resp := reply.(*pb.StatusResponse)
		resp.Header, resp.Version = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: s.applied()}, "3.7.4"
		if s.old {
			resp.Version = "3.5.7"
		}
	})
	return err
}

func (s *fakeStream) SendMsg(m any) error {
	s.c.do(func() { s.requests = append(s.requests, m.(*pb.WatchRequest)) })
	time.AfterFunc(s.c.roundTrip, func() { s.c.do(func() { s.arrived++ }) })
	return nil
}

func (s *fakeStream) RecvMsg(m any) error {
	select {
	case resp := <-s.out:
		proto.Merge(protoadapt.MessageV2Of(m.(*pb.WatchResponse)), protoadapt.MessageV2Of(resp))
		return nil
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	}
}

func (s *fakeStream) applied() int64 {
	if s.stuckAt > 0 {
		return s.stuckAt
	}
	return s.c.revision
}

func (s *fakeStream) send(resp *pb.WatchResponse) {
	resp.Header = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: s.applied()}
	if s.kine || s.proxy && resp.Created && resp.Canceled {
		resp.Header = &pb.ResponseHeader{Revision: s.applied()}
	}
	s.out <- resp
}

func (s *fakeStream) serve() {
	for s.answered < s.arrived {
		s.handle(s.requests[s.answered])
		s.answered++
	}
	if s.applied() != s.servedThrough {
		s.servedThrough = s.applied()
		for _, w := range s.watchers {
			s.catchUp(w)
		}
	}
}

func (s *fakeStream) handle(req *pb.WatchRequest) {
	create := req.GetCreateRequest()
	future := func(w *modelWatcher) bool { return w.req.StartRevision > s.applied() }
	switch {
	case create != nil:
		s.create(create)
	case req.GetCancelRequest() != nil:
		delete(s.watchers, req.GetCancelRequest().WatchId)
	case !s.proxy && !s.ignoresProgress && !slices.ContainsFunc(slices.Collect(maps.Values(s.watchers)), future):
		s.send(&pb.WatchResponse{WatchId: -1})
	}
}

func (s *fakeStream) create(req *pb.WatchCreateRequest) {
	if s.kine && req.WatchId != 0 {
		return
	}
	if len(req.RangeEnd) > 0 && string(req.RangeEnd) <= string(req.Key) {
		s.send(&pb.WatchResponse{WatchId: -1, Created: true, Canceled: true, CancelReason: "the range is empty"})
		return
	}
	for _, key := range []string{string(req.Key), "*"} {
		if err := s.refuse[key]; err != nil {
			s.send(&pb.WatchResponse{WatchId: -1, Created: true, Canceled: true, CancelReason: err.Error()})
			return
		}
	}
	w := &modelWatcher{id: req.WatchId, req: req, next: req.StartRevision}
	if s.proxy || s.kine {
		w.id = s.nextID
		s.nextID++
	}
	if w.next == 0 {
		w.next = s.applied() + 1
	}
	s.send(&pb.WatchResponse{WatchId: w.id, Created: true})
	if w.next < s.c.compacted {
		s.send(&pb.WatchResponse{WatchId: w.id, Canceled: true, CompactRevision: s.c.compacted})
		return
	}
	s.watchers[w.id] = w
	s.catchUp(w)
}

func (s *fakeStream) catchUp(w *modelWatcher) {
	var events []*mvccpb.Event
	for _, ev := range s.c.history {
		if rev := ev.Kv.ModRevision; rev >= w.next && rev <= s.applied() && string(ev.Kv.Key) == string(w.req.Key) {
			events = append(events, ev)
		}
	}
	w.next = max(w.next, s.applied()+1)
	for s.maxEvents > 0 && len(events) > s.maxEvents {
		if !w.req.Fragment || s.proxy {
			s.stop(status.Error(codes.ResourceExhausted, "grpc: received message larger than max"))
			return
		}
		s.send(&pb.WatchResponse{WatchId: w.id, Events: events[:s.maxEvents], Fragment: true})
		events = events[s.maxEvents:]
	}
	if len(events) > 0 {
		s.send(&pb.WatchResponse{WatchId: w.id, Events: events})
	}
}
