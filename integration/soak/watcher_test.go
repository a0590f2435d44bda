package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// A watch is what one Watch call asked for and delivered.
type watch struct {
	client  string
	prefix  string
	fromNow bool
	from    int64 // zero for a watch from now, until the server has confirmed it

	events []event
	// through is the revision up to which the watch has claimed to be complete.
	through int64
	err     error
}

type watchLog struct {
	mu  sync.Mutex
	all []*watch
}

// watchEverything follows the whole round.
func (r *round) watchEverything(ctx context.Context, cli *client, random *rand.Rand) {
	r.watch(ctx, cli, random, r.prefix, r.first)
}

// watchEndKey sits through all faults with no event to resume from.
func (r *round) watchEndKey(ctx context.Context, cli *client, random *rand.Rand) {
	r.watch(ctx, cli, random, r.endKey(), r.first)
}

// watchBriefly opens one watch after another, from now or from the round's
// start, so that faults also strike while a watch opens or catches up. Progress
// requests race with them.
func (r *round) watchBriefly(ctx context.Context, cli *client, random *rand.Rand) {
	for ctx.Err() == nil {
		brief, cancel := context.WithTimeout(ctx, between(random, 500*time.Millisecond, 4*time.Second))
		_ = cli.RequestProgress(brief) // it fails only if the watch is over, too
		r.watch(brief, cli, random, r.prefix, r.first*random.Int64N(2))
		<-brief.Done()
		cancel()
	}
}

// watch reads until the round's last write, or until ctx ends.
func (r *round) watch(ctx context.Context, cli *client, random *rand.Rand, prefix string, from int64) {
	w := &watch{client: cli.name, prefix: prefix, from: from, fromNow: from == 0}
	defer r.watches.add(w)
	random = fork(random) // how much is drawn here depends on timing
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	for resp := range cli.Watch(ctx, prefix, rangeOf(prefix), clientv3.WithRev(from), clientv3.WithCreatedNotify()) {
		if ctx.Err() != nil {
			return
		}
		if resp.IsProgressNotify() && !ordersProgress(r.cluster) {
			continue
		}
		if w.err = w.receive(resp); w.err != nil {
			return
		}
		if slices.ContainsFunc(resp.Events, func(ev *clientv3.Event) bool { return string(ev.Kv.Key) == r.endKey() }) {
			return
		}
		if random.IntN(500) == 0 {
			pause(ctx, 400*time.Millisecond) // a reader that falls behind
		}
	}
	if ctx.Err() == nil {
		w.err = errors.New("its channel closed with no error")
	}
}

// rangeOf gives each watch through grpc-proxy a range of its own. The proxy
// merges watches of one range, and then skips events for any that was more than
// 1,000 revisions behind. No client can tell.
func rangeOf(prefix string) clientv3.OpOption {
	if cluster.ThroughGRPCProxy() {
		return clientv3.WithRange(fmt.Sprint(prefix, "~", rand.Uint64()))
	}
	return clientv3.WithPrefix()
}

// ordersProgress reports whether the server's progress responses wait for the
// events that they vouch for.
func ordersProgress(c *cluster.Fixture) bool { return hasFix(c, 25, 8) }

func (l *watchLog) add(w *watch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all = append(l.all, w)
}

func (w *watch) receive(resp clientv3.WatchResponse) error {
	switch {
	case resp.Err() != nil:
		return resp.Err()
	case resp.Created && w.from == 0:
		w.from = resp.Header.Revision + 1
	case resp.IsProgressNotify():
		w.through = max(w.through, resp.Header.Revision)
	}
	if w.fromNow && len(w.events) == 0 && len(resp.Events) > 0 {
		// etcd starts the watch first, and only then reads the revision for its
		// confirmation. A write can come between.
		w.from = min(w.from, resp.Events[0].Kv.ModRevision)
	}
	for _, ev := range resp.Events {
		// No call of the workload changes two keys, so revisions must rise.
		if ev.Kv.ModRevision <= w.through {
			return fmt.Errorf("revision %d came after an event or a progress response at %d", ev.Kv.ModRevision, w.through)
		}
		w.events, w.through = append(w.events, eventOf(ev)), ev.Kv.ModRevision
	}
	return nil
}

func checkWatches(watches []*watch, history []event) (problems []error) {
	for _, w := range watches {
		if err := errors.Join(w.err, w.compare(history)); err != nil {
			problems = append(problems, fmt.Errorf("%s's watch on %s from revision %d: %w", w.client, w.prefix, w.from, err))
		}
	}
	return problems
}

// compare holds w to the part of history that it asked for and claims to have.
func (w *watch) compare(history []event) error {
	want := slices.DeleteFunc(slices.Clone(history), func(ev event) bool {
		return !strings.HasPrefix(ev.key, w.prefix) || ev.revision < w.from || ev.revision > w.through
	})
	// A write in doubt may land after the history's end.
	end := history[len(history)-1].revision
	got := slices.DeleteFunc(w.events, func(ev event) bool { return ev.revision > end })

	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			return fmt.Errorf("event %d is %+v, but the history has %+v", i, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		return fmt.Errorf("%d events up to revision %d, but the history has %d", len(got), w.through, len(want))
	}
	return nil
}
