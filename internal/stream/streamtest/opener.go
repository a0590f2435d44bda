// Package streamtest has a stream.Opener for testing the engines. It applies the
// real hedge budget to streams that the test supplies.
package streamtest

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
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
	// Call answers the unary calls of an attempt.
	Call func(ctx context.Context, a *Attempt, req, reply any) error
	// Receiving is what each attempt says of its connection.
	Receiving bool
	// Waiting is what each attempt says of its wait for a connection.
	Waiting bool
	// LogsIn has each attempt report a login before it opens.
	LogsIn bool
	// NoPassword means that no login can mend a stale token.
	NoPassword bool

	budget stream.Budget

	mu      sync.Mutex
	cluster stream.Reading
	events  []event.Kind
	logins  int
	pipes   []context.Context // each ends with its Pipe
}

// An Attempt is a stream.Attempt.
type Attempt struct {
	stream.Request
	opener *Opener
}

// NewAttempt implements stream.Opener.
func (o *Opener) NewAttempt(_ stream.Attempt, req stream.Request) stream.Attempt {
	return &Attempt{Request: req, opener: o}
}

// AllowHedge implements stream.Opener.
func (o *Opener) AllowHedge() bool { return o.budget.Take(time.Now()) }

// Cluster implements stream.Opener.
func (o *Opener) Cluster() stream.Reading {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.cluster
}

// SetCluster sets what Cluster returns.
func (o *Opener) SetCluster(c stream.Reading) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.cluster = c
}

// Report implements stream.Opener.
func (o *Opener) Report(_ stream.Attempt, kind event.Kind, _ error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.events = append(o.events, kind)
}

// Events returns the kinds of event that were reported.
func (o *Opener) Events() []event.Kind {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.events)
}

// ExpectReports requires just these kinds of event to have been reported, in order.
func (o *Opener) ExpectReports(t testing.TB, want ...event.Kind) {
	t.Helper()
	if got := o.Events(); !slices.Equal(got, want) {
		t.Errorf("reported %v, want %v", got, want)
	}
}

// ExpectOpen requires just these pipes to be open, once the synctest bubble is at rest.
// They are numbered from 0.
func (o *Opener) ExpectOpen(t testing.TB, want ...int) {
	t.Helper()
	synctest.Wait()
	o.mu.Lock()
	defer o.mu.Unlock()
	var open []int
	for i, pipe := range o.pipes {
		if pipe.Err() == nil {
			open = append(open, i)
		}
	}
	if !slices.Equal(open, want) {
		t.Fatalf("the streams %v are open, want %v", open, want)
	}
}

// Logins returns how often a failure has called for a login.
func (o *Opener) Logins() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.logins
}

// Open implements stream.Attempt.
func (a *Attempt) Open(ctx context.Context) (grpc.ClientStream, error) {
	if a.opener.LogsIn {
		a.Notify(nil)
	}
	return a.opener.Dial(ctx, a)
}

// Waiting implements stream.Attempt.
func (a *Attempt) Waiting() bool { return a.opener.Waiting }

// Receiving implements stream.Attempt.
func (a *Attempt) Receiving() bool { return a.opener.Receiving }

// Version implements stream.Attempt.
func (a *Attempt) Version() string { return "" }

// Call implements stream.Attempt.
func (a *Attempt) Call(ctx context.Context, _ string, req, reply any) error {
	return a.opener.Call(ctx, a, req, reply)
}

// Failed implements stream.Attempt.
func (a *Attempt) Failed(err error) stream.Action {
	action := stream.ActionFor(err, !a.opener.NoPassword && errclass.Of(err) == errclass.StaleToken)
	a.opener.mu.Lock()
	defer a.opener.mu.Unlock()
	if action == stream.Login {
		a.opener.logins++
	}
	return action
}
