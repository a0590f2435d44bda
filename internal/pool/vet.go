package pool

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
)

const (
	// maxHold bounds the wait in Vet. It also takes no more than a third of
	// the time that the call has.
	maxHold = 2 * time.Second
	// nearby is the longest round trip that Vet adds to a call after a pause.
	nearby = 50 * time.Millisecond
)

// Vet holds a call back until some member has shown that it works, which
// nearly always is so already. An idle client sends no probes, so its first
// call would otherwise go to any member, dead or alive.
func (p *Pool) Vet(ctx context.Context, conn *grpc.ClientConn) {
	if p.cfg.Interval <= 0 {
		return
	}
	b := p.current.Load()
	if b == nil {
		conn.Connect()
		if b = p.current.Load(); b == nil {
			return
		}
	}
	now := time.Now()
	if b.picker.Load().hasProof(now) {
		return
	}

	hold := maxHold
	if deadline, ok := ctx.Deadline(); ok {
		hold = min(hold, deadline.Sub(now)/3)
	}
	var expired <-chan time.Time
	for {
		changed, recheck := b.awaitingProof(time.Now(), hold)
		if changed == nil {
			return
		}
		if expired == nil {
			expired = time.After(hold)
		}
		select {
		case <-changed:
		case <-recheck:
		case <-expired:
			return
		case <-ctx.Done():
			return
		}
	}
}

// awaitingProof returns what to wait on if a member may yet prove itself within
// hold, and nil if there is nothing to wait for.
func (b *members) awaitingProof(now time.Time, hold time.Duration) (changed <-chan struct{}, recheck <-chan time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.list) < 2 || b.nearest > nearby || b.ctx.Err() != nil || b.picker.Load().hasProof(now) {
		return nil, nil
	}
	b.noteCall(now)

	if slices.ContainsFunc(b.list, func(m *Member) bool {
		return m.dial.Connected && !m.vitals.condition.bad() && m.vitals.roundTrip < hold*2/3
	}) {
		return b.changed, nil
	}
	// At start-up a bad member may simply have been the first to connect.
	if !slices.ContainsFunc(b.list, func(m *Member) bool { return !m.dial.HasWorked && m.dial.Err == nil }) {
		return nil, nil
	}
	if b.firstReady.IsZero() {
		return b.changed, nil
	}
	if left := b.firstReady.Add(minPatience).Sub(now); left > 0 {
		return b.changed, time.After(left)
	}
	return nil, nil
}
