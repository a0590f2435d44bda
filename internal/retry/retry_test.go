package retry

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

var errPassing, errFinal = errors.New("passing"), errors.New("final")

func everySecond() Policy {
	return Policy{
		Gap:       func(time.Duration) time.Duration { return time.Second },
		Retryable: func(err error) bool { return errors.Is(err, errPassing) },
	}
}

// A step is what one attempt does. The attempts after the last step hang.
type step struct {
	takes time.Duration
	err   error
}

func TestRace(t *testing.T) {
	const never, limit = time.Hour, 10*time.Second + time.Millisecond
	unwanted := everySecond()
	unwanted.Wanted = func() bool { return false }
	for name, c := range map[string]struct {
		policy   Policy
		steps    []step
		winner   int
		err      error
		attempts int32
	}{
		"a quick answer is alone":             {everySecond(), []step{{}}, 1, nil, 1},
		"a copy overtakes":                    {everySecond(), []step{{takes: never}, {}}, 2, nil, 2},
		"the first is never given up":         {everySecond(), []step{{takes: 7500 * time.Millisecond}}, 1, nil, 8},
		"a final failure ends it":             {everySecond(), []step{{takes: never}, {err: errFinal}}, 2, errFinal, 2},
		"a passing failure is repeated":       {unwanted, []step{{err: errPassing}, {}}, 2, nil, 2},
		"no copy goes out unless wanted":      {unwanted, nil, 1, context.DeadlineExceeded, 1},
		"the cause outlasts the interruption": {unwanted, []step{{err: errPassing}}, 1, errPassing, 2},
	} {
		t.Run(name, func(t *testing.T) {
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), limit)
				defer cancel()
				var started, running atomic.Int32
				winner, err := Race(ctx, c.policy, func(ctx context.Context) (int, error) {
					running.Add(1)
					defer running.Add(-1)
					n, s := int(started.Add(1)), step{takes: never}
					if n <= len(c.steps) {
						s = c.steps[n-1]
					}
					if !Sleep(ctx, s.takes) {
						return n, ctx.Err()
					}
					return n, s.err
				})
				if winner != c.winner || !errors.Is(err, c.err) || started.Load() != c.attempts {
					t.Errorf("attempt %d of %d gave %v, want %d of %d and %v", winner, started.Load(), err, c.winner, c.attempts, c.err)
				}
				if running.Load() != 0 {
					t.Error("an attempt has outlived the race")
				}
			})
		})
	}
}

func TestBackoffDoublesUpToItsLimitAndStartsOver(t *testing.T) {
	b := Backoff{Min: time.Second, Max: 5 * time.Second}
	for range 2 {
		for _, ceiling := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, 5 * time.Second, 5 * time.Second} {
			if wait := b.Next(); wait < ceiling/2 || wait > ceiling {
				t.Fatalf("waited %v under a ceiling of %v", wait, ceiling)
			}
		}
		b.Reset()
	}
}

func TestEarliestTakesZeroForNever(t *testing.T) {
	var never time.Time
	soon, later := time.Unix(1, 0), time.Unix(2, 0)
	for _, pair := range [][2]time.Time{{soon, later}, {later, soon}, {never, soon}, {soon, never}} {
		if got := Earliest(pair[0], pair[1]); !got.Equal(soon) {
			t.Errorf("Earliest%v = %v", pair, got)
		}
	}
}

func TestCancelAfterEndsAContextThatHasNoDeadline(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		began := time.Now()
		ctx, cancel := CancelAfter(t.Context(), time.Second)
		defer cancel()
		if _, bounded := ctx.Deadline(); bounded {
			t.Error("the server would see a deadline")
		}
		<-ctx.Done()
		if took := time.Since(began); took != time.Second {
			t.Errorf("it ended after %v", took)
		}
	})
}
