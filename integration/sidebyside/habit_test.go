package sidebyside

import (
	"context"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// A habit is a narrow way to use a client. The busy clients learn about the members from
// their streams and their many sorts of call, which hides what goes wrong without those.
type habit struct {
	name     string
	requests []request // which take turns
	ticks    int       // between calls
	hurried  bool      // its deadlines end before etcdx would find a call late
}

var habits = []habit{
	{name: "short deadlines", requests: []request{get, put("small")}, ticks: 1, hurried: true},
	{name: "occasional calls", requests: []request{put("small")}, ticks: 7},
	{name: "only writes", requests: []request{put("small")}, ticks: 1},
}

// A caller is a client that has one habit, and lasts for one round.
type caller struct {
	habit
	client *clientv3.Client
	sent   *requestCounter
	calls  []*call
}

// addCallers starts a client for each habit.
func (w *workload) addCallers(t *testing.T) {
	for _, h := range habits {
		c := &caller{habit: h, sent: newRequestCounter()}
		c.client = w.connect(t, c.sent)
		w.habitual = append(w.habitual, c)
	}
}

// warmCallers has each caller make its calls twice on every link.
func (w *workload) warmCallers() error {
	ctx, cancel := context.WithTimeout(w.ctx, patience)
	defer cancel()
	for _, c := range w.habitual {
		for _, r := range slices.Repeat(c.requests, 2*len(w.links)) {
			if err := cluster.Wait(patience, func() error { return r.send(ctx, w, c.client) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// keepHabits starts the calls that are due at tick n.
func (w *workload) keepHabits(n int, p plan) {
	for _, c := range w.habitual {
		if n%c.ticks != 0 {
			continue
		}
		timeout := patience
		if c.hurried {
			timeout = 2*slices.Max(p.roundTrips) + 80*time.Millisecond
		}
		next := &call{request: c.requests[len(c.calls)%len(c.requests)], deadline: true}
		c.calls = append(c.calls, next)
		w.send(next, c.client, timeout)
	}
}
