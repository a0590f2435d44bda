package testbed

import (
	"context"
	"fmt"
	"time"
)

// patience bounds each of the testbed's own waits. It is only ever used up by a
// failure, so it allows for a very crowded machine. There an election can take several
// rounds of up to two timeouts, and a new member's announcement that is lost costs two more.
func (c *Cluster) patience() time.Duration { return 30*time.Second + 8*c.Config.ElectionTimeout }

// The pause between polls doubles from the first of these to the second.
const (
	minPoll = 5 * time.Millisecond
	maxPoll = 40 * time.Millisecond
)

// Wait polls condition until it returns nil. After timeout it gives up, and
// wraps the last error. It cannot interrupt a condition that blocks.
func Wait(timeout time.Duration, condition func() error) error {
	deadline := time.Now().Add(timeout)
	for pause := minPoll; ; pause = min(2*pause, maxPoll) {
		err := condition()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %v: %w", timeout, err)
		}
		time.Sleep(pause)
	}
}

// Patiently returns a context for a call that only a failure makes time out.
func (c *Cluster) Patiently() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), c.patience())
}
