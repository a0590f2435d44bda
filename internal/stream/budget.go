package stream

import (
	"sync"
	"time"
)

// A client may open hedgeBurst hedged streams at once, which at four a second
// covers an election, and after that one in each hedgeRefill.
const (
	hedgeBurst  = 10
	hedgeRefill = time.Second
)

// A Budget is a client's token bucket for hedged streams. The zero value is full.
type Budget struct {
	mu     sync.Mutex
	fullAt time.Time
}

// Take reports whether a hedged stream may be opened at now.
func (b *Budget) Take(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	owed := max(b.fullAt.Sub(now), 0) + hedgeRefill
	if owed > hedgeBurst*hedgeRefill {
		return false
	}
	b.fullAt = now.Add(owed)
	return true
}
