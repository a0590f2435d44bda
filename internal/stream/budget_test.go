package stream

import (
	"testing"
	"time"
)

func TestTheBudgetAllowsABurstAndThenRefills(t *testing.T) {
	var b Budget
	now := time.Now()
	for _, step := range []struct {
		wait time.Duration
		want int
	}{{0, hedgeBurst}, {hedgeRefill - 1, 0}, {1, 1}, {3 * hedgeRefill, 3}, {time.Hour, hedgeBurst}} {
		now = now.Add(step.wait)
		got := 0
		for got <= hedgeBurst && b.Take(now) {
			got++
		}
		if got != step.want {
			t.Errorf("after %v, it allowed %d hedges, want %d", step.wait, got, step.want)
		}
	}
}
