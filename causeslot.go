package etcdx

import (
	"context"
	"sync/atomic"
)

// A causeSlot carries an error back up through an interface that has no room
// for one, and through whatever the program has wrapped around that.
type causeSlot struct{ err atomic.Pointer[error] }

type causeSlotKey struct{}

func withCauseSlot(ctx context.Context) (context.Context, *causeSlot) {
	slot := new(causeSlot)
	return context.WithValue(ctx, causeSlotKey{}, slot), slot
}

// causeSlotOf returns the slot in ctx, or nil, which is safe to set.
func causeSlotOf(ctx context.Context) *causeSlot {
	slot, _ := ctx.Value(causeSlotKey{}).(*causeSlot)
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
