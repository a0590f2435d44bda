package sidebyside

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// A workload is what one side does in one round, and what came of it.
type workload struct {
	*side
	ctx        context.Context // ends with the round
	background sync.WaitGroup  // what runs until the round ends
	callers    sync.WaitGroup
	habitual   []*caller // in the order of habits

	mu      sync.Mutex
	calls   []*call
	watches []*watch
	leases  []*lease
}

// A request is a call that both sides make.
type request struct {
	name  string
	write bool
	local bool // it needs no quorum
	send  func(context.Context, *workload, *clientv3.Client) error
}

type call struct {
	request
	deadline     bool
	began, ended time.Time
	err          error
}

func (c *call) took() time.Duration { return c.ended.Sub(c.began) }

type lease struct {
	id     clientv3.LeaseID
	closed time.Time // when its channel did
}

type watch struct {
	key       string
	revisions []int64 // of its events
	lastEvent time.Time
	err       error // why it ended
}

var get = request{name: "Get", send: func(ctx context.Context, _ *workload, cli *clientv3.Client) error {
	return kit.ErrOf(cli.Get(ctx, "key"))
}}

var otherRequests = []request{
	put("small"),
	{name: "read-only Txn", send: func(ctx context.Context, _ *workload, cli *clientv3.Client) error {
		return kit.ErrOf(cli.Txn(ctx).Then(clientv3.OpGet("key")).Commit())
	}},
	{name: "Delete", write: true, send: func(ctx context.Context, _ *workload, cli *clientv3.Client) error {
		return kit.ErrOf(cli.Delete(ctx, "written"))
	}},
	{name: "KeepAliveOnce", send: func(ctx context.Context, w *workload, cli *clientv3.Client) error {
		return kit.ErrOf(cli.KeepAliveOnce(ctx, w.leases[0].id))
	}},
	{name: "serializable Get", local: true, send: func(ctx context.Context, _ *workload, cli *clientv3.Client) error {
		return kit.ErrOf(cli.Get(ctx, "key", clientv3.WithSerializable()))
	}},
}

func put(value string) request {
	return request{name: fmt.Sprintf("Put of %d B", len(value)), write: true, send: func(ctx context.Context, _ *workload, cli *clientv3.Client) error {
		return kit.ErrOf(cli.Put(ctx, "written", value))
	}}
}

// start makes a call in the background, through the busy client with this number.
func (w *workload) start(r request, client int, deadline bool) {
	c := &call{request: r, deadline: deadline}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.calls = append(w.calls, c)
	w.send(c, w.client(client), patience)
}

// send makes c in the background. A call that shows no deadline still ends after timeout.
func (w *workload) send(c *call, cli *clientv3.Client, timeout time.Duration) {
	c.began = time.Now()
	w.callers.Go(func() {
		ctx, cancel := context.WithTimeout(w.ctx, timeout)
		defer cancel()
		if !c.deadline {
			ctx = hideDeadline{ctx}
		}
		c.err = c.send(ctx, w, cli)
		c.ended = time.Now()
	})
}

type hideDeadline struct{ context.Context }

func (hideDeadline) Deadline() (time.Time, bool) { return time.Time{}, false }

// watch follows key in the background. The channel that it returns is closed once
// the watch has been confirmed, or has ended.
func (w *workload) watch(key string, fromRevision int64) <-chan struct{} {
	record, opened := &watch{key: key}, make(chan struct{})
	w.mu.Lock()
	defer w.mu.Unlock()
	cli := w.client(len(w.watches))
	w.watches = append(w.watches, record)
	w.background.Go(func() {
		confirm := sync.OnceFunc(func() { close(opened) })
		defer confirm()
		var err error
		for resp := range cli.Watch(w.ctx, key, clientv3.WithRev(fromRevision), clientv3.WithCreatedNotify()) {
			confirm()
			err = resp.Err()
			w.mu.Lock()
			for _, e := range resp.Events {
				record.revisions, record.lastEvent = append(record.revisions, e.Kv.ModRevision), time.Now()
			}
			w.mu.Unlock()
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		record.err = cmp.Or(err, errors.New("the channel closed"))
	})
	return opened
}

// holdLease grants a lease, and keeps it alive in the background.
func (w *workload) holdLease() error {
	cli := w.client(len(w.leases))
	granted, err := cli.Grant(w.ctx, int64(leaseTTL.Seconds()))
	if err != nil {
		return err
	}
	renewals, err := cli.KeepAlive(w.ctx, granted.ID)
	if err != nil {
		return err
	}
	record := &lease{id: granted.ID}
	w.leases = append(w.leases, record)
	w.background.Go(func() {
		for range renewals {
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		record.closed = time.Now()
	})
	return nil
}

// closedAt returns when the channel of a lease closed, or zero.
func (w *workload) closedAt(l *lease) time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return l.closed
}

// slowest returns the longest time that a call took, among those that need a quorum
// or those that do not.
func (w *workload) slowest(local bool) (longest time.Duration) {
	for _, c := range w.calls {
		if c.local == local {
			longest = max(longest, c.took())
		}
	}
	return longest
}

// heard returns how many watches are still waiting for a part of history, and
// when the latest event came.
func (w *workload) heard(history map[string][]int64) (waiting int, last time.Time) {
	for _, watch := range w.watchesNow() {
		if watch.err == nil && len(watch.revisions) < len(history[watch.key]) {
			waiting++
		}
		if watch.lastEvent.After(last) {
			last = watch.lastEvent
		}
	}
	return waiting, last
}

func (w *workload) watchesNow() (watches []watch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, watch := range w.watches {
		watches = append(watches, *watch)
		watches[len(watches)-1].revisions = slices.Clone(watch.revisions)
	}
	return watches
}
