package soak

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/etcdx/etcdx/recipe"
)

var errWaitOver = errors.New("the wait for the lock is over")

// takeLock is campaign for a lock. Some of its waits are too short to get it, and some
// are tries that do not wait at all.
func (s *recipes) takeLock(ctx context.Context, cli *client, random *rand.Rand) {
	s.serveTerms(ctx, cli, random, &s.r.recipeLock, func() (*recipe.Term, error) {
		for {
			wait, stop := context.WithTimeoutCause(ctx, between(random, 100*time.Millisecond, 2*time.Second), errWaitOver)
			deadline, _ := wait.Deadline()
			lock := recipe.Lock
			if random.IntN(3) == 0 {
				lock = recipe.TryLock
			}
			term, err := lock(wait, cli.Client, s.prefix+"lock", sessionTTL*time.Second)
			timedOut := errors.Is(context.Cause(wait), errWaitOver)
			stop()
			if late := time.Since(deadline); late > sessionTTL*time.Second {
				s.fail(cli, "Lock returned %v after its deadline", late)
			}
			if err == nil && errors.Is(context.Cause(term.Context()), context.Canceled) {
				s.fail(cli, "a lock ended with the context of its wait")
			}
			if errors.Is(err, recipe.ErrLocked) {
				s.triesRefused.Add(1)
				pause(ctx, between(random, 20*time.Millisecond, 200*time.Millisecond))
				continue
			}
			if err == nil || !timedOut {
				return term, err
			}
			s.waitsGivenUp.Add(1)
		}
	})
}
