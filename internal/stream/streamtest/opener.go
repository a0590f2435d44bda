// Package streamtest has a stream.Opener for testing the engines. It applies the
// real reconnect policy and hedge budget to streams that the test supplies.
package streamtest

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

// An Opener is a stream.Opener. Set its fields before use.
type Opener struct {
	// Dial opens the stream of an attempt.
	Dial func(context.Context, *Attempt) (grpc.ClientStream, error)
	// OldServer makes OrdersProgress report false.
	OldServer bool

	budget stream.Budget

	mu      sync.Mutex
	cluster stream.Cluster
	events  []event.Event
	logins  int
}

// An Attempt is a stream.Attempt.
type Attempt struct {
	stream.Request
	opener  *Opener
	worked  atomic.Pointer[time.Time]
	backoff stream.Backoff // guarded by opener.mu
}

// NewAttempt implements stream.Opener.
func (o *Opener) NewAttempt(prev stream.Attempt, req stream.Request) stream.Attempt {
	o.mu.Lock()
	defer o.mu.Unlock()
	a := &Attempt{Request: req, opener: o}
	if prev, ok := prev.(*Attempt); ok {
		a.backoff = prev.backoff
	}
	return a
}

// AllowHedge implements stream.Opener.
func (o *Opener) AllowHedge() bool { return o.budget.Take(time.Now()) }

// Cluster implements stream.Opener.
func (o *Opener) Cluster() stream.Cluster {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.cluster
}

// SetCluster sets what Cluster returns.
func (o *Opener) SetCluster(c stream.Cluster) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.cluster = c
}

// Report implements stream.Opener.
func (o *Opener) Report(_ stream.Attempt, e event.Event) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.events = append(o.events, e)
}

// Events returns what was reported.
func (o *Opener) Events() []event.Event {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.events)
}

// Logins returns how often Decide has called for a login.
func (o *Opener) Logins() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.logins
}

// Open implements stream.Attempt.
func (a *Attempt) Open(ctx context.Context) (grpc.ClientStream, error) {
	s, err := a.opener.Dial(ctx, a)
	if err != nil {
		return nil, err
	}
	return &observed{s, a}, nil
}

// Waiting implements stream.Attempt.
func (a *Attempt) Waiting() bool { return false }

// Receiving implements stream.Attempt.
func (a *Attempt) Receiving() bool { return false }

// OrdersProgress implements stream.Attempt.
func (a *Attempt) OrdersProgress(context.Context, uint64) (orders, known bool) {
	return !a.opener.OldServer, true
}

// Decide implements stream.Attempt.
func (a *Attempt) Decide(err error) (stream.Action, time.Duration) {
	a.opener.mu.Lock()
	defer a.opener.mu.Unlock()
	action := stream.ActionFor(err, errclass.Of(err) == errclass.StaleToken)
	if action == stream.Login {
		a.opener.logins++
	}
	var workedFor time.Duration
	if since := a.worked.Load(); since != nil {
		workedFor = time.Since(*since)
	}
	return action, a.backoff.Next(err, workedFor, a.MaxBackoff)
}

type observed struct {
	grpc.ClientStream
	a *Attempt
}

func (s *observed) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if err == nil {
		s.a.worked.CompareAndSwap(nil, new(time.Now()))
	}
	return err
}
