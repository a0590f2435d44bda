package etcdx

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/errclass"
)

// NewWatcher is the counterpart of clientv3.NewWatcher: a watcher with streams
// of its own, which ends when it or c is closed.
//
// Its watches deliver every event once and in order, until their context ends,
// the watcher closes, or they report why they cannot go on.
func NewWatcher(c *clientv3.Client) clientv3.Watcher {
	return clientOf(c).newWatcher()
}

// watcher is a clientv3.Watcher. It speaks to the server itself, because
// clientv3's watcher moves its resume point and drops its last error where no
// wrapper can see it.
type watcher struct {
	clientv3.Watcher // only for methods that a later clientv3 may add

	c           *client
	remote      pb.WatchClient
	maintenance pb.MaintenanceClient
	callOpts    []grpc.CallOption
	closed      chan struct{}
	running     sync.WaitGroup

	mu      sync.Mutex
	streams map[string]*watchStream // by context metadata; nil once closed
}

func (c *client) newWatcher() *watcher {
	cli := c.cli.Load()
	return &watcher{
		Watcher:     clientv3.NewWatcher(cli),
		c:           c,
		remote:      pb.NewWatchClient(cli.ActiveConnection()),
		maintenance: pb.NewMaintenanceClient(cli.ActiveConnection()),
		callOpts:    callOptions(cli),
		closed:      make(chan struct{}),
		streams:     make(map[string]*watchStream),
	}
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
	op := clientv3.OpWatch(key, opts...)
	box := &mailbox{
		ch:    make(chan clientv3.WatchResponse, 1),
		ready: make(chan struct{}),
		gone:  ctx.Done(),
		owner: w,
	}
	if logsBacklog(op) {
		box.blocked = w.backlogLogger(op)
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
		claimCauseSlot(ctx).set(s.lastFailure())
		s.update(func(set *watchSet) { set.end(wt, nil) })
	}
	return box.ch
}

// add puts wt on the stream for ctx. It returns nil if ctx or w has ended.
func (w *watcher) add(ctx context.Context, wt *watch, box *mailbox) *watchStream {
	key := streamKey(ctx)
	join := func(s *watchStream) bool {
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
	s := newWatchStream(ctx, w)
	join(s)
	w.streams[key] = s
	w.running.Go(func() {
		unhook := context.AfterFunc(w.c.closed, func() { s.endAll(errclass.ErrConnClosing) })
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

// logsBacklog reports whether op has WithWatchBufLog, which has no getter.
func logsBacklog(op clientv3.Op) bool {
	with := op
	clientv3.WithWatchBufLog()(&with)
	return reflect.DeepEqual(op, with)
}

// The limits of clientv3's log for WithWatchBufLog.
const (
	backlogLogInterval  = 5 * time.Second
	backlogLogThreshold = 100 * time.Millisecond
)

func (w *watcher) backlogLogger(op clientv3.Op) func(int, time.Duration) {
	var total time.Duration
	since := time.Now()
	return func(backlog int, waited time.Duration) {
		total += waited
		if time.Since(since) < backlogLogInterval {
			return
		}
		if total > backlogLogThreshold {
			w.c.logger().Info("etcdx: a watch is backlogged, its reader may be too slow",
				zap.ByteString("range-start", op.KeyBytes()), zap.ByteString("range-end", op.RangeBytes()),
				zap.Int("buffer-size", backlog), zap.Duration("time-blocked", total))
		}
		total, since = 0, time.Now()
	}
}
