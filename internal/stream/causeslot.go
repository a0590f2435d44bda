package stream

import (
	"context"
	"sync/atomic"
)

// A CauseSlot carries an error back up through an interface that has no room
// for one, and through whatever the program has wrapped around that.
type CauseSlot struct {
	err     atomic.Pointer[error]
	claimed atomic.Bool
}

type causeSlotKey struct{}

// WithCauseSlot returns a context that holds a new slot.
func WithCauseSlot(ctx context.Context) (context.Context, *CauseSlot) {
	slot := new(CauseSlot)
	return context.WithValue(ctx, causeSlotKey{}, slot), slot
}

// ClaimCauseSlot returns the slot in ctx, or nil, which is safe to set.
func ClaimCauseSlot(ctx context.Context) *CauseSlot {
	slot, _ := ctx.Value(causeSlotKey{}).(*CauseSlot)
	if slot != nil {
		slot.claimed.Store(true)
	}
	return slot
}

// Claimed reports whether s has reached the code that will fill it.
func (s *CauseSlot) Claimed() bool { return s.claimed.Load() }

// Set stores err.
func (s *CauseSlot) Set(err error) {
	if s != nil {
		s.err.Store(&err)
	}
}

// Get returns what was stored, or nil.
func (s *CauseSlot) Get() error {
	if err := s.err.Load(); err != nil {
		return *err
	}
	return nil
}
