package retry

import (
	"cmp"
	"context"
	"time"
)

// maxCopies is how many attempts run beside the first. A further one takes the
// place of the oldest. The first is never given up, because on a link that is only
// slow it is the one that will be answered.
const maxCopies = 3

// A Policy says when Race starts another attempt.
type Policy struct {
	// Gap returns how long the latest attempt may go unanswered before a copy is sent
	// beside it. elapsed is the time since the first attempt began.
	Gap func(elapsed time.Duration) time.Duration
	// Wanted, if set, is asked before each such copy. If it says no, it is asked
	// again after another gap.
	Wanted func() bool
	// Retryable reports whether a failure calls for another attempt. If it is nil,
	// the first result ends the race.
	Retryable func(error) bool
	// Backoff spaces out the attempts that follow a failure.
	Backoff Backoff
}

// Race calls attempt until it succeeds or fails for good, or ctx ends. If ctx ends,
// it returns the latest failure that ctx did not cause. With no such failure it returns
// the first attempt's error.
//
// Attempts overlap, and one that was canceled may still reach the server, so
// attempt must be safe to repeat at any later time. No attempt outlives Race. The
// policy's functions are called one at a time.
func Race[T any](ctx context.Context, p Policy, attempt func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := &race[T]{Policy: p, attempt: attempt, began: time.Now(), cancel: cancel, results: make(chan result[T], 1), running: 1}

	// The first attempt runs on the caller's goroutine, so a quick success starts no other.
	// If it is late, the timer's goroutine runs the race. If it fails in time, this one does.
	winner := make(chan result[T], 1)
	late := time.AfterFunc(p.Gap(0), func() { winner <- r.run(ctx, 0) })
	first := r.try(ctx)
	onTime := late.Stop()
	if onTime && first.err == nil {
		return first.value, nil
	}
	r.results <- first
	if onTime {
		winner <- r.run(ctx, p.Gap(0))
	}
	won := <-winner
	if won.canceled {
		return first.value, cmp.Or(r.failure, first.err)
	}
	return won.value, won.err
}

type result[T any] struct {
	value T
	err   error
	// canceled is set for a failure that came after the attempt's context ended.
	canceled bool
}

// A race takes over from a first attempt that has failed or is late.
type race[T any] struct {
	Policy
	attempt func(context.Context) (T, error)
	began   time.Time
	cancel  context.CancelFunc // ends all attempts

	results chan result[T]
	running int                  // how many results are still to come
	copies  []context.CancelFunc // of the latest attempts, oldest first
	failure error                // the latest that came while its context was alive; nil if none did
}

func (r *race[T]) try(ctx context.Context) result[T] {
	value, err := r.attempt(ctx)
	return result[T]{value, err, err != nil && ctx.Err() != nil}
}

// run returns the result that ends the race, once all attempts have returned. A
// success that arrives meanwhile outranks a failure.
func (r *race[T]) run(ctx context.Context, firstCopyIn time.Duration) result[T] {
	won := r.awaitWinner(ctx, firstCopyIn)
	r.cancel()
	for ; r.running > 0; r.running-- {
		if res := <-r.results; res.err == nil && (won.canceled || won.err != nil) {
			won = res
		}
	}
	return won
}

// awaitWinner starts copies as the policy says, until a result is final or ctx ends.
func (r *race[T]) awaitWinner(ctx context.Context, firstCopyIn time.Duration) result[T] {
	next := time.NewTimer(firstCopyIn)
	defer next.Stop()
	failed := false // an attempt has failed since the timer last fired
	for {
		select {
		case <-ctx.Done():
			return result[T]{canceled: true}
		case <-next.C:
			if failed || r.Wanted == nil || r.Wanted() {
				r.startCopy(ctx)
			}
			failed = false
			next.Reset(r.Gap(time.Since(r.began)))
		case res := <-r.results:
			r.running--
			if res.canceled {
				continue
			}
			if res.err == nil || r.Retryable == nil || !r.Retryable(res.err) {
				return res
			}
			r.failure, failed = res.err, true
			next.Reset(r.Backoff.Next())
		}
	}
}

func (r *race[T]) startCopy(ctx context.Context) {
	if len(r.copies) == maxCopies {
		r.copies[0]()
		r.copies = r.copies[1:]
	}
	ctx, cancel := context.WithCancel(ctx)
	r.copies = append(r.copies, cancel)
	r.running++
	go func() { r.results <- r.try(ctx) }()
}
