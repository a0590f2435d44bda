package stream

import (
	"io"
	"testing"
	"time"
)

func TestStreamsThatFailTogetherAreNotReopenedTogether(t *testing.T) {
	pauses := make(map[time.Duration]bool)
	for range 10 {
		pauses[new(Backoff).Next(io.EOF, 0, time.Second)] = true
	}
	if len(pauses) < 5 {
		t.Errorf("10 streams paused for %v", pauses)
	}
}
