package watch

import (
	"context"
	"fmt"
	"sync"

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

	mu     sync.Mutex
	groups map[string]*group // by context metadata; nil once closed
}

// New returns a watcher, which holds nothing until it is used.
func New(cfg Config) clientv3.Watcher {
	return &watcher{Watcher: cfg.Upstream, cfg: cfg, closed: make(chan struct{}), groups: make(map[string]*group)}
}

func groupKey(ctx context.Context) string {
	md, _ := metadata.FromOutgoingContext(ctx)
	if len(md) == 0 {
		return ""
	}
	return fmt.Sprintf("%q", map[string][]string(md))
}

// Watch returns once the server has confirmed the watch, as clientv3's does, so
// that a write made after it is seen.
func (w *watcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	parsed := compat.ParseWatch(key, opts...)
	box := newMailbox(ctx, w)
	if parsed.LogBacklog {
		box.blocked = w.backlogLogger(parsed.Request)
	}
	wt := newWatch(parsed, box)
	for ctx.Err() == nil {
		g := w.groupFor(ctx)
		if g == nil {
			break
		}
		leave := func() {
			stream.ClaimCauseSlot(ctx).Set(g.Err())
			g.set.end(wt, nil)
		}
		added := g.Update(func() {
			box.unhook = context.AfterFunc(ctx, func() { g.Update(leave) })
			g.bindSource(ctx, wt)
			g.add(wt)
		})
		if added { // if not, the group has just ended
			<-box.ready
			return box.ch
		}
	}
	close(box.ch)
	return box.ch
}

// groupFor returns the group for ctx, or nil if w is closed.
func (w *watcher) groupFor(ctx context.Context) *group {
	key := groupKey(ctx)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.groups != nil && w.groups[key] == nil {
		w.groups[key] = newGroup(ctx, w, key)
	}
	return w.groups[key]
}

func (w *watcher) forget(g *group) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.groups, g.key)
}

// RequestProgress returns once the request has been sent, as clientv3's does.
func (w *watcher) RequestProgress(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w.mu.Lock()
	g := w.groups[groupKey(ctx)]
	w.mu.Unlock()

	var sent chan struct{}
	if g != nil {
		g.Update(func() { sent = g.requestProgress() })
	}
	if sent != nil {
		select {
		case <-sent:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	select {
	case <-w.closed:
		return errclass.ErrWatcherClosed
	default:
		return nil // also if no watch is left to tell
	}
}

func (w *watcher) Close() error {
	w.mu.Lock()
	groups := w.groups
	w.groups = nil
	w.mu.Unlock()
	if groups == nil {
		return nil // only the first call may wait: until it has ended the groups, they start goroutines
	}
	close(w.closed)
	for _, g := range groups {
		g.Update(func() { g.endAll(nil) })
	}
	w.running.Wait()
	return nil
}
