package watch

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream/streamtest"
)

var (
	errReset     = status.Error(codes.Unavailable, "connection reset")
	errOversized = status.Error(codes.ResourceExhausted, "grpc: received message larger than max")
)

// A fakeCluster puts a modelServer behind each stream, and runs them on synctest's clock.
type fakeCluster struct {
	roundTrip time.Duration
	readTime  time.Duration

	mu sync.Mutex
	modelStore
	// lead is by how much the raft index is ahead of the revision.
	lead int64
	// The coming streams go to the members in next, and after that to usual.
	next    []member
	usual   member
	streams []*fakeStream
	// strangers is how many of the coming Status calls another member answers.
	strangers   int
	statusErr   error
	statusCalls int
	readsFrom   uint64  // the cluster that answers reads, if not 1
	readErrs    []error // for the coming reads
}

type fakeStream struct {
	*streamtest.Pipe[*pb.WatchRequest, *pb.WatchResponse]
	*modelServer
	requests []*pb.WatchRequest // all that were sent
	arrived  int                // how many of them have reached the inbox
}

// do runs f under the lock, and then lets the members act.
func (c *fakeCluster) do(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
	for _, s := range c.streams {
		if s.Err() == nil {
			s.serve()
		}
	}
}

func (c *fakeCluster) dial(ctx context.Context, a *streamtest.Attempt) (_ grpc.ClientStream, err error) {
	s := new(fakeStream)
	s.Pipe = streamtest.NewPipe[*pb.WatchRequest, *pb.WatchResponse](ctx, a, func(req *pb.WatchRequest) {
		c.do(func() { s.requests = append(s.requests, req) })
		time.AfterFunc(c.roundTrip, func() { c.do(s.arrive) })
	})
	c.do(func() {
		m := c.usual
		if len(c.next) > 0 {
			m, c.next = c.next[0], c.next[1:]
		}
		s.modelServer, err = newModelServer(&c.modelStore, m, nil), m.dialErr
		c.streams = append(c.streams, s)
		if err != nil {
			s.Break(err)
		}
	})
	return s.Pipe, err
}

// call answers a read or a Status on a's connection.
func (c *fakeCluster) call(ctx context.Context, a *streamtest.Attempt, req, reply any) (err error) {
	read, isRead := req.(*pb.RangeRequest)
	if isRead {
		retry.Sleep(ctx, c.readTime)
	}
	c.do(func() {
		if isRead {
			reply.(*pb.RangeResponse).Header = &pb.ResponseHeader{ClusterId: cmp.Or(c.readsFrom, 1)}
			if read.Revision > 0 && read.Revision < c.compacted {
				err = rpctypes.ErrGRPCCompacted
			} else if read.Revision > c.committed {
				err = rpctypes.ErrGRPCFutureRev
			}
			if len(c.readErrs) > 0 {
				err, c.readErrs = c.readErrs[0], c.readErrs[1:]
			}
			return
		}
		c.statusCalls++
		err = c.statusErr
		s := c.streams[slices.IndexFunc(c.streams, func(s *fakeStream) bool { return s.Attempt == a })]
		resp := reply.(*pb.StatusResponse)
		resp.Header, resp.Version, resp.RaftAppliedIndex = s.header(), "3.7.4", uint64(s.revision+c.lead)
		if s.old {
			resp.Version = "3.5.7"
		}
		if c.strangers > 0 {
			c.strangers--
			resp.Header.MemberId++
		}
	})
	return err
}

func (s *fakeStream) arrive() {
	s.inbox = append(s.inbox, s.requests[s.arrived])
	s.arrived++
}

// serve does all that the server has to do.
func (s *fakeStream) serve() {
	if applied := cmp.Or(s.stuckAt, s.committed); applied != s.revision {
		s.revision = applied
		s.flush(s.watchers)
	}
	if s.frozen {
		return
	}
	for len(s.inbox) > 0 {
		s.handleRequest(false)
		s.flush(s.watchers[max(len(s.watchers)-1, 0):]) // only the newest can be behind
	}
	s.transmit()
}

func (s *fakeStream) flush(behind []*modelWatcher) {
	for _, w := range behind {
		s.catchUp(w)
	}
	s.sendControl()
	for len(s.events) > 0 {
		s.sendEvent()
	}
}

func (s *fakeStream) transmit() {
	for _, resp := range s.wire {
		if s.maxEvents > 0 && len(resp.Events) > s.maxEvents {
			s.Break(errOversized)
			break
		}
		s.Respond(resp)
	}
	s.wire = nil
}
