package watch

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
	"github.com/etcdx/etcdx/internal/stream/streamtest"
)

// A script is a watcher on a fakeCluster. Each step returns once all that it set
// off at that instant has happened. synctest fails a test that leaks a goroutine.
type script struct {
	clientv3.Watcher
	*fakeCluster
	t           *testing.T
	opener      *streamtest.Opener
	closeClient context.CancelFunc
}

func play(t *testing.T, f func(*script)) {
	t.Helper()
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		s := &script{t: t, fakeCluster: &fakeCluster{modelStore: modelStore{committed: 1}, lead: 10, roundTrip: 20 * time.Millisecond}}
		s.opener = &streamtest.Opener{Dial: s.dial, Call: s.call}
		var closed context.Context
		closed, s.closeClient = context.WithCancel(context.Background())
		s.Watcher = New(Config{Opener: s.opener, Closed: closed, Logger: zap.NewNop})
		defer func() { _ = s.Close() }()
		f(s)
	})
}

func (s *script) wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (s *script) change(f func()) {
	s.do(f)
	synctest.Wait()
}

func (s *script) watch(key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	ctx, cancel := context.WithCancel(s.t.Context())
	defer time.AfterFunc(time.Minute, cancel).Stop() // the group's ticks would keep a hang going for good
	ch := s.Watch(ctx, key, opts...)
	synctest.Wait()
	return ch
}

func (s *script) watchMany(n int, key string) []clientv3.WatchChan {
	opened := make(chan clientv3.WatchChan)
	for range n {
		go func() { opened <- s.Watch(s.t.Context(), key) }()
	}
	all := make([]clientv3.WatchChan, n)
	for i := range all {
		all[i] = <-opened
	}
	return all
}

func (s *script) put(key string) (revision int64) {
	s.change(func() {
		s.committed++
		revision = s.committed
		s.history = append(s.history, &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte(key), ModRevision: revision}})
	})
	return revision
}

// compactPast compacts what a quiet watch would resume from.
func (s *script) compactPast() {
	s.put("other")
	revision := s.put("other")
	s.change(func() { s.compacted = revision })
}

// readQuorum makes a quorum read every three seconds, as a client does.
func (s *script) readQuorum(linearizable bool) {
	go func() {
		for ok := true; ok; ok = retry.Sleep(s.t.Context(), 3*time.Second) {
			s.do(func() {
				s.opener.SetCluster(stream.Reading{ID: 1, Revision: s.committed, ReadAt: time.Now(), Linearizable: linearizable})
			})
		}
	}()
}

// stream returns the nth stream that was dialed, counted from 0.
func (s *script) stream(n int) (found *fakeStream) {
	s.do(func() { found = s.streams[n] })
	return found
}

// reset breaks every stream.
func (s *script) reset() {
	s.change(func() {
		for _, open := range s.streams {
			open.Break(errReset)
		}
	})
}

func (s *script) notify(n int, err error) {
	s.stream(n).Attempt.Notify(err)
	synctest.Wait()
}

func (s *script) dialed() (n int) {
	s.do(func() { n = len(s.streams) })
	return n
}

func (s *script) expectOpen(want ...int) {
	s.t.Helper()
	s.opener.ExpectOpen(s.t, want...)
}

func (s *script) expectReports(want ...event.Kind) {
	s.t.Helper()
	s.opener.ExpectReports(s.t, want...)
}

// read returns what ch has to give now.
func read(ch clientv3.WatchChan) (all []clientv3.WatchResponse, open bool) {
	for {
		synctest.Wait()
		select {
		case resp, ok := <-ch:
			if !ok {
				return all, false
			}
			all = append(all, resp)
		default:
			return all, true
		}
	}
}

// expect requires ch to be open, and to hold the events of just these revisions.
func (s *script) expect(ch clientv3.WatchChan, want ...int64) {
	s.t.Helper()
	all, open := read(ch)
	var got []int64
	for _, resp := range all {
		if len(resp.Events) == 0 {
			s.t.Fatalf("got %+v with the error %v, want events", resp, resp.Err())
		}
		for _, ev := range resp.Events {
			got = append(got, ev.Kv.ModRevision)
		}
	}
	if !open || !slices.Equal(got, want) {
		s.t.Fatalf("got the revisions %v (open: %t), want %v", got, open, want)
	}
}

// expectEnd requires ch to hold only a final error, and returns it.
func (s *script) expectEnd(ch clientv3.WatchChan) error {
	s.t.Helper()
	all, open := read(ch)
	if open || len(all) != 1 || all[0].Err() == nil {
		s.t.Fatalf("got %+v (open: %t), want a final error", all, open)
	}
	return all[0].Err()
}
