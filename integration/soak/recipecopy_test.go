package soak

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/recipe"
)

// A store has the latest put of each key.
type store map[string]event

func (s store) apply(ev event) {
	if ev.deleted {
		delete(s, ev.key)
	} else {
		s[ev.key] = ev
	}
}

// A storeCopy is what a reader of ListWatch had after one update.
type storeCopy struct {
	client   string
	revision int64
	keys     store
}

type copyLog struct {
	mu       sync.Mutex
	all      []storeCopy
	listings int
}

// keepCopy follows the writers' keys.
func (s *recipes) keepCopy(ctx context.Context, cli *client, random *rand.Rand) {
	lossy := clientv3.NewCtxClient(cli.Ctx())
	lossy.KV, lossy.Watcher = cli.KV, &compactedWatcher{cli.Watcher, random}
	keys := make(store)
	for update, err := range recipe.ListWatch(ctx, lossy, s.r.prefix) {
		if err != nil {
			if ctx.Err() == nil && !etcdx.IsTransient(err) {
				s.fail(cli, "%v", err)
			}
			continue
		}
		s.copies.mu.Lock()
		for _, ev := range update.Events {
			keys.apply(eventOf(ev))
		}
		if update.Listed {
			s.copies.listings++
		}
		s.copies.all = append(s.copies.all, storeCopy{cli.name, update.Revision, maps.Clone(keys)})
		s.copies.mu.Unlock()
	}
}

// A compactedWatcher lets each watch fall behind after a while, and then ends it
// as compacted. A real compaction would take away the round's history.
type compactedWatcher struct {
	clientv3.Watcher
	random *rand.Rand
}

func (w *compactedWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	life := between(w.random, 100*time.Millisecond, 600*time.Millisecond)
	if w.random.IntN(10) == 0 {
		life *= 10 // long enough to sit through a fault
	}
	out := make(chan clientv3.WatchResponse)
	send := func(resp clientv3.WatchResponse) {
		select {
		case out <- resp:
		case <-ctx.Done():
		}
	}
	go func() {
		defer close(out)
		brief, cancel := context.WithTimeout(ctx, life)
		defer cancel()
		for resp := range w.Watcher.Watch(brief, key, opts...) {
			if brief.Err() == nil {
				send(resp)
			}
		}
		if pause(ctx, 50*time.Millisecond) {
			send(clientv3.WatchResponse{Canceled: true, CompactRevision: 1})
		}
	}()
	return out
}

// check replays the history up to each copy's revision.
func (l *copyLog) check(history []event) (problems []error) {
	slices.SortStableFunc(l.all, func(a, b storeCopy) int { return cmp.Compare(a.revision, b.revision) })
	end := history[len(history)-1].revision
	want := make(store)
	for _, c := range l.all {
		if c.revision > end {
			break // a write in doubt may land after the history's end
		}
		for ; len(history) > 0 && history[0].revision <= c.revision; history = history[1:] {
			want.apply(history[0])
		}
		if !maps.Equal(c.keys, want) {
			problems = append(problems, fmt.Errorf("%s's copy at revision %d is %v, but the store had %v", c.client, c.revision, c.keys, want))
		}
	}
	return problems
}
