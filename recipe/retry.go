package recipe

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// A write that reached a failed leader hangs for 7 s. After one gap the cluster
	// is checked, and after the next a copy is sent. Once an election would be
	// over, the gap grows to a tenth of the time spent.
	firstGap   = 200 * time.Millisecond
	gapDivisor = 10
	maxGap     = 2500 * time.Millisecond
	// timePerByte is added to each gap, so that a write which is still on its way
	// over a link of 10 kB/s does not have to share it with a copy.
	timePerByte = 100 * time.Microsecond

	// maxRetryPause bounds the pause between the attempts of one request.
	maxRetryPause = time.Second
	// maxLoopPause bounds the pause before a recipe starts over.
	maxLoopPause = 2 * time.Second
	// calmPeriod is how long things must go well for that pause to be short again.
	calmPeriod = 10 * time.Second
)

// persist calls attempt, one call at a time, until it succeeds or fails for good,
// ctx ends or c is closed.
func persist[T any](ctx context.Context, c *clientv3.Client, attempt func(context.Context) (T, error)) (T, error) {
	never := func(time.Duration) time.Duration { return math.MaxInt64 }
	return race(ctx, c, retry.Policy{Gap: never}, attempt)
}

// write is persist for a write of size bytes that is safe to repeat at any later
// time. It sends a copy beside an attempt that seems to be lost.
func write[T any](ctx context.Context, c *clientv3.Client, size int, attempt func(context.Context) (T, error)) (T, error) {
	w := &witness{c: c}
	defer w.stop()
	return race(ctx, c, retry.Policy{Gap: gapFor(size), Wanted: func() bool { return w.sawQuorum(ctx) }}, attempt)
}

func gapFor(size int) func(time.Duration) time.Duration {
	return func(elapsed time.Duration) time.Duration {
		return min(max(elapsed/gapDivisor, firstGap), maxGap) + time.Duration(size)*timePerByte
	}
}

// race is retry.Race with the recipes' rule for which failures call for another attempt.
func race[T any](ctx context.Context, c *clientv3.Client, p retry.Policy, attempt func(context.Context) (T, error)) (T, error) {
	askedAgain := false
	p.Backoff.Max = maxRetryPause
	p.Retryable = func(err error) bool {
		switch {
		case ended(ctx, c) != nil:
			return false
		case retryable(err):
			return true
		case etcdx.MaybeApplied(err) && !askedAgain:
			askedAgain = true // the fault may lie in the reply alone, as when it is too large
			return true
		default:
			return false
		}
	}
	value, err := retry.Race(ctx, p, attempt)
	if err == nil {
		return value, nil
	}
	if stop := ended(ctx, c); stop != nil && !errors.Is(err, stop) {
		err = fmt.Errorf("%w: last failure: %w", stop, err)
	}
	return value, err
}

// A witness decides whether a late write is worth a copy. If a quorum read that was
// sent later succeeds, the write is probably lost. If that read is late too, as on a
// slow link or with no quorum, a copy would only add to the load.
type witness struct {
	c *clientv3.Client

	cancel   context.CancelFunc // of the check that is out, if any
	checking sync.WaitGroup
	answered atomic.Bool
}

// sawQuorum reports whether the check that an earlier call began has succeeded.
// It does not wait, and begins a check if none is out.
func (w *witness) sawQuorum(ctx context.Context) bool {
	if w.answered.Swap(false) {
		w.stop()
		return true
	}
	if w.cancel == nil {
		ctx, w.cancel = context.WithCancel(untraced(ctx))
		w.checking.Go(func() { w.answered.Store(etcdx.CheckQuorum(ctx, w.c) == nil) })
	}
	return false
}

func (w *witness) stop() {
	if w.cancel != nil {
		w.cancel()
		w.checking.Wait()
		w.cancel = nil
	}
}

// A pacer spaces out the turns of a loop that starts over after a failure.
type pacer struct {
	backoff retry.Backoff
	last    time.Time
}

// wait returns an error if ctx ends or c is closed.
func (p *pacer) wait(ctx context.Context, c *clientv3.Client) error {
	if time.Since(p.last) > calmPeriod {
		p.backoff = retry.Backoff{Max: maxLoopPause}
	}
	p.last = time.Now()
	return sleep(ctx, c, p.backoff.Next())
}

// sleep waits for d, and returns an error if ctx ends or c is closed.
func sleep(ctx context.Context, c *clientv3.Client, d time.Duration) error {
	open, cancel := whileOpen(ctx, c)
	defer cancel()
	retry.Sleep(open, d)
	return ended(ctx, c)
}

// until returns a child of ctx that also ends soon after limit does.
func until(ctx, limit context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(limit, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}
