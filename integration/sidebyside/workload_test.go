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
)

// A workload is what one side does in one round, and what came of it.
type workload struct {
	*side
	ctx        context.Context // ends with the round
	leases     []clientv3.LeaseID
	background sync.WaitGroup // what runs until the round ends
	callers    sync.WaitGroup

	mu           sync.Mutex
	calls        []*call
	watches      []*watch
	closedLeases int
	outage       time.Duration
}

// A request is a call that both sides make.
type request struct {
	name  string
	write bool
	send  func(*workload, context.Context) error
}

type call struct {
	request
	began, ended time.Time
	err          error
}

type watch struct {
	key       string
	revisions []int64 // of its events
	lastEvent time.Time
	err       error // why it ended
}

var get = request{name: "Get", send: func(w *workload, ctx context.Context) error {
	_, err := w.Get(ctx, "key")
	return err
}}

var otherRequests = []request{
	put("small"),
	{name: "read-only Txn", send: func(w *workload, ctx context.Context) error {
		_, err := w.Txn(ctx).Then(clientv3.OpGet("key")).Commit()
		return err
	}},
	{name: "Delete", write: true, send: func(w *workload, ctx context.Context) error {
		_, err := w.Delete(ctx, "written")
		return err
	}},
	{name: "KeepAliveOnce", send: func(w *workload, ctx context.Context) error {
		_, err := w.KeepAliveOnce(ctx, w.leases[0])
		return err
	}},
}

func put(value string) request {
	return request{name: fmt.Sprintf("Put of %d B", len(value)), write: true, send: func(w *workload, ctx context.Context) error {
		_, err := w.Put(ctx, "written", value)
		return err
	}}
}

// start makes a call in the background.
func (w *workload) start(r request) {
	c := &call{request: r, began: time.Now()}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.calls = append(w.calls, c)
	w.callers.Go(func() {
		ctx, cancel := context.WithTimeout(w.ctx, patience)
		defer cancel()
		c.err = r.send(w, ctx)
		c.ended = time.Now()
	})
}

// watch follows key in the background. The channel that it returns is closed once
// the watch has been confirmed, or has ended.
func (w *workload) watch(key string, fromRevision int64) <-chan struct{} {
	record, opened := &watch{key: key}, make(chan struct{})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watches = append(w.watches, record)
	w.background.Go(func() {
		confirm := sync.OnceFunc(func() { close(opened) })
		defer confirm()
		var err error
		for resp := range w.Watch(w.ctx, key, clientv3.WithRev(fromRevision), clientv3.WithCreatedNotify()) {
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
	lease, err := w.Grant(w.ctx, int64(leaseTTL.Seconds()))
	if err != nil {
		return err
	}
	renewals, err := w.KeepAlive(w.ctx, lease.ID)
	if err != nil {
		return err
	}
	w.leases = append(w.leases, lease.ID)
	w.background.Go(func() {
		for range renewals {
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.closedLeases++
	})
	return nil
}

// timeOutages reads at each tick until the round ends. A read is timed from when
// it was due, so that a stall of this process counts too.
func (w *workload) timeOutages() {
	w.background.Go(func() {
		for due := time.Now(); w.ctx.Err() == nil; due = due.Add(tick) {
			time.Sleep(time.Until(due))
			w.background.Go(func() {
				_ = get.send(w, w.ctx) // clientv3 retries it
				w.mu.Lock()
				defer w.mu.Unlock()
				w.outage = max(w.outage, time.Since(due))
			})
		}
	})
}

// longestOutage returns the longest wait that timeOutages has seen.
func (w *workload) longestOutage() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.outage
}

// slowest returns the longest time that a call took.
func (w *workload) slowest() (longest time.Duration) {
	for _, c := range w.calls {
		longest = max(longest, c.ended.Sub(c.began))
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
