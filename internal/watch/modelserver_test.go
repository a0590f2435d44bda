package watch

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// modelStore is what a cluster has committed.
type modelStore struct {
	history   []*mvccpb.Event
	committed int64
	compacted int64
}

// A member is how the server behind one stream behaves.
type member struct {
	// old servers answer a progress request at once, past all queued events.
	old             bool
	proxy           bool // it assigns IDs, and ignores progress requests
	kine            bool // it assigns IDs, ignores a create that has one, and names no member
	hidesStart      bool // it confirms a watch with an empty header, as kine 0.14 does
	ignoresProgress bool
	maxEvents       int              // in a fragment, if that is set
	refuse          map[string]error // by key, or "*" for all

	// Only a fakeCluster acts on these.
	dialErr error
	frozen  bool  // nothing gets through in either direction
	stuckAt int64 // it applies nothing after this revision, if that is set
}

// modelServer is a member's side of one watch stream, with each of its queues
// moved one step at a time so that a test can pick any interleaving.
type modelServer struct {
	*modelStore
	member
	rng *rand.Rand // nil to leave nothing to chance
	// revision is what the member has applied.
	revision int64

	inbox    []*pb.WatchRequest
	watchers []*modelWatcher
	// etcd has one queue for events and progress, and another for confirmations.
	// Events that overtake their watch's confirmation are held back.
	events, control []*pb.WatchResponse
	held            map[int64][]*pb.WatchResponse
	announced       map[int64]bool
	wire            []*pb.WatchResponse
	nextID          int64
}

func newModelServer(store *modelStore, m member, rng *rand.Rand) *modelServer {
	return &modelServer{
		modelStore: store, member: m, rng: rng, revision: store.committed,
		held: make(map[int64][]*pb.WatchResponse), announced: make(map[int64]bool),
	}
}

// oneIn is true by chance.
func (m *modelServer) oneIn(n int) bool { return m.rng != nil && m.rng.IntN(n) == 0 }

type modelWatcher struct {
	id        int64
	req       *pb.WatchCreateRequest
	next      int64
	compacted bool
}

func (m *modelServer) header() *pb.ResponseHeader {
	if m.kine {
		return &pb.ResponseHeader{Revision: m.revision}
	}
	return &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: m.revision}
}

func (m *modelStore) write(rng *rand.Rand) {
	m.committed++
	for range 1 + rng.IntN(3) {
		m.history = append(m.history, &mvccpb.Event{
			Type: mvccpb.Event_EventType(rng.IntN(2)),
			Kv:   &mvccpb.KeyValue{Key: []byte{"aabz"[rng.IntN(4)]}, ModRevision: m.committed},
		})
	}
}

// matching returns the events for req, from one revision through another.
func (m *modelStore) matching(req *pb.WatchCreateRequest, from, through int64) (events []*mvccpb.Event) {
	for _, ev := range m.history {
		filtered := len(req.Filters) > 0 && ev.Type == mvccpb.DELETE
		if rev := ev.Kv.ModRevision; rev >= from && rev <= through && bytes.Equal(ev.Kv.Key, req.Key) && !filtered {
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
	case create != nil:
		m.create(create, mayRefuse)
	case req.GetCancelRequest() != nil:
		id := req.GetCancelRequest().WatchId
		m.watchers = slices.DeleteFunc(m.watchers, func(w *modelWatcher) bool { return w.id == id })
		m.control = append(m.control, &pb.WatchResponse{Header: m.header(), WatchId: id, Canceled: true})
	case m.proxy, m.ignoresProgress:
	case m.old:
		m.control = append(m.control, &pb.WatchResponse{Header: m.header(), WatchId: -1})
	case len(m.watchers) > 0 && !slices.ContainsFunc(m.watchers, func(w *modelWatcher) bool { return !m.synced(w) }):
		m.events = append(m.events, &pb.WatchResponse{Header: m.header(), WatchId: -1})
	}
}

func (m *modelServer) create(req *pb.WatchCreateRequest, mayRefuse bool) {
	refusal := cmp.Or(m.refuse[string(req.Key)], m.refuse["*"])
	switch {
	case m.kine && req.WatchId != 0:
		return
	case len(req.RangeEnd) > 0:
		refusal = errors.New("the range is empty")
	case mayRefuse && m.oneIn(30):
		refusal = rpctypes.ErrGRPCNoLeader
	}
	if refusal != nil {
		resp := &pb.WatchResponse{Header: m.header(), WatchId: -1, Created: true, Canceled: true, CancelReason: refusal.Error()}
		if m.proxy {
			resp.Header = &pb.ResponseHeader{}
		}
		m.control = append(m.control, resp)
		return
	}
	w := &modelWatcher{id: req.WatchId, req: req, next: cmp.Or(req.StartRevision, m.revision+1)}
	if m.proxy || m.kine {
		w.id = m.nextID
		m.nextID++
	}
	m.watchers = append(m.watchers, w)
	resp := &pb.WatchResponse{Header: m.header(), WatchId: w.id, Created: true}
	if m.hidesStart {
		resp.Header = &pb.ResponseHeader{}
	}
	m.control = append(m.control, resp)
}

func (m *modelServer) synced(w *modelWatcher) bool {
	return w.next > m.revision && w.req.StartRevision <= m.revision
}

func (m *modelServer) catchUp(w *modelWatcher) {
	resp := &pb.WatchResponse{Header: m.header(), WatchId: w.id}
	switch {
	case w.compacted:
		return
	case w.next < m.compacted && m.compacted <= m.revision:
		w.compacted, resp.Canceled, resp.CompactRevision = true, true, m.compacted
	case w.next <= m.revision:
		through := m.revision
		if m.rng != nil {
			through = min(through, w.next+m.rng.Int64N(4))
		}
		resp.Events, w.next = m.matching(w.req, w.next, through), through+1
		if len(resp.Events) == 0 {
			return
		}
	case !w.req.ProgressNotify || !m.synced(w) || !m.oneIn(4):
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
	for n := m.fragmentSize(resp); n < len(resp.Events); n = m.fragmentSize(resp) {
		m.wire = append(m.wire, &pb.WatchResponse{Header: resp.Header, WatchId: resp.WatchId, Events: resp.Events[:n:n], Fragment: true})
		resp.Events = resp.Events[n:]
	}
	m.wire = append(m.wire, resp)
}

// fragmentSize returns how many of resp's events go in the next message.
func (m *modelServer) fragmentSize(resp *pb.WatchResponse) int {
	asked := func(w *modelWatcher) bool { return w.id == resp.WatchId && w.req.Fragment }
	switch {
	case m.oneIn(2):
		return 1
	case m.maxEvents > 0 && !m.proxy && slices.ContainsFunc(m.watchers, asked):
		return m.maxEvents
	default:
		return len(resp.Events)
	}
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
