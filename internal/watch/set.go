package watch

import (
	"maps"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// A reader is where a watch's responses go. No method may block.
type reader interface {
	// started is called once, when a server first confirms the watch.
	started()
	deliver(clientv3.WatchResponse)
	// end is the last call.
	end()
}

// A watch is one Watch call, across all the streams that serve it.
//
// Each of its subscriptions starts at or before next, and gets every event from
// there on. So however many there are, dropping what is below floor leaves each
// event once and in order.
type watch struct {
	reader  reader
	request *pb.WatchCreateRequest // as the caller asked; never modified
	subs    []*subscription        // at most one for each session

	// floor is the first revision that the reader has not been given. next is
	// where the watch resumes, which progress replies move beyond floor. Both are
	// zero for a watch from now, until a server has said when that is.
	floor, next int64
	// retryFrom is what next must reach before a stream that failed the watch is
	// asked again.
	retryFrom int64
	// pendingProgress is how many progress responses the reader is waiting for.
	pendingProgress int

	createdNotify bool
	confirmed     bool // at least once
	begun         bool // the store was seen at next-1, so that is no future revision
}

func newWatch(opts compat.WatchOptions, r reader) *watch {
	start := opts.Request.StartRevision
	return &watch{reader: r, request: opts.Request, createdNotify: opts.CreatedNotify, floor: start, next: start}
}

// on returns w's subscription on s, or nil.
func (w *watch) on(s *session) *subscription {
	for _, sub := range w.subs {
		if sub.session == s {
			return sub
		}
	}
	return nil
}

// served reports whether a server has w now.
func (w *watch) served() bool {
	return slices.ContainsFunc(w.subs, func(sub *subscription) bool { return sub.live })
}

// start tells the reader of w's first confirmation.
func (w *watch) start(header *pb.ResponseHeader) {
	w.confirmed = true
	if w.createdNotify {
		resp := compat.WatchResponse(header, nil)
		resp.Created = true
		w.reader.deliver(resp)
	}
	w.reader.started()
}

// advance notes that w has had all of its events through revision.
func (w *watch) advance(revision int64) {
	if revision > 0 && revision+1 >= w.next {
		w.next, w.begun = revision+1, true
	}
}

// deliverEvents takes whole revisions, and passes on those that are new.
func (w *watch) deliverEvents(header *pb.ResponseHeader, events []*mvccpb.Event) {
	for len(events) > 0 && compat.ModRevision(events[0]) < w.floor {
		events = events[1:]
	}
	if len(events) == 0 {
		return
	}
	// Not the header's revision: while catching up, that is the store's newest.
	last := compat.ModRevision(events[len(events)-1])
	w.floor = last + 1
	w.advance(last)
	w.reader.deliver(compat.WatchResponse(header, events))
}

// isPast reports whether w has got further than a stream that is at revision.
func (w *watch) isPast(revision int64) bool { return w.begun && revision+1 < w.next }

// A set is the watches that share a stream, and a session for each stream that
// is open for them: one, or more during a move. Sets and sessions know neither
// network nor clock.
type set struct {
	watches  map[*watch]struct{}
	sessions []*session
	// namesCluster is set once an answer to a create has had a cluster ID, as kine's never do.
	namesCluster bool
	// unplaced is set when a watch is left with no session to serve it.
	unplaced bool
	// oversized counts the streams in a row that failed for the size of a response. From
	// the first of them until all watches have caught up, each asks for fragments.
	oversized int
}

func newSet() set { return set{watches: make(map[*watch]struct{})} }

func (t *set) add(w *watch) {
	t.watches[w] = struct{}{}
	t.place(w)
}

func (t *set) has(w *watch) bool {
	_, running := t.watches[w]
	return running
}

// place subscribes w on each session that takes watches and lacks it.
func (t *set) place(w *watch) {
	for _, s := range t.sessions {
		if !s.retired && w.on(s) == nil {
			s.subscribe(w)
		}
	}
	t.unplaced = t.unplaced || len(w.subs) == 0
}

// failure returns the last response of a watch that ends with err. That is slow,
// so watches that end together share one.
func failure(err error) *clientv3.WatchResponse {
	return new(compat.FailedWatchResponse(errclass.Sentinel(err)))
}

// end ends w. Its reader gets last, if that is not nil.
func (t *set) end(w *watch, last *clientv3.WatchResponse) {
	if !t.has(w) {
		return
	}
	delete(t.watches, w)
	for len(w.subs) > 0 {
		w.subs[0].cancel()
	}
	if last != nil {
		w.reader.deliver(*last)
	}
	w.reader.end()
}

// endIf ends the watches that match with err, or with no error if it is nil.
func (t *set) endIf(match func(*watch) bool, err error) {
	var last *clientv3.WatchResponse
	for w := range t.watches {
		if !match(w) {
			continue
		}
		if last == nil && err != nil {
			last = failure(err)
		}
		t.end(w, last)
	}
}

// fail takes one stream's final word on w. It ends w unless another stream still
// serves it, in which case w may be tried again from retryFrom on.
func (t *set) fail(w *watch, last *clientv3.WatchResponse, retryFrom int64) {
	if w.served() {
		w.retryFrom = retryFrom
	} else {
		t.end(w, last)
	}
}

// open starts the session of a new stream, and subscribes every watch to it.
func (t *set) open(held bool) *session {
	s := &session{set: t, held: held, live: make(map[int64]*subscription)}
	t.sessions = append(t.sessions, s)
	// Where creates go one at a time, a stream may break before the last is sent. A random
	// order keeps that from always being the same watch. New watches go first, while the
	// stream's token is fresh: their callers are waiting.
	var added, resumed []*watch
	for w := range t.watches {
		if w.confirmed {
			resumed = append(resumed, w)
		} else {
			added = append(added, w)
		}
	}
	rand.Shuffle(len(resumed), func(i, j int) { resumed[i], resumed[j] = resumed[j], resumed[i] })
	for _, w := range append(added, resumed...) {
		w.pendingProgress = min(w.pendingProgress, 1)
		s.subscribe(w)
	}
	return s
}

// close forgets the session of a stream that has ended. Half-received responses
// are dropped, and will come again.
func (t *set) close(s *session) {
	t.sessions = slices.DeleteFunc(t.sessions, func(other *session) bool { return other == s })
	s.retire()
	for _, sub := range slices.AppendSeq(s.creating, maps.Values(s.live)) {
		s.release(sub)
	}
	s.creating, s.outbox = nil, nil
}

// handOver takes from the retired sessions each watch that has caught up on s.
// It also retries on s the watches that s had failed, if they have moved on.
func (t *set) handOver(s *session) {
	for _, old := range t.sessions {
		if !old.retired {
			continue
		}
		for _, sub := range old.live {
			w := sub.watch
			if successor := w.on(s); successor != nil && successor.caughtUp {
				sub.cancel()
			} else if successor == nil && w.next >= w.retryFrom {
				s.subscribe(w)
			}
		}
	}
}
