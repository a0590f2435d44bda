package watch

import (
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// maxStaleRefusals is how many logins in a row one watch may call for. If none
// of them helps, the token is not what the server objects to.
const maxStaleRefusals = 8

// A watchReader is where a watch's responses go. No method may block.
type watchReader interface {
	// started is called once, when the server first confirms the watch.
	started()
	deliver(clientv3.WatchResponse)
	// end is the last call. err is nil if there is no more to tell.
	end(err error)
}

// A watch is one Watch call, across all the gRPC streams that serve it.
type watch struct {
	reader        watchReader
	request       *pb.WatchCreateRequest // as the caller asked; never modified
	createdNotify bool

	// next is the first revision that the reader may still lack. It is zero for
	// a watch from now, until the server has said when that is.
	next      int64
	confirmed bool // at least once
	ended     bool
	exact     bool // resume at next, and not one before
	refusals  int

	// pendingProgress is how many progress responses the reader is waiting for, and
	// pendingFrom the number of the latest request for one.
	pendingProgress, pendingFrom int

	streamState
}

// streamState is a watch's state on the current gRPC stream.
type streamState struct {
	id        int64
	floor     int64 // events below this were delivered before
	fragments []*mvccpb.Event

	createdAt   int64 // the store's revision when it confirmed the watch
	earlier     int   // how many progress requests went out before the watch
	hasEvents   bool
	progressRev int64 // the latest progress reply, to resume from if it is trusted
}

// A watchSet decides what to ask the server for the watches that share a
// stream, and what to tell their readers. It knows neither network nor clock:
// responses go in through receive, and requests come out through outbox.
type watchSet struct {
	// decide says what to do about a refusal.
	decide func(error) stream.Action

	live map[int64]*watch
	// Watches are created one at a time, because grpc-proxy confirms them in
	// any order and ignores IDs that the client chooses.
	creating *watch
	queue    []*watch
	size     int // watches that have not ended

	outbox   []*pb.WatchRequest
	progress progressLog
}

func newWatch(op compat.WatchOptions, reader watchReader) *watch {
	return &watch{reader: reader, request: op.Request, createdNotify: op.CreatedNotify, next: op.Request.StartRevision}
}

func (s *watchSet) add(w *watch) {
	s.size++
	s.queue = append(s.queue, w)
	s.createNext()
}

// end ends w, and tells its reader of err if that is not nil.
func (s *watchSet) end(w *watch, err error) {
	if w.ended {
		return
	}
	w.ended = true
	s.size--
	if s.live[w.id] == w {
		s.cancel(w.id)
	}
	w.reader.end(err)
}

func (s *watchSet) endAll(err error) {
	for _, w := range s.all() {
		s.end(w, err)
	}
}

func (s *watchSet) cancel(id int64) {
	delete(s.live, id)
	s.outbox = append(s.outbox, &pb.WatchRequest{
		RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}},
	})
}

// waiting returns the watches that the current stream does not serve.
func (s *watchSet) waiting() []*watch {
	all := append([]*watch{s.creating}, s.queue...)
	return slices.DeleteFunc(all, func(w *watch) bool { return w == nil || w.ended })
}

// all returns every watch, those that have run longest first.
func (s *watchSet) all() []*watch {
	all := make([]*watch, 0, s.size)
	for _, w := range s.live {
		all = append(all, w)
	}
	slices.SortFunc(all, func(a, b *watch) int { return int(a.id - b.id) })
	return append(all, s.waiting()...)
}

// restart queues every watch for a new stream. Half-received responses are
// dropped, and will come again.
func (s *watchSet) restart() {
	s.queue = s.all()
	for _, w := range s.queue {
		s.leave(w)
		w.pendingProgress, w.pendingFrom = min(w.pendingProgress, 1), 0
	}
	s.live, s.creating, s.outbox, s.progress = make(map[int64]*watch), nil, nil, progressLog{}
	s.createNext()
}

// leave ends w's leg, and settles where the next one starts.
func (s *watchSet) leave(w *watch) {
	if s.progress.trusted && w.progressRev >= w.next && w.progressRev > 0 {
		w.next = w.progressRev + 1
	}
	w.streamState = streamState{}
}

func (s *watchSet) createNext() {
	for s.creating == nil && len(s.queue) > 0 {
		w := s.queue[0]
		s.queue[0], s.queue = nil, s.queue[1:]
		if !w.ended {
			s.create(w)
		}
	}
}

func (s *watchSet) create(w *watch) {
	s.creating = w
	w.streamState = streamState{earlier: s.progress.asked}
	start := w.next
	if !w.exact && w.next > 1 && w.next != w.request.StartRevision {
		// A watch that starts above the store's revision makes the server ignore
		// progress requests. So start one early, and drop what comes twice.
		start, w.floor = w.next-1, w.next
	}
	r := w.request
	s.outbox = append(s.outbox, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{
			Key: r.Key, RangeEnd: r.RangeEnd, StartRevision: start,
			ProgressNotify: r.ProgressNotify, Filters: r.Filters, PrevKv: r.PrevKv, Fragment: r.Fragment,
		},
	}})
}

// receive takes one response. If it returns an error, no more watches are
// created until restart or retry, but the live ones carry on.
func (s *watchSet) receive(resp *pb.WatchResponse) error {
	header := resp.Header
	if header == nil {
		header = &pb.ResponseHeader{}
	}
	if resp.Created {
		return s.created(resp, header)
	}
	if resp.WatchId == clientv3.InvalidWatchID {
		if len(resp.Events) == 0 && !resp.Canceled && header.Revision > 0 {
			s.progressed(header)
		}
		return nil
	}

	w := s.live[resp.WatchId]
	switch {
	case w == nil: // it was canceled from here
	case resp.CompactRevision != 0:
		s.compacted(w, resp.CompactRevision, header)
	case resp.Canceled:
		delete(s.live, w.id)
		s.leave(w)
		if err := s.refused(w, resp.CancelReason); err != nil {
			s.queue = append(s.queue, w)
			return err
		}
	case len(resp.Events) > 0 || len(w.fragments) > 0:
		w.receiveEvents(resp, header)
	case header.Revision > 0:
		// A notification for one watch is in order on every server version.
		if w.next > 0 {
			w.next = max(w.next, header.Revision+1)
		}
		w.reader.deliver(clientv3.WatchResponse{Header: header})
	}
	return nil
}

func (s *watchSet) created(resp *pb.WatchResponse, header *pb.ResponseHeader) error {
	w := s.creating
	refused := resp.Canceled || resp.WatchId == clientv3.InvalidWatchID
	switch {
	case w == nil || w.ended:
		if !refused {
			s.cancel(resp.WatchId)
		}
	case refused:
		if err := s.refused(w, resp.CancelReason); err != nil {
			return err // w stays in creating, which holds the queue
		}
	default:
		s.confirm(w, resp.WatchId, header)
	}
	s.creating = nil
	s.createNext()
	return nil
}

func (s *watchSet) confirm(w *watch, id int64, header *pb.ResponseHeader) {
	s.live[id] = w
	w.id, w.createdAt = id, header.Revision
	w.exact, w.refusals = false, 0
	if w.next == 0 && header.Revision > 0 {
		w.next = header.Revision + 1
	}
	if w.confirmed {
		return
	}
	w.confirmed = true
	if w.createdNotify {
		w.reader.deliver(clientv3.WatchResponse{Header: header, Created: true})
	}
	w.reader.started()
}

// refused ends w, unless a new stream could serve it: then it returns why one
// is needed.
func (s *watchSet) refused(w *watch, reason string) error {
	if reason == "" {
		s.end(w, rpctypes.ErrGRPCWatchCanceled)
		return nil
	}
	err := errors.New(reason)
	if action := s.decide(err); action == stream.Login {
		if w.refusals++; w.refusals < maxStaleRefusals {
			return err
		}
	} else if action.Retries() && !errclass.Inspect(err).Expired {
		return err
	}
	s.end(w, err)
	return nil
}

// failWaiting gives up on a new stream. It ends the watches that were waiting
// for one, and carries on with the rest.
func (s *watchSet) failWaiting(err error) {
	for _, w := range s.waiting() {
		s.end(w, err)
	}
	s.creating, s.queue = nil, nil
}

func (s *watchSet) compacted(w *watch, revision int64, header *pb.ResponseHeader) {
	if w.floor > 0 && revision <= w.next {
		// Only the revision that was asked for twice is gone.
		s.cancel(w.id)
		s.leave(w)
		w.exact = true
		s.queue = append(s.queue, w)
		s.createNext()
		return
	}
	w.reader.deliver(clientv3.WatchResponse{Header: header, Canceled: true, CompactRevision: revision})
	s.end(w, nil)
}

func (w *watch) receiveEvents(resp *pb.WatchResponse, header *pb.ResponseHeader) {
	w.hasEvents = true
	events := resp.Events
	if resp.Fragment || len(w.fragments) > 0 {
		// A fragment may end within a revision, where no watch can resume.
		if w.fragments = append(w.fragments, events...); resp.Fragment {
			return
		}
		events, w.fragments = w.fragments, nil
	}
	for len(events) > 0 && events[0].GetKv().GetModRevision() < w.floor {
		events = events[1:]
	}
	if len(events) == 0 {
		return
	}
	// Not the header's revision: while catching up, that is the store's newest.
	w.next = events[len(events)-1].GetKv().GetModRevision() + 1
	w.reader.deliver(clientv3.WatchResponse{Header: header, Events: events})
}
