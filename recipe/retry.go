package recipe

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

const (
	// hedgeDelay is how long a request goes unanswered before another is sent
	// beside it. One that reached a failed leader hangs for 7 s, and this leaves
	// time for two more within a second of the election.
	hedgeDelay = 400 * time.Millisecond
	// Once an election would be over, the delay grows to an eighth of the time
	// spent, so that a slow cluster gets less load and more time.
	hedgeDivisor  = 8
	maxHedgeDelay = 5 * time.Second
	// maxHedges is how many attempts run beside the first, which is never given up.
	maxHedges = 3

	minBackoff = 20 * time.Millisecond
	maxBackoff = 2 * time.Second
	// backoffReset is how long things must go well for the backoff to start over.
	backoffReset = 10 * time.Second
)

type result[T any] struct {
	value T
	err   error
}

// retry calls attempt until it succeeds or fails for good, ctx ends or c is
// closed. Attempts overlap, and one that was given up may still reach etcd, so
// attempt must be safe to repeat at any later time. No call outlives retry.
func retry[T any](ctx context.Context, c *clientv3.Client, attempt func(context.Context) (T, error)) (T, error) {
	attemptCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := &retrier[T]{c: c, attempt: attempt, attemptCtx: attemptCtx, cancel: cancel, results: make(chan result[T], 1), running: 1}

	// The first attempt runs here, so a call that goes well starts no goroutine.
	final := make(chan result[T], 1)
	hedge := time.AfterFunc(hedgeDelay, func() { final <- r.run(ctx, 0) })
	value, err := attempt(attemptCtx)
	hedged := !hedge.Stop()
	if err == nil && !hedged {
		return value, nil
	}
	r.results <- result[T]{value, err}
	if !hedged {
		final <- r.run(ctx, hedgeDelay)
	}
	res := <-final
	return res.value, res.err
}

// A retrier takes over from a first attempt that failed or is late.
type retrier[T any] struct {
	c          *clientv3.Client
	attempt    func(context.Context) (T, error)
	attemptCtx context.Context
	cancel     context.CancelFunc // ends all attempts

	results chan result[T]
	running int                  // results that are still to come
	hedges  []context.CancelFunc // of the latest attempts, oldest first
	cause   error                // the latest failure that says more than "interrupted"
}

// errSuperseded is the result of an attempt that was canceled to make room.
var errSuperseded = fmt.Errorf("superseded: %w", context.Canceled)

// run makes the next attempt after wait, and returns once all have returned.
func (r *retrier[T]) run(ctx context.Context, wait time.Duration) result[T] {
	final, settled := r.settle(ctx, wait)
	r.cancel()
	for ; r.running > 0; r.running-- {
		if res := <-r.results; res.err == nil && (!settled || final.err != nil) {
			final, settled = res, true
		} else {
			r.note(res.err)
		}
	}
	switch stop := ended(ctx, r.c); {
	case settled:
	case r.cause == nil:
		final.err = stop
	case errors.Is(r.cause, stop):
		final.err = r.cause
	default:
		final.err = fmt.Errorf("%w: last failure: %w", stop, r.cause)
	}
	return final
}

// settle returns the first result that is final, or false if ctx or c ends first.
func (r *retrier[T]) settle(ctx context.Context, wait time.Duration) (result[T], bool) {
	start, next := time.Now(), time.NewTimer(wait)
	defer next.Stop()
	delay := func() time.Duration { return min(max(time.Since(start)/hedgeDivisor, hedgeDelay), maxHedgeDelay) }
	var pause backoff
	askedAgain := false
	for ended(ctx, r.c) == nil {
		select {
		case <-next.C:
			r.launch()
			next.Reset(delay())
		case res := <-r.results:
			r.running--
			r.note(res.err)
			switch {
			case res.err == nil:
				return res, true
			case errors.Is(res.err, errSuperseded) || ended(ctx, r.c) != nil:
				continue
			case retryable(res.err):
			case etcdx.MaybeApplied(res.err) && !askedAgain:
				askedAgain = true // the fault may lie in the reply alone, as when it is too large
			default:
				return res, true
			}
			next.Reset(min(pause.next(), delay()))
		case <-ctx.Done():
		case <-r.c.Ctx().Done():
		}
	}
	return result[T]{}, false
}

func (r *retrier[T]) launch() {
	if len(r.hedges) == maxHedges {
		r.hedges[0]()
		r.hedges = r.hedges[1:]
	}
	ctx, cancel := context.WithCancel(r.attemptCtx)
	r.hedges = append(r.hedges, cancel)
	r.running++
	go func() {
		value, err := r.attempt(ctx)
		if err != nil && ctx.Err() != nil && r.attemptCtx.Err() == nil {
			err = errSuperseded
		}
		r.results <- result[T]{value, err}
	}()
}

func (r *retrier[T]) note(err error) {
	if err != nil && !interrupted(err) {
		r.cause = err
	}
}

// A backoff gives jittered pauses that grow while failures follow each other.
type backoff struct {
	ceiling time.Duration
	last    time.Time
}

func (b *backoff) next() time.Duration {
	if time.Since(b.last) > backoffReset {
		b.ceiling = 0
	}
	b.ceiling, b.last = min(max(2*b.ceiling, minBackoff), maxBackoff), time.Now()
	return b.ceiling/2 + rand.N(b.ceiling/2)
}

// sleep waits for d, and returns an error if ctx ends or c is closed.
func sleep(ctx context.Context, c *clientv3.Client, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	case <-c.Ctx().Done():
	}
	return ended(ctx, c)
}
