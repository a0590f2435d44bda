package watch

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/stream"
)

// modelServer is etcd's side of one watch stream, with each of its queues moved
// one step at a time so that a test can pick any interleaving.
type modelServer struct {
	rng *rand.Rand
	// old servers answer a progress request at once, past all queued events.
	old bool

	history   []*clientv3.Event
	revision  int64
	compacted int64

	inbox    []*pb.WatchRequest
	watchers []*modelWatcher
	nextID   int64
	// etcd has one queue for events and progress, and another for confirmations.
	// Events that overtake their watch's confirmation are held back.
	events, control []*pb.WatchResponse
	held            map[int64][]*pb.WatchResponse
	announced       map[int64]bool
	wire            []*pb.WatchResponse
}

type modelWatcher struct {
	id        int64
	req       *pb.WatchCreateRequest
	next      int64
	compacted bool
}

func (m *modelServer) reconnect() {
	*m = modelServer{
		rng: m.rng, old: m.rng.IntN(4) == 0, history: m.history, revision: m.revision, compacted: m.compacted,
		held: make(map[int64][]*pb.WatchResponse), announced: make(map[int64]bool),
	}
}

func (m *modelServer) header() *pb.ResponseHeader { return &pb.ResponseHeader{Revision: m.revision} }

func (m *modelServer) write() {
	m.revision++
	for range 1 + m.rng.IntN(3) {
		m.history = append(m.history, &clientv3.Event{
			Type: mvccpb.Event_EventType(m.rng.IntN(2)),
			Kv:   &mvccpb.KeyValue{Key: []byte{"aabz"[m.rng.IntN(4)]}, ModRevision: m.revision},
		})
	}
}

// matching returns the events for req, from one revision through another.
func (m *modelServer) matching(req *pb.WatchCreateRequest, from, through int64) (events []*clientv3.Event) {
	for _, ev := range m.history {
		filtered := len(req.Filters) > 0 && ev.Type == clientv3.EventTypeDelete
		if rev := ev.Kv.ModRevision; rev >= from && rev <= through && ev.Kv.Key[0] == req.Key[0] && !filtered {
			events = append(events, ev)
		}
	}
	return events
}

func (m *modelServer) handleRequest(mayRefuse bool) {
	if len(m.inbox) == 0 {
		return
	}
	req := m.inbox[0]
	m.inbox = m.inbox[1:]
	switch create := req.GetCreateRequest(); {
	case create != nil && mayRefuse && m.rng.IntN(30) == 0:
		m.control = append(m.control, &pb.WatchResponse{
			Header: m.header(), WatchId: -1, Created: true, Canceled: true, CancelReason: rpctypes.ErrGRPCNoLeader.Error(),
		})
	case create != nil:
		w := &modelWatcher{id: m.nextID, req: create, next: create.StartRevision}
		m.nextID++
		if w.next == 0 {
			w.next = m.revision + 1
		}
		m.watchers = append(m.watchers, w)
		m.control = append(m.control, &pb.WatchResponse{Header: m.header(), WatchId: w.id, Created: true})
	case req.GetCancelRequest() != nil:
		id := req.GetCancelRequest().WatchId
		m.watchers = slices.DeleteFunc(m.watchers, func(w *modelWatcher) bool { return w.id == id })
		m.control = append(m.control, &pb.WatchResponse{Header: m.header(), WatchId: id, Canceled: true})
	case m.old:
		m.control = append(m.control, &pb.WatchResponse{Header: m.header(), WatchId: -1})
	case len(m.watchers) > 0 && !slices.ContainsFunc(m.watchers, func(w *modelWatcher) bool { return !m.synced(w) }):
		m.events = append(m.events, &pb.WatchResponse{Header: m.header(), WatchId: -1})
	}
}

func (m *modelServer) synced(w *modelWatcher) bool {
	return w.next > m.revision && w.req.StartRevision <= m.revision
}

func (m *modelServer) catchUp(w *modelWatcher) {
	resp := &pb.WatchResponse{Header: m.header(), WatchId: w.id}
	switch {
	case w.compacted:
		return
	case w.next < m.compacted:
		w.compacted, resp.Canceled, resp.CompactRevision = true, true, m.compacted
	case w.next <= m.revision:
		through := min(m.revision, w.next+m.rng.Int64N(4))
		resp.Events, w.next = m.matching(w.req, w.next, through), through+1
		if len(resp.Events) == 0 {
			return
		}
	case !w.req.ProgressNotify || !m.synced(w) || m.rng.IntN(4) > 0:
		return
	}
	m.events = append(m.events, resp)
}

func (m *modelServer) sendEvent() {
	if len(m.events) == 0 {
		return
	}
	resp := m.events[0]
	m.events = m.events[1:]
	if resp.WatchId != -1 && !m.announced[resp.WatchId] {
		m.held[resp.WatchId] = append(m.held[resp.WatchId], resp)
		return
	}
	for len(resp.Events) > 1 && m.rng.IntN(2) == 0 {
		m.wire = append(m.wire, &pb.WatchResponse{Header: resp.Header, WatchId: resp.WatchId, Events: resp.Events[:1:1], Fragment: true})
		resp.Events = resp.Events[1:]
	}
	m.wire = append(m.wire, resp)
}

func (m *modelServer) sendControl() {
	if len(m.control) == 0 {
		return
	}
	resp := m.control[0]
	m.control = m.control[1:]
	m.wire = append(m.wire, resp)
	if resp.Created {
		m.announced[resp.WatchId] = true
		m.wire = append(m.wire, m.held[resp.WatchId]...)
	}
}

// modelReader checks each response as it comes.
type modelReader struct {
	t      *testing.T
	server *modelServer
	watch  *watch

	from                      int64 // the first revision that it is owed
	events                    []*clientv3.Event
	created, progress, asked  int
	isStarted, left, finished bool
}

func (r *modelReader) started() {
	r.isStarted = true
	if r.from == 0 {
		r.from = r.watch.createdAt + 1
	}
}

func (r *modelReader) end(err error) {
	if err != nil || !r.left && !r.finished {
		r.t.Fatalf("the watch ended unasked, with %v", err)
	}
	r.finished = true
}

func (r *modelReader) deliver(resp clientv3.WatchResponse) {
	switch {
	case r.finished:
		r.t.Fatalf("got %+v after the end", resp)
	case resp.Created:
		if r.created++; r.created > 1 || !r.watch.createdNotify {
			r.t.Fatal("got a created response that was not asked for")
		}
	case resp.CompactRevision != 0:
		r.finished = true
		if resp.CompactRevision <= r.watch.next {
			r.t.Fatalf("ended as compacted at %d, though %d is still there", resp.CompactRevision, r.watch.next)
		}
	case resp.IsProgressNotify():
		if r.progress++; r.progress > r.asked && !r.watch.request.ProgressNotify {
			r.t.Fatal("got a progress response that was not asked for")
		}
		if !r.server.old && len(r.events) < len(r.owed(resp.Header.Revision)) {
			r.t.Fatalf("was told of progress to %d ahead of its events", resp.Header.Revision)
		}
	default:
		r.events = append(r.events, resp.Events...)
		r.expectAllThrough(r.events[len(r.events)-1].Kv.ModRevision)
	}
}

func (r *modelReader) owed(through int64) []*clientv3.Event {
	return r.server.matching(r.watch.request, r.from, through)
}

func (r *modelReader) expectAllThrough(revision int64) {
	if want := r.owed(revision); !slices.Equal(r.events, want) {
		r.t.Fatalf("from revision %d through %d, got %v, want %v", r.from, revision, r.events, want)
	}
}

type modelRun struct {
	t       *testing.T
	rng     *rand.Rand
	server  *modelServer
	set     watchSet
	readers []*modelReader
}

func newModelRun(t *testing.T, seed uint64) *modelRun {
	rng := rand.New(rand.NewPCG(seed, 0))
	r := &modelRun{t: t, rng: rng, server: &modelServer{rng: rng, revision: 1}}
	r.set.decide = func(err error) stream.Action { return stream.ActionFor(err, false) }
	r.reconnect()
	return r
}

func (r *modelRun) reconnect() {
	r.set.restart()
	r.server.reconnect()
	r.set.progress.trusted = !r.server.old
}

func (r *modelRun) watch(key string, opts ...clientv3.OpOption) *modelReader {
	op := compat.ParseWatch(key, opts...)
	reader := &modelReader{t: r.t, server: r.server, from: op.Request.StartRevision}
	reader.watch = newWatch(op, reader)
	r.readers = append(r.readers, reader)
	r.set.add(reader.watch)
	return reader
}

func (r *modelRun) watchAtRandom() {
	var opts []clientv3.OpOption
	for _, opt := range []clientv3.OpOption{
		clientv3.WithRev(1 + r.rng.Int64N(r.server.revision+2)),
		clientv3.WithRev(max(r.server.compacted, 1)),
		clientv3.WithFilterDelete(), clientv3.WithProgressNotify(), clientv3.WithCreatedNotify(),
	} {
		if r.rng.IntN(3) == 0 {
			opts = append(opts, opt)
		}
	}
	r.watch(string("abq"[r.rng.IntN(3)]), opts...)
}

func (r *modelRun) requestProgress() {
	r.set.requestProgress()
	for _, reader := range r.readers {
		reader.asked++
	}
}

// move advances each queue with the given odds.
func (r *modelRun) move(odds float64) {
	s := r.server
	s.inbox, r.set.outbox = append(s.inbox, r.set.outbox...), nil
	steps := []func(){func() { s.handleRequest(odds < 1) }, s.sendEvent, s.sendControl, func() {
		if len(s.wire) > 0 {
			resp := s.wire[0]
			s.wire = s.wire[1:]
			if r.set.receive(resp) != nil {
				r.reconnect()
			}
		}
	}}
	for _, w := range s.watchers {
		steps = append(steps, func() {
			if slices.Contains(s.watchers, w) && (odds < 1 || w.next <= s.revision) {
				s.catchUp(w)
			}
		})
	}
	for _, step := range steps {
		if r.rng.Float64() < odds {
			step()
		}
	}
}

// settle runs without faults until nothing is left to do.
func (r *modelRun) settle() {
	s := r.server
	behind := func(w *modelWatcher) bool { return !w.compacted && w.next <= s.revision }
	for i := 0; len(r.set.outbox)+len(s.inbox)+len(s.events)+len(s.control)+len(s.wire) > 0 || slices.ContainsFunc(s.watchers, behind); i++ {
		if i == 10000 {
			r.t.Fatal("the stream never came to rest")
		}
		r.move(1)
	}
}

func TestWatchesGetEveryEventOnceAndInOrder(t *testing.T) {
	for seed := range uint64(1500) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			r := newModelRun(t, seed)
			writes := 1 + r.rng.IntN(25) // in a quiet store, more replies are ambiguous
			for range 300 {
				switch n := r.rng.IntN(100); {
				case n < 5:
					r.watchAtRandom()
				case n < 8:
					r.reconnect()
				case n < 13:
					r.requestProgress()
				case n < 18:
					r.set.askProgress()
				case n < 19:
					r.set.tick()
				case n < 20:
					r.server.compacted += r.rng.Int64N(r.server.revision - r.server.compacted + 1)
				case n < 22 && len(r.readers) > 0:
					reader := r.readers[r.rng.IntN(len(r.readers))]
					reader.left = true
					r.set.end(reader.watch, nil)
				case n >= 100-writes:
					r.server.write()
				}
				r.move(0.5)
			}

			r.settle()
			running := 0
			for _, reader := range r.readers {
				if !reader.finished {
					running++
					reader.expectAllThrough(r.server.revision)
				}
			}
			if len(r.server.watchers) != running || r.set.size != running {
				t.Errorf("%d watches are running, the set counts %d and the server %d", running, r.set.size, len(r.server.watchers))
			}
		})
	}
}

func TestAQuietWatchResumesOnlyFromProgressThatIsTrusted(t *testing.T) {
	for _, trusted := range []bool{true, false} {
		r := newModelRun(t, 1)
		r.server.old, r.set.progress.trusted = !trusted, trusted
		reader := r.watch("q")
		r.settle()
		for range 5 {
			r.server.write()
		}
		r.settle()
		r.set.askProgress()
		r.settle()

		// Even the revision just past the reply may be the oldest one left.
		r.server.write()
		r.server.compacted = r.server.revision
		r.reconnect()
		r.settle()
		if reader.finished == trusted {
			t.Errorf("with trusted=%t, ended as compacted: %t", trusted, reader.finished)
		}
	}
}

func TestAReaderGetsProgressAsFreshAsItsRequest(t *testing.T) {
	r := newModelRun(t, 1)
	r.server.old = false
	var told []int64
	w := newWatch(compat.ParseWatch("q"), progressReader(func(rev int64) { told = append(told, rev) }))
	r.set.add(w)
	r.settle()

	// The reply to an unseen request is on its way when the reader asks.
	r.set.askProgress()
	r.server.inbox, r.set.outbox = r.set.outbox, nil
	r.server.handleRequest(false)
	r.server.write()
	r.server.catchUp(r.server.watchers[0])
	r.set.requestProgress()
	r.settle()
	if want := []int64{r.server.revision}; !slices.Equal(told, want) {
		t.Errorf("the reader was told of %v, want %v", told, want)
	}
}

type progressReader func(revision int64)

func (f progressReader) deliver(resp clientv3.WatchResponse) { f(resp.Header.Revision) }
func (progressReader) started()                              {}
func (progressReader) end(error)                             {}
