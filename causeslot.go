package etcdx

import (
	"context"
	"sync/atomic"
)

// A causeSlot carries an error back up through an interface that has no room
// for one, and through whatever the program has wrapped around that.
type causeSlot struct {
	err atomic.Pointer[error]
	// claimed is set once the slot has reached the code that will fill it.
	claimed atomic.Bool
}

type causeSlotKey struct{}

func withCauseSlot(ctx context.Context) (context.Context, *causeSlot) {
	slot := new(causeSlot)
	return context.WithValue(ctx, causeSlotKey{}, slot), slot
}

// claimCauseSlot returns the slot in ctx, or nil, which is safe to set.
func claimCauseSlot(ctx context.Context) *causeSlot {
	slot, _ := ctx.Value(causeSlotKey{}).(*causeSlot)
	if slot != nil {
		slot.claimed.Store(true)
	}
	return slot
}

func (s *causeSlot) set(err error) {
	if s != nil {
		s.err.Store(&err)
	}
}

func (s *causeSlot) get() error {
	if err := s.err.Load(); err != nil {
		return *err
	}
	return nil
}
