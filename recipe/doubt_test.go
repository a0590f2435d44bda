package recipe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// A leakyStore has a history of puts, and a watch that gets only those it is told to.
type leakyStore struct {
	clientv3.KV
	clientv3.Watcher
	// onCheck, if set, stands in for each call that a reader makes for itself.
	onCheck func(ctx context.Context) error
	// watcher, if set, serves the reader's watch in place of the store.
	watcher clientv3.Watcher
	down    atomic.Bool // reads time out

	mu      sync.Mutex
	history []*mvccpb.KeyValue // one for each revision, from 1
	events  chan clientv3.WatchResponse
	scans   int

	copy map[string]int64 // the reader's revision of each key
	last error            // that ended the reader's loop
}

func (s *leakyStore) put(key string, size int, watched bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	kv := &mvccpb.KeyValue{Key: []byte(key), Value: make([]byte, size), ModRevision: int64(len(s.history) + 1)}
	s.history = append(s.history, kv)
	if watched {
		s.events <- clientv3.WatchResponse{Events: []*clientv3.Event{{Kv: kv}}}
	}
}

func (s *leakyStore) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if s.down.Load() {
		return nil, rpctypes.ErrTimeout
	}
	if s.onCheck != nil && etcdx.IsProbe(ctx) {
		return nil, s.onCheck(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	op, history := clientv3.OpGet(key, opts...), s.history
	if op.Rev() > 0 {
		history = history[:op.Rev()]
	}
	if op.IsKeysOnly() {
		s.scans++
	}
	found := make(map[string]*mvccpb.KeyValue)
	for _, kv := range history {
		if k := string(kv.Key); k == key || k > key && k < string(op.RangeBytes()) {
			found[k] = kv
		}
	}
	header := &pb.ResponseHeader{Revision: int64(len(s.history))}
	return &clientv3.GetResponse{Header: header, Count: int64(len(found)), Kvs: slices.Collect(maps.Values(found))}, nil
}

func (s *leakyStore) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = make(chan clientv3.WatchResponse, 1000)
	return s.events
}

// read starts a reader of the keys "p/a" and "p/b", which lasts as long as the test.
func (s *leakyStore) read(t *testing.T, valueSize int) {
	s.put("p/a", valueSize, false)
	s.put("p/b", valueSize, false)
	s.copy = make(map[string]int64)
	go func() {
		for u, err := range ListWatch(t.Context(), &clientv3.Client{KV: s, Watcher: cmp.Or[clientv3.Watcher](s.watcher, s)}, "p/") {
			s.mu.Lock()
			if err != nil && !etcdx.IsTransient(err) {
				s.last = err
			}
			for _, ev := range u.Events {
				s.copy[string(ev.Kv.Key)] = ev.Kv.ModRevision
			}
			s.mu.Unlock()
		}
	}()
	time.Sleep(time.Millisecond)
}

func (s *leakyStore) wantCurrent(t *testing.T) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	want := make(map[string]int64)
	for _, kv := range s.history {
		want[string(kv.Key)] = kv.ModRevision
	}
	if s.last != nil || !maps.Equal(s.copy, want) {
		t.Fatalf("the copy is %v, want %v; the loop ended with %v", s.copy, want, s.last)
	}
}

func TestASkippedEventIsFoundHoweverOftenOthersCome(t *testing.T) {
	const limit = 12 * time.Second
	for _, gap := range []time.Duration{70 * time.Millisecond, 1300 * time.Millisecond, 1999 * time.Millisecond, limit} {
		t.Run(fmt.Sprint("every ", gap), func(t *testing.T) {
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				s := new(leakyStore)
				s.read(t, 10)
				s.put("p/a", 10, false)
				for range limit / gap {
					s.put("p/b", 10, true)
					time.Sleep(gap)
				}
				s.wantCurrent(t)
			})
		})
	}
}

func TestScansAreRarerForALargeCopyAndStopWithTheStore(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		const size = 1_000_000
		s := new(leakyStore)
		s.read(t, size)
		for range 50 {
			s.put("p/b", size, true)
			time.Sleep(time.Second)
		}
		time.Sleep(time.Hour)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.scans != 3 {
			t.Fatalf("2 MB that changed for 50 s were scanned %d times, want every 20 s and once after", s.scans)
		}
	})
}

func TestAReaderGetsItsEventsWhateverBecomesOfItsChecks(t *testing.T) {
	failWith := func(err error) func(context.Context) error { return func(context.Context) error { return err } }
	for name, onCheck := range map[string]func(context.Context) error{
		"hang":         func(ctx context.Context) error { return answerAfter(ctx, time.Hour) },
		"unavailable":  failWith(rpctypes.ErrTimeout),
		"denied":       failWith(rpctypes.ErrPermissionDenied),
		"login failed": failWith(rpctypes.ErrAuthFailed),
		"invalid":      failWith(rpctypes.ErrInvalidAuthMgmt),
		"unknown":      failWith(errors.New("something new")),
	} {
		t.Run(name, func(t *testing.T) {
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				s := &leakyStore{onCheck: onCheck}
				s.read(t, 10)
				for range 100 {
					s.put("p/b", 10, true)
					time.Sleep(time.Second)
				}
				time.Sleep(sideCallTimeout)
				s.wantCurrent(t)
			})
		})
	}
}

// A restored member can come back in the term that the reader knew. The watch resumes past
// the put, which changes neither the number of keys nor the copy's newest.
func TestAPutThatARestoreHidesIsFoundThoughTheTermIsTheSame(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		member, err := etcdx.New(etcdtest.StartGuard(t).Config())
		etcdtest.Check(t, err)
		defer func() { _ = member.Close() }()
		s := &leakyStore{watcher: member.Watcher}
		s.read(t, 10)
		time.Sleep(time.Minute)
		s.down.Store(true)
		time.Sleep(10 * time.Second)
		s.put("p/a", 10, false)
		s.down.Store(false)
		time.Sleep(10 * time.Second)
		s.wantCurrent(t)
	})
}
