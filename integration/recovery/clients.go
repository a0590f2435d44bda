package main

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

const (
	watchedKey = "watched"
	calledKey  = "called"

	callInterval = 50 * time.Millisecond
	callTimeout  = time.Second
	// steady is how long calls must have worked when observation ends.
	steady = 2 * time.Second

	// never stands for a recovery that did not come within the limit.
	never = time.Duration(math.MaxInt64)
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
		resp, err := cli.Get(cli.Ctx(), calledKey)
		if err != nil {
			return nil, fmt.Errorf("%s: reaching all members: %w", k.name, err)
		}
		answered[resp.Header.MemberId] = true
	}
	return cli, nil
}

// A caller starts Gets and Puts by turns at a fixed rate, whether or not the
// earlier ones have returned.
type caller struct {
	mu    sync.Mutex
	calls []call
}

type call struct {
	began, ended time.Time
	failed       bool
}

func (s *stage) startCaller(k kind) (*caller, error) {
	cli, err := s.connect(k, s.victim, func(*clientv3.Client) error { return nil })
	if err != nil {
		return nil, err
	}
	return callRepeatedly(s.ctx, cli), nil
}

func callRepeatedly(ctx context.Context, cli *clientv3.Client) *caller {
	c := &caller{}
	ops := []clientv3.Op{clientv3.OpGet(calledKey), clientv3.OpPut(calledKey, "")}
	go func() {
		for i, tick := 0, time.Tick(callInterval); ctx.Err() == nil; i++ {
			go c.call(ctx, cli, ops[i%len(ops)])
			<-tick
		}
	}()
	return c
}

func (c *caller) call(ctx context.Context, cli *clientv3.Client, op clientv3.Op) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	began := time.Now()
	_, err := cli.Do(ctx, op)
	done := call{began, time.Now(), err != nil}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls = append(c.calls, done)
}

// recovery returns how long after serving the first answer came to a call that
// began after the last one to fail. A success between failures does not count,
// since a client that uses a bad member for a third of its calls has many.
func (c *caller) recovery(serving time.Time) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	var lastFailure time.Time
	for _, call := range c.calls {
		if call.failed && call.began.After(lastFailure) {
			lastFailure = call.began
		}
	}
	if lastFailure.Sub(serving) > *limit-steady {
		return never
	}
	first := never
	for _, call := range c.calls {
		if call.began.After(lastFailure) && call.ended.After(serving) {
			first = min(first, call.ended.Sub(serving))
		}
	}
	return first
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

// lost reports whether the client has given the lease up, or the cluster has.
func (h *holder) lost(s *stage) (bool, error) {
	if h.closed.Load() {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(s.ctx, patience)
	defer cancel()
	resp, err := s.Admin().TimeToLive(ctx, h.lease)
	if err != nil {
		return false, fmt.Errorf("looking up lease %x: %w", h.lease, err)
	}
	return resp.TTL < 0, nil
}
