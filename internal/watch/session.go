package watch

import (
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
)

// maxCreates is how many create requests may be unanswered on a stream. It bounds
// what is kept for watches that end while the server is silent.
const maxCreates = 1000

// A subscription is one watch on one stream.
type subscription struct {
	watch   *watch // nil once it has left the watch
	session *session

	id        int64           // the one asked for, or zero; once live, the server's
	start     int64           // the revision that was asked for
	createdAt int64           // the store's revision when it confirmed the watch, or zero if unknown
	fragments []*mvccpb.Event // of a response that has not all come

	earlierAsks int   // how many progress requests went out before the create
	progressRev int64 // the latest progress reply, to resume from once it is trusted

	live      bool // confirmed by the server
	hasEvents bool
	// caughtUp is set once the server can no longer say that start is compacted.
	caughtUp bool
	age      uint8 // ticks since it was confirmed, until it has caught up
}

// A serverKind is what is at the other end of a stream.
type serverKind int

const (
	kindUnknown serverKind = iota
	// kindMember answers creates in order, and uses the IDs that they carry.
	kindMember
	// kindProxy is grpc-proxy, kine, or anything else that assigns its own IDs.
	// It may answer creates in any order, so they must go one at a time.
	kindProxy
)

// A session is the state of the watch protocol on one gRPC stream. Responses go
// in through receive, and requests come out through outbox.
type session struct {
	set  *set
	kind serverKind
	// retired is set once the session takes no more watches. It serves those that
	// it has until another has taken them over.
	retired bool
	// held keeps the queue back until resume is called.
	held bool
	// readable is a revision that a recent read did not find compacted, or zero.
	readable    int64
	readableAge int // in ticks, since that read returned

	queue    []*subscription // not yet sent; may hold some that have left
	creating []*subscription // sent and unanswered, in order; likewise
	live     map[int64]*subscription
	lastID   int64
	outbox   []*pb.WatchRequest

	revision  int64 // the newest that the server has shown
	gotEvents bool  // since the last tick
	progress  progressLog
}

// A refusal is a server's no to one watch, which has lost its subscription.
type refusal struct {
	watch *watch
	err   error
}

func (s *session) subscribe(w *watch) {
	if len(s.queue) > 2*len(s.set.watches) {
		s.queue = slices.DeleteFunc(s.queue, func(sub *subscription) bool { return sub.watch == nil })
	}
	sub := &subscription{watch: w, session: s}
	w.subs = append(w.subs, sub)
	s.queue = append(s.queue, sub)
	s.sendCreates()
}

// idle reports whether s has no watch, nor any to come.
func (s *session) idle() bool { return len(s.live)+len(s.creating)+len(s.queue) == 0 }

func (s *session) retire() {
	s.retired = true
	for _, sub := range s.queue {
		s.release(sub)
	}
	s.queue = nil
}

// release takes sub from its watch, and finds the watch another session if that
// was its last.
func (s *session) release(sub *subscription) {
	if w := sub.watch; w != nil {
		sub.leave()
		if len(w.subs) == 0 {
			s.set.place(w)
		}
	}
}

// leave parts sub from its watch, without telling the server.
func (sub *subscription) leave() {
	w := sub.watch
	w.subs = slices.DeleteFunc(w.subs, func(other *subscription) bool { return other == sub })
	if sub.live {
		delete(sub.session.live, sub.id)
	}
	sub.watch = nil
}

// cancel is leave, and tells the server. An unanswered create is canceled when
// its answer comes.
func (sub *subscription) cancel() {
	sub.leave()
	if sub.live {
		sub.session.sendCancel(sub.id)
	}
}

// restart replaces sub by one that starts where its watch now is.
func (sub *subscription) restart() {
	w, s := sub.watch, sub.session
	sub.cancel()
	if s.retired {
		s.set.place(w)
	} else {
		s.subscribe(w)
	}
}

func (s *session) sendCancel(id int64) {
	s.outbox = append(s.outbox, &pb.WatchRequest{
		RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}},
	})
}

func (s *session) sendCreates() {
	limit := 1
	if s.kind == kindMember {
		limit = maxCreates
	}
	for len(s.creating) < limit && len(s.queue) > 0 {
		w := s.queue[0].watch
		if w == nil {
			shift(&s.queue)
			continue
		}
		// A member needs no read. kine is sent no ping.
		if s.needsRead(w) && s.kind == kindUnknown && s.set.namesCluster {
			s.sendPing()
			return
		}
		if s.held || s.needsRead(w) {
			return
		}
		s.sendCreate(shift(&s.queue), w.request, s.startFor(w))
	}
	if len(s.queue) == 0 {
		s.readable = 0
	}
}

func (s *session) resume() {
	s.held = false
	s.sendCreates()
}

func shift(queue *[]*subscription) *subscription {
	q := *queue
	first := q[0]
	q[0], *queue = nil, q[1:]
	if len(q) == 1 {
		*queue = nil
	}
	return first
}

// ping is sendPing, unless an answer is on its way or no watch needs one.
func (s *session) ping() {
	if len(s.creating) == 0 && len(s.live) > 0 {
		s.sendPing()
	}
}

// sendPing asks for a watch on an empty range. The refusal shows the server's kind and
// revision, and unlike a progress reply it always comes.
func (s *session) sendPing() {
	key := []byte("etcdx")
	s.sendCreate(&subscription{session: s}, &pb.WatchCreateRequest{Key: key, RangeEnd: key}, 0)
}

func (s *session) sendCreate(sub *subscription, r *pb.WatchCreateRequest, start int64) {
	s.lastID++ // from 1, while grpc-proxy's start at 0 and so never match
	// Workaround: kine refuses or ignores a create that carries an ID.
	if s.set.namesCluster && s.kind != kindProxy {
		sub.id = s.lastID
	}
	sub.start, sub.earlierAsks = start, s.progress.asked
	s.creating = append(s.creating, sub)
	s.outbox = append(s.outbox, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{
			WatchId: sub.id, Key: r.Key, RangeEnd: r.RangeEnd, StartRevision: sub.start,
			ProgressNotify: r.ProgressNotify, Filters: r.Filters, PrevKv: r.PrevKv, Fragment: r.Fragment || s.set.oversized > 0,
		},
	}})
}

// startFor returns the revision to ask for. Workaround: a watch that starts above the
// store's revision makes a member ignore progress requests, so it resumes one early. Not
// so in grpc-proxy, where asking for a compacted revision silences the range.
func (s *session) startFor(w *watch) int64 {
	aboveStore, asAsked := w.next > max(s.revision, 1), w.next == w.request.StartRevision
	if s.kind == kindMember && aboveStore && !asAsked {
		return w.next - 1
	}
	return w.next
}

// receive takes one response. The caller must fail or place the watch of a refusal.
func (s *session) receive(resp *pb.WatchResponse) *refusal {
	header := resp.Header
	if header == nil {
		header = &pb.ResponseHeader{}
	}
	if resp.Created {
		return s.created(resp, header)
	}
	s.revision = max(s.revision, header.Revision, resp.CompactRevision)
	if resp.WatchId == clientv3.InvalidWatchID {
		if len(resp.Events) == 0 && !resp.Canceled && header.Revision > 0 {
			s.progressed(header)
		}
		return nil
	}

	switch sub := s.live[resp.WatchId]; {
	case sub == nil: // it was canceled from here
	case resp.CompactRevision != 0:
		s.compacted(sub, resp.CompactRevision, header)
	case resp.Canceled:
		return sub.refused(resp.CancelReason)
	case len(resp.Events) > 0 || len(sub.fragments) > 0:
		s.gotEvents = true
		sub.receiveEvents(resp, header)
	case header.Revision > 0 && !sub.watch.isPast(header.Revision):
		// A notification for one watch is in order on every server version.
		sub.watch.advance(header.Revision)
		sub.watch.reader.deliver(compat.WatchResponse(header, nil))
	}
	return nil
}

// created takes the answer to the oldest unanswered create.
func (s *session) created(resp *pb.WatchResponse, header *pb.ResponseHeader) *refusal {
	if len(s.creating) == 0 {
		return nil
	}
	defer s.sendCreates()
	sub := shift(&s.creating)
	refused := resp.Canceled || resp.WatchId == clientv3.InvalidWatchID
	s.learnKind(header, refused, sub.id, resp.WatchId)
	if header.MemberId != 0 || sub.start == 0 { // otherwise grpc-proxy only echoes the request
		sub.createdAt = header.Revision
		s.revision = max(s.revision, header.Revision)
	}

	switch {
	case sub.watch == nil && !refused:
		s.sendCancel(resp.WatchId)
	case sub.watch == nil:
	case refused:
		return sub.refused(resp.CancelReason)
	default:
		sub.id, sub.live = resp.WatchId, true
		s.live[sub.id] = sub
		sub.confirm(header)
	}
	if s.kind == kindUnknown && len(s.queue) == 0 {
		s.ping() // now, while the stream's token is known to be good: etcd logs a stale one
	}
	return nil
}

// learnKind reads the answer to a create. grpc-proxy passes on a member's header when it
// confirms a watch, but not when it refuses one. So the confirmation of a create with no
// ID may be from either.
func (s *session) learnKind(header *pb.ResponseHeader, refused bool, askedID, givenID int64) {
	s.set.namesCluster = s.set.namesCluster || header.ClusterId != 0
	switch {
	case header.MemberId == 0, !refused && givenID != askedID:
		s.kind = kindProxy
	case s.kind == kindUnknown && (refused || askedID != 0):
		s.kind = kindMember
	}
}

func (sub *subscription) confirm(header *pb.ResponseHeader) {
	w := sub.watch
	fromNow, storeKnown := sub.start == 0, sub.createdAt > 0
	needsNoHistory := storeKnown && sub.start > sub.createdAt
	sub.caughtUp = fromNow || needsNoHistory
	if w.next == 0 {
		w.advance(sub.createdAt)
		w.floor = w.next
	}
	if w.next > 0 && w.next-1 <= sub.createdAt {
		w.begun = true
	}
	if !w.confirmed {
		w.start(header)
	}
	// A watch from now has a gap if another stream gave it an earlier now.
	mayBeLater := !storeKnown || sub.createdAt >= w.next
	if fromNow && w.next > 0 && mayBeLater {
		sub.restart()
	}
}

func (sub *subscription) refused(reason string) *refusal {
	r := &refusal{watch: sub.watch, err: rpctypes.ErrGRPCWatchCanceled}
	if reason != "" {
		r.err = errors.New(reason)
	}
	sub.leave()
	return r
}

func (s *session) compacted(sub *subscription, revision int64, header *pb.ResponseHeader) {
	w := sub.watch
	if sub.start < revision && revision <= w.next {
		sub.restart() // the watch needs nothing that is gone
		return
	}
	sub.cancel()
	last := compat.WatchResponse(header, nil)
	last.Canceled, last.CompactRevision = true, revision
	s.set.fail(w, &last, max(revision, w.next+1))
}

func (sub *subscription) receiveEvents(resp *pb.WatchResponse, header *pb.ResponseHeader) {
	sub.hasEvents = true
	events := resp.Events
	if resp.Fragment || len(sub.fragments) > 0 {
		// A fragment may end within a revision, where no watch can resume.
		sub.fragments = append(sub.fragments, events...)
		if resp.Fragment {
			return
		}
		events, sub.fragments = sub.fragments, nil
	}
	sub.watch.deliverEvents(header, events)
}
