package retry

import (
	"context"
	"sync"
	"time"
)

// Shared does once what many callers need at the same time. The zero value is ready for use.
type Shared[T any] struct {
	// Spacing is how long a run waits for the one before it to end. All callers that
	// arrive meanwhile share it, however recent a run they need.
	Spacing time.Duration
	// Linger is how long a run may last although all its callers have left.
	Linger time.Duration

	mu     sync.Mutex // also guards each run's began and holders
	latest *run[T]    // nil once it has ended or was canceled
}

type run[T any] struct {
	began   time.Time // zero while it waits for the run before
	holders int       // its callers, and one more while it lingers; it is canceled at zero
	cancel  context.CancelFunc

	done  chan struct{} // closed once value and err are set
	value T
	err   error
}

// Do returns the result of a run that began after notBefore. It joins one, or else starts
// work, which gets the values of ctx and outlives it for as long as others wait.
func (s *Shared[T]) Do(ctx context.Context, notBefore time.Time, work func(context.Context) (T, error)) (T, error) {
	s.mu.Lock()
	r := s.latest
	if r == nil || !r.suits(notBefore) {
		r = s.start(ctx, work)
	}
	r.holders++
	s.mu.Unlock()
	defer s.release(r)

	select {
	case <-r.done:
		return r.value, r.err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}

func (r *run[T]) suits(notBefore time.Time) bool { return r.began.IsZero() || r.began.After(notBefore) }

// start is called with s.mu held.
func (s *Shared[T]) start(ctx context.Context, work func(context.Context) (T, error)) *run[T] {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	before, r := s.latest, &run[T]{holders: 1, cancel: cancel, done: make(chan struct{})}
	s.latest = r
	go func() {
		defer time.AfterFunc(s.Linger, func() { s.release(r) }).Stop()
		defer cancel()
		if before != nil {
			select {
			case <-before.done:
			case <-time.After(s.Spacing - time.Since(before.began)):
			}
		}
		s.withLock(func() { r.began = time.Now() })
		r.value, r.err = work(ctx)
		s.withLock(func() { s.forget(r) })
		close(r.done)
	}()
	return r
}

func (s *Shared[T]) release(r *run[T]) {
	s.withLock(func() {
		if r.holders--; r.holders == 0 {
			r.cancel()
			s.forget(r)
		}
	})
}

func (s *Shared[T]) forget(r *run[T]) {
	if s.latest == r {
		s.latest = nil
	}
}

func (s *Shared[T]) withLock(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}
