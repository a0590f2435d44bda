// Package load starts calls at a fixed rate, whether or not the earlier ones have
// returned, as the users of a service do.
package load

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Config describes a load.
type Config struct {
	// Interval is the time between the starts of calls, and Timeout their deadline.
	Interval, Timeout time.Duration
	// Writes makes every other call a Put. The rest are linearizable Gets.
	Writes bool
	// Prefix begins every key. No two calls of a load use the same key.
	Prefix string
}

// A Call is one Get or Put that has returned.
type Call struct {
	Key          string
	Write        bool
	Began, Ended time.Time
	Err          error
}

// A Load is calls in progress.
type Load struct {
	stop, abandon context.CancelFunc
	running       sync.WaitGroup

	mu    sync.Mutex
	calls Calls
}

// Start starts a load, which runs until Stop or until ctx ends.
func Start(ctx context.Context, kv clientv3.KV, cfg Config) *Load {
	ctx, abandon := context.WithCancel(ctx)
	starting, stop := context.WithCancel(ctx)
	l := &Load{stop: stop, abandon: abandon}
	l.running.Go(func() {
		for i, tick := 0, time.Tick(cfg.Interval); starting.Err() == nil; i++ {
			call := Call{Key: fmt.Sprint(cfg.Prefix, i), Write: cfg.Writes && i%2 == 1}
			l.running.Go(func() { l.send(ctx, kv, call, cfg.Timeout) })
			select {
			case <-tick:
			case <-starting.Done():
			}
		}
	})
	return l
}

func (l *Load) send(ctx context.Context, kv clientv3.KV, call Call, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	op := clientv3.OpGet(call.Key)
	if call.Write {
		op = clientv3.OpPut(call.Key, "")
	}
	call.Began = time.Now()
	_, call.Err = kv.Do(ctx, op)
	call.Ended = time.Now()

	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls = append(l.calls, call)
}

// Calls returns the calls that have returned so far.
func (l *Load) Calls() Calls {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.calls)
}

// Stop starts no more calls, and returns all of them once they have ended. Those
// that still wait after grace are canceled, and so fail.
func (l *Load) Stop(grace time.Duration) Calls {
	l.stop()
	defer l.abandon()
	defer time.AfterFunc(grace, l.abandon).Stop()
	l.running.Wait()
	return l.Calls()
}

// Calls are in the order in which they ended.
type Calls []Call

// Reads returns the Gets.
func (cs Calls) Reads() Calls { return cs.where(func(c Call) bool { return !c.Write }) }

// Writes returns the Puts.
func (cs Calls) Writes() Calls { return cs.where(func(c Call) bool { return c.Write }) }

// Failed returns the calls that returned an error.
func (cs Calls) Failed() Calls { return cs.where(func(c Call) bool { return c.Err != nil }) }

// Succeeded returns the calls that returned no error.
func (cs Calls) Succeeded() Calls { return cs.where(func(c Call) bool { return c.Err == nil }) }

// BeganBefore returns the calls that began before t.
func (cs Calls) BeganBefore(t time.Time) Calls {
	return cs.where(func(c Call) bool { return c.Began.Before(t) })
}

// EndedAfter returns the calls that ended after t.
func (cs Calls) EndedAfter(t time.Time) Calls {
	return cs.where(func(c Call) bool { return c.Ended.After(t) })
}

func (cs Calls) where(keep func(Call) bool) Calls {
	return slices.DeleteFunc(slices.Clone(cs), func(c Call) bool { return !keep(c) })
}

// Slowest returns the longest time that a call took, or zero if there is none.
func (cs Calls) Slowest() (slowest time.Duration) {
	for _, c := range cs {
		slowest = max(slowest, c.Ended.Sub(c.Began))
	}
	return slowest
}
