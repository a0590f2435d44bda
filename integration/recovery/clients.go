package main

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/load"
)

const (
	watchedKey = "watched"
	calledKey  = "called"

	// loadWindow is how long after the fault the calls that begin are counted.
	loadWindow = 5 * time.Second
	// steady is how long calls must have worked when observation ends.
	steady = 2 * time.Second

	// never stands for a recovery that did not come within the limit.
	never = time.Duration(math.MaxInt64)
)

var (
	// steadyCalls show when calls work again.
	steadyCalls = load.Config{Interval: 50 * time.Millisecond, Timeout: time.Second, Writes: true, Prefix: "steady/"}
	// leaderLoad and followerLoad show how many calls a fault costs. Only the loss of
	// a leader gives a call cause to wait.
	leaderLoad   = load.Config{Interval: 20 * time.Millisecond, Timeout: 10 * time.Second, Writes: true, Prefix: "load/"}
	followerLoad = load.Config{Interval: 20 * time.Millisecond, Timeout: time.Second, Prefix: "load/"}
)

// connect returns a client that is connected to all members, and whose streams
// are on m: open runs while the client knows of no other.
func (s *stage) connect(k kind, m *cluster.Member, open func(*clientv3.Client) error) (*clientv3.Client, error) {
	cfg := s.ClientConfig()
	cfg.Endpoints = []string{m.Endpoint()}
	cli, err := k.new(cfg)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", k.name, err)
	}
	context.AfterFunc(s.ctx, func() { _ = cli.Close() })
	giveUp := time.AfterFunc(patience, func() { _ = cli.Close() })
	defer giveUp.Stop()
	if err := open(cli); err != nil {
		return nil, fmt.Errorf("%s: %w", k.name, err)
	}

	var endpoints []string
	for _, m := range s.Members {
		endpoints = append(endpoints, m.Endpoint())
	}
	cli.SetEndpoints(endpoints...)
	for answered := make(map[uint64]bool); len(answered) < len(s.Members); {
		resp, err := cli.Get(cli.Ctx(), calledKey, clientv3.WithPrefix()) // ranges go to every member
		if err != nil {
			return nil, fmt.Errorf("%s: reaching all members: %w", k.name, err)
		}
		answered[resp.Header.MemberId] = true
	}
	return cli, nil
}

func (s *stage) connectCaller(k kind) (*clientv3.Client, error) {
	return s.connect(k, s.victim, func(*clientv3.Client) error { return nil })
}

// connectSpared returns a plain client that knows only the survivors.
func (s *stage) connectSpared() (*clientv3.Client, error) {
	cfg := s.ClientConfig()
	cfg.Endpoints = nil
	for _, m := range s.survivors {
		cfg.Endpoints = append(cfg.Endpoints, m.Endpoint())
	}
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, fmt.Errorf("connecting to the survivors: %w", err)
	}
	context.AfterFunc(s.ctx, func() { _ = cli.Close() })
	return cli, nil
}

// recovery returns how long after serving the first answer came to a call that
// began after the last one to fail. A success between failures does not count,
// since a client that uses a bad member for a third of its calls has many.
func recovery(calls load.Calls, serving time.Time) time.Duration {
	var lastFailure time.Time
	for _, call := range calls.Failed() {
		if call.Began.After(lastFailure) {
			lastFailure = call.Began
		}
	}
	if lastFailure.Sub(serving) > *limit-steady {
		return never
	}
	first := never
	for _, call := range calls {
		if call.Began.After(lastFailure) && call.Ended.After(serving) {
			first = min(first, call.Ended.Sub(serving))
		}
	}
	return first
}

// lag returns the longest that one of calls took, not counting the time before serving.
func lag(calls load.Calls, serving time.Time) (longest time.Duration) {
	for _, call := range calls {
		longest = max(longest, min(call.Ended.Sub(call.Began), call.Ended.Sub(serving)))
	}
	return longest
}

// A watcher waits on the victim for the first event after the fault.
type watcher struct{ heard atomic.Pointer[time.Time] }

func (s *stage) startWatcher(k kind) (*watcher, error) {
	var events clientv3.WatchChan
	_, err := s.connect(k, s.victim, func(cli *clientv3.Client) error {
		events = cli.Watch(s.ctx, watchedKey, clientv3.WithCreatedNotify())
		if resp := <-events; !resp.Created {
			return fmt.Errorf("the watch was not confirmed: %w", resp.Err())
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	w := &watcher{}
	go func() {
		for resp := range events {
			if len(resp.Events) > 0 {
				w.heard.CompareAndSwap(nil, new(time.Now()))
			}
		}
	}()
	return w, nil
}

func (w *watcher) delay(serving time.Time) time.Duration {
	heard := w.heard.Load()
	if heard == nil || heard.Sub(serving) > *limit {
		return never
	}
	return max(heard.Sub(serving), 0) // an event can outrun the writer's reply
}

// A holder keeps one lease alive, at first through server.
type holder struct {
	server    *cluster.Member
	lease     clientv3.LeaseID
	renewedBy atomic.Uint64
	closed    atomic.Bool
}

func (s *stage) startHolder(k kind, server *cluster.Member) (*holder, error) {
	h := &holder{server: server}
	var renewals <-chan *clientv3.LeaseKeepAliveResponse
	_, err := s.connect(k, server, func(cli *clientv3.Client) error {
		granted, err := cli.Grant(cli.Ctx(), *leaseTTL)
		if err != nil {
			return err
		}
		h.lease = granted.ID
		if renewals, err = cli.KeepAlive(s.ctx, h.lease); err != nil {
			return err
		}
		first, ok := <-renewals
		if !ok {
			return fmt.Errorf("%w: lease %x was never renewed", errShifted, h.lease)
		}
		h.renewedBy.Store(first.MemberId)
		return nil
	})
	if err != nil {
		return nil, err
	}
	go func() {
		for resp := range renewals {
			h.renewedBy.Store(resp.MemberId)
		}
		h.closed.Store(true)
	}()
	return h, nil
}

// liveLeases lists the leases on a survivor. TimeToLive would ask the leader, which
// may be the victim still.
func (s *stage) liveLeases() (map[clientv3.LeaseID]bool, error) {
	ctx, cancel := context.WithTimeout(s.ctx, patience)
	defer cancel()
	resp, err := s.survivors[0].Client().Leases(ctx)
	if err != nil {
		return nil, fmt.Errorf("listing the leases: %w", err)
	}
	live := make(map[clientv3.LeaseID]bool)
	for _, lease := range resp.Leases {
		live[lease.ID] = true
	}
	return live, nil
}
