package retry

import (
	"context"
	"time"
)

// Earliest returns the earlier of two times. The zero time stands for never.
func Earliest(a, b time.Time) time.Time {
	if bIsSooner := !b.IsZero() && b.Before(a); a.IsZero() || bIsSooner {
		return b
	}
	return a
}

// Latest returns the later of two times.
func Latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// CancelAfter is context.WithTimeout without the deadline. gRPC would pass one on to
// the server, which counts a request that misses it as a failure of its own.
func CancelAfter(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	timer := time.AfterFunc(d, cancel)
	return ctx, func() {
		timer.Stop()
		cancel()
	}
}
