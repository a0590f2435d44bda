// Package retry has the library's one backoff, its one way to race copies of a
// request, and the arithmetic of waiting. It knows nothing of etcd.
package retry

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"
)

const (
	// firstWait is short, because the next attempt usually goes to another member.
	firstWait = 20 * time.Millisecond
	// defaultMaxWait is clientv3's pause between keep-alive streams.
	defaultMaxWait = 500 * time.Millisecond
)

// A Backoff spaces out attempts. The zero value waits from 20 ms up to 500 ms.
type Backoff struct {
	// Min and Max, if set, replace those two figures.
	Min, Max time.Duration

	ceiling time.Duration // of the latest wait; zero before the first
}

// Next returns a random wait in the upper half of a ceiling that doubles each time.
func (b *Backoff) Next() time.Duration {
	b.ceiling = max(2*b.ceiling, cmp.Or(b.Min, firstWait))
	b.ceiling = min(b.ceiling, cmp.Or(b.Max, defaultMaxWait))
	return b.ceiling/2 + rand.N(b.ceiling/2+1)
}

// Reset starts over from the shortest wait.
func (b *Backoff) Reset() { b.ceiling = 0 }

// Sleep waits for d, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
