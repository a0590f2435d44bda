package watch

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
)

// modelReader checks each response as it comes.
type modelReader struct {
	t     *testing.T
	run   *modelRun
	watch *watch

	from           int64 // the first revision that it is owed
	events         []*mvccpb.Event
	progress       []int64
	created, asked int
	left, finished bool
}

func (r *modelReader) started() {
	if r.from == 0 {
		r.from = r.watch.on(r.run.speaking.session).createdAt + 1
	}
}

func (r *modelReader) end() {
	if !r.left && !r.finished {
		r.t.Fatal("the watch ended unasked")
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
		if r.progress = append(r.progress, resp.Header.Revision); len(r.progress) > r.asked && !r.watch.request.ProgressNotify {
			r.t.Fatal("got a progress response that was not asked for")
		}
		if n := len(r.owed(resp.Header.Revision)); len(r.events) > n || len(r.events) < n && !r.run.speaking.old {
			r.t.Fatalf("was told of progress to %d out of order with its events", resp.Header.Revision)
		}
	default:
		for _, ev := range resp.Events {
			r.events = append(r.events, (*mvccpb.Event)(ev)) //nolint:unconvert // Before 3.7 it is a type of its own.
		}
		r.expectAllThrough(r.events[len(r.events)-1].Kv.ModRevision)
	}
}

func (r *modelReader) owed(through int64) []*mvccpb.Event {
	return r.run.store.matching(r.watch.request, r.from, through)
}

func (r *modelReader) expectAllThrough(revision int64) {
	if want := r.owed(revision); !slices.Equal(r.events, want) {
		r.t.Fatalf("from revision %d through %d, got %v, want %v", r.from, revision, r.events, want)
	}
}

// A modelStream is both ends of one stream.
type modelStream struct {
	*modelServer
	session *session
}

// A modelRun plays the part of a group, with no clock and with chance for a policy.
type modelRun struct {
	t        *testing.T
	rng      *rand.Rand
	store    *modelStore
	kine     bool // all servers are
	set      set
	streams  []*modelStream
	speaking *modelStream // whose response is being handled
	readers  []*modelReader
}

func newModelRun(t *testing.T, seed uint64) *modelRun {
	return &modelRun{t: t, rng: rand.New(rand.NewPCG(seed, 0)), store: &modelStore{committed: 1}, set: newSet()}
}

// open opens a stream beside the others, to a member that is so far behind.
func (r *modelRun) open(old bool, behind int64) *modelStream {
	s := &modelStream{session: r.set.open(false), modelServer: newModelServer(r.store, member{old: old, kine: r.kine}, r.rng)}
	s.revision = max(r.store.committed-behind, 1)
	if !old {
		s.session.trustProgress()
	}
	r.streams = append(r.streams, s)
	return s
}

func (r *modelRun) openAtRandom() { r.open(r.rng.IntN(4) == 0, r.rng.Int64N(3)) }

func (r *modelRun) close(s *modelStream) {
	r.streams = slices.DeleteFunc(r.streams, func(other *modelStream) bool { return other == s })
	r.set.close(s.session)
}

// handOver makes the newest stream the primary.
func (r *modelRun) handOver() {
	if newest := r.streams[len(r.streams)-1]; !newest.session.retired {
		for _, s := range r.streams[:len(r.streams)-1] {
			s.session.retire()
		}
		r.set.handOver(newest.session)
	}
}

func (r *modelRun) watch(key string, opts ...clientv3.OpOption) *modelReader {
	parsed := compat.ParseWatch(key, opts...)
	reader := &modelReader{t: r.t, run: r, from: parsed.Request.StartRevision}
	reader.watch = newWatch(parsed, reader)
	r.readers = append(r.readers, reader)
	r.set.add(reader.watch)
	return reader
}

func (r *modelRun) watchAtRandom() {
	var opts []clientv3.OpOption
	for _, opt := range []clientv3.OpOption{
		clientv3.WithRev(1 + r.rng.Int64N(r.store.committed+2)),
		clientv3.WithRev(max(r.store.compacted, 1)),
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

func (r *modelRun) receive(s *modelStream) {
	if len(s.wire) == 0 {
		return
	}
	resp := s.wire[0]
	s.wire, r.speaking = s.wire[1:], s
	if refusal := s.session.receive(resp); refusal != nil {
		s.session.retire()
		r.set.place(refusal.watch)
	}
}

// read answers the read that s's session is waiting for.
func (r *modelRun) read(s *modelStream) {
	if w := s.session.toRead(); w != nil {
		s.session.read(w.next, max(w.next, r.store.compacted))
	}
}

// move advances each queue with the given odds.
func (r *modelRun) move(odds float64) {
	for _, s := range r.streams {
		s.inbox, s.session.outbox = append(s.inbox, s.session.outbox...), nil
		steps := []func(){
			func() { s.revision = s.committed }, func() { s.handleRequest(odds < 1) },
			s.sendEvent, s.sendControl, func() { r.receive(s) }, func() { r.read(s) },
		}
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
	if !slices.ContainsFunc(r.streams, func(s *modelStream) bool { return !s.session.retired }) {
		r.openAtRandom()
	}
}

// settle runs without faults until nothing is left to do.
func (r *modelRun) settle() {
	busy := func(s *modelStream) bool {
		behind := func(w *modelWatcher) bool { return !w.compacted && w.next <= s.committed }
		queued := len(s.session.outbox) + len(s.inbox) + len(s.events) + len(s.control) + len(s.wire)
		return queued > 0 || s.session.toRead() != nil || slices.ContainsFunc(s.watchers, behind)
	}
	for i := 0; i == 0 || slices.ContainsFunc(r.streams, busy); i++ {
		if i == 10000 {
			r.t.Fatal("the streams never came to rest")
		}
		r.move(1)
	}
}

func (r *modelRun) actAtRandom(writes int) {
	s := r.streams[r.rng.IntN(len(r.streams))]
	switch n := r.rng.IntN(100); {
	case n < 5:
		r.watchAtRandom()
	case n < 8 && len(r.streams) < 3:
		r.openAtRandom()
	case n < 10:
		r.close(s)
	case n < 15:
		r.requestProgress()
	case n < 20:
		s.session.askProgress()
	case n < 21:
		s.session.writeOff()
	case n < 22:
		r.store.compacted += r.rng.Int64N(r.store.committed - r.store.compacted + 1)
	case n < 24 && len(r.readers) > 0:
		reader := r.readers[r.rng.IntN(len(r.readers))]
		reader.left = true
		r.set.end(reader.watch, nil)
	case n < 26:
		s.session.age()
	case n < 28:
		r.handOver()
	case n < 30:
		s.session.ping()
	case n >= 100-writes:
		r.store.write(r.rng)
	}
}

func TestWatchesGetEveryEventOnceAndInOrder(t *testing.T) {
	for seed := range uint64(1000) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			r := newModelRun(t, seed)
			r.kine = seed%4 == 0
			r.openAtRandom()
			writes := 1 + r.rng.IntN(25) // in a quiet store, more replies are ambiguous
			for range 300 {
				r.actAtRandom(writes)
				r.move(0.5)
			}

			r.settle()
			for _, reader := range r.readers {
				if !reader.finished {
					reader.expectAllThrough(r.store.committed)
				}
			}

			last := r.open(false, 0)
			for len(r.streams) > 1 {
				r.close(r.streams[0])
			}
			r.settle()
			running := len(slices.DeleteFunc(r.readers, func(reader *modelReader) bool { return reader.finished }))
			if len(last.watchers) != running || len(r.set.watches) != running {
				t.Errorf("%d watches are running, the set counts %d and the server %d", running, len(r.set.watches), len(last.watchers))
			}
		})
	}
}

func TestAReaderGetsProgressAsFreshAsItsRequest(t *testing.T) {
	r := newModelRun(t, 1)
	s := r.open(false, 0)
	reader := r.watch("q")
	r.settle()

	// The reply to an unseen request is on its way when the reader asks.
	s.session.askProgress()
	s.inbox, s.session.outbox = s.session.outbox, nil
	s.handleRequest(false)
	r.store.write(r.rng)
	s.revision = s.committed
	s.catchUp(s.watchers[0])
	r.requestProgress()
	r.settle()
	if want := []int64{s.revision}; !slices.Equal(reader.progress, want) {
		t.Errorf("the reader was told of %v, want %v", reader.progress, want)
	}
}
