package retry

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// takes returns work that gives the time at which it began, after d.
func takes(d time.Duration) func(context.Context) (time.Time, error) {
	return func(ctx context.Context) (time.Time, error) {
		began := time.Now()
		Sleep(ctx, d)
		return began, ctx.Err()
	}
}

func TestSharedWorkOutlivesItsFirstCallerForThoseWhoJoinedIt(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		var s Shared[time.Time]
		start := time.Now()
		go func() { _, _ = s.Do(etcdtest.Context(t, 2*time.Second), time.Time{}, takes(time.Minute)) }()
		time.Sleep(time.Second)
		if began, err := s.Do(t.Context(), time.Time{}, takes(time.Minute)); err != nil || !began.Equal(start) {
			t.Errorf("got a run from %v after the start, and %v", began.Sub(start), err)
		}
	})
}

func TestWorkThatBeganTooEarlyDelaysTheNextByAtMostTheSpacing(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		s := Shared[time.Time]{Spacing: time.Second}
		start := time.Now()
		go func() { _, _ = s.Do(t.Context(), time.Time{}, takes(time.Hour)) }()
		synctest.Wait()
		if began, err := s.Do(t.Context(), start, takes(0)); err != nil || began.Sub(start) != time.Second {
			t.Errorf("got a run from %v after the start, and %v", began.Sub(start), err)
		}
	})
}

func TestWorkThatNobodyAwaitsIsCanceledOnceItHasLingered(t *testing.T) {
	for linger, want := range map[time.Duration]time.Duration{0: time.Second, time.Minute: time.Minute} {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			s := Shared[time.Time]{Linger: linger}
			start, canceled := time.Now(), make(chan struct{})
			_, err := s.Do(etcdtest.Context(t, time.Second), time.Time{}, func(ctx context.Context) (time.Time, error) {
				defer close(canceled)
				return takes(time.Hour)(ctx)
			})
			<-canceled
			if !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != want {
				t.Errorf("got %v, and it ran for %v, want %v", err, time.Since(start), want)
			}
		})
	}
}
