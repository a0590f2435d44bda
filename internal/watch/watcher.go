// Package watch is a clientv3.Watcher that resumes its watches without losing or
// repeating an event. It speaks to the server itself, because clientv3's watcher
// moves its resume point and drops its last error where no wrapper can see it.
package watch

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// Config is what a watcher needs from its client.
type Config struct {
	Opener stream.Opener
	// Closed ends when the client has been closed.
	Closed context.Context
	// Logger returns the log for WithWatchBufLog.
	Logger func() *zap.Logger
	// Upstream serves only the methods that a later clientv3 may add.
	Upstream clientv3.Watcher
}

type watcher struct {
	clientv3.Watcher

	cfg     Config
	closed  chan struct{}
	running sync.WaitGroup

	mu      sync.Mutex
	streams map[string]*group // by context metadata; nil once closed
}

// New returns a watcher, which holds nothing until it is used.
func New(cfg Config) clientv3.Watcher {
	return &watcher{Watcher: cfg.Upstream, cfg: cfg, closed: make(chan struct{}), streams: make(map[string]*group)}
}

func streamKey(ctx context.Context) string {
	md, _ := metadata.FromOutgoingContext(ctx)
	if len(md) == 0 {
		return ""
	}
	return fmt.Sprintf("%q", map[string][]string(md))
}

// Watch returns once the server has confirmed the watch, as clientv3's does, so
// that a write made after it is seen.
func (w *watcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	op := compat.ParseWatch(key, opts...)
	box := &mailbox{
		ch:    make(chan clientv3.WatchResponse, 1),
		ready: make(chan struct{}),
		gone:  ctx.Done(),
		owner: w,
	}
	if op.LogBacklog {
		box.blocked = w.backlogLogger(op.Request)
	}
	wt := newWatch(op, box)

	s := w.add(ctx, wt, box)
	if s == nil {
		close(box.ch)
		return box.ch
	}
	select {
	case <-box.ready:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		stream.ClaimCauseSlot(ctx).Set(s.lastFailure())
		s.update(func(set *watchSet) { set.end(wt, nil) })
	}
	return box.ch
}

// add puts wt on the stream for ctx. It returns nil if ctx or w has ended.
func (w *watcher) add(ctx context.Context, wt *watch, box *mailbox) *group {
	key := streamKey(ctx)
	join := func(s *group) bool {
		return s.update(func(set *watchSet) {
			box.unhook = context.AfterFunc(ctx, func() {
				s.update(func(set *watchSet) { set.end(wt, nil) })
			})
			set.add(wt)
		})
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.streams == nil || ctx.Err() != nil {
		return nil
	}
	if s := w.streams[key]; s != nil && join(s) {
		return s
	}
	s := newGroup(ctx, w)
	join(s)
	w.streams[key] = s
	w.running.Go(func() {
		unhook := context.AfterFunc(w.cfg.Closed, func() { s.endAll(errclass.ErrConnClosing) })
		s.run()
		unhook()
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.streams[key] == s {
			delete(w.streams, key)
		}
	})
	return s
}

func (w *watcher) RequestProgress(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w.mu.Lock()
	s, closed := w.streams[streamKey(ctx)], w.streams == nil
	w.mu.Unlock()
	if closed {
		return errclass.ErrWatcherClosed
	}
	if s != nil {
		s.update((*watchSet).requestProgress)
	}
	return nil
}

func (w *watcher) Close() error {
	w.mu.Lock()
	streams := slices.Collect(maps.Values(w.streams))
	if w.streams != nil {
		w.streams = nil
		close(w.closed)
	}
	w.mu.Unlock()
	for _, s := range streams {
		s.endAll(nil)
	}
	w.running.Wait()
	return nil
}

// The limits of clientv3's log for WithWatchBufLog.
const (
	backlogLogInterval  = 5 * time.Second
	backlogLogThreshold = 100 * time.Millisecond
)

func (w *watcher) backlogLogger(req *pb.WatchCreateRequest) func(int, time.Duration) {
	var total time.Duration
	since := time.Now()
	return func(backlog int, waited time.Duration) {
		total += waited
		if time.Since(since) < backlogLogInterval {
			return
		}
		if total > backlogLogThreshold {
			w.cfg.Logger().Info("etcdx: a watch is backlogged, its reader may be too slow",
				zap.ByteString("range-start", req.Key), zap.ByteString("range-end", req.RangeEnd),
				zap.Int("buffer-size", backlog), zap.Duration("time-blocked", total))
		}
		total, since = 0, time.Now()
	}
}
