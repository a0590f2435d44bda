package etcdx

import (
	"cmp"
	"slices"
	"time"
)

// calendarStep is the calendar's precision.
const calendarStep = 100 * time.Millisecond

// A calendar has each lease in the slot of the next time at which it needs
// attention. Moving a lease takes no scan, and keeps it in line with its
// neighbours, which makes it much cheaper than in a heap.
type calendar struct {
	origin time.Time
	slots  []*calendarSlot // in order of time; none is empty
}

type calendarSlot struct {
	at          time.Duration // since the origin
	first, last *lease
}

// calendarEntry is a lease's place in the calendar.
type calendarEntry struct {
	slot       *calendarSlot
	prev, next *lease
}

// before puts l in the last slot that is not after t.
func (c *calendar) before(l *lease, t time.Time) {
	c.put(l, t.Sub(c.origin).Truncate(calendarStep))
}

// after puts l at the first multiple of step that is after t.
func (c *calendar) after(l *lease, t time.Time, step time.Duration) {
	c.put(l, t.Sub(c.origin).Truncate(step)+step)
}

func (c *calendar) put(l *lease, at time.Duration) {
	c.remove(l)
	i, found := c.find(at)
	if !found {
		c.slots = slices.Insert(c.slots, i, &calendarSlot{at: at})
	}
	slot := c.slots[i]
	l.calendarEntry = calendarEntry{slot: slot, prev: slot.last}
	if slot.last == nil {
		slot.first = l
	} else {
		slot.last.next = l
	}
	slot.last = l
}

func (c *calendar) remove(l *lease) {
	slot := l.slot
	if slot == nil {
		return
	}
	if l.prev == nil {
		slot.first = l.next
	} else {
		l.prev.next = l.next
	}
	if l.next == nil {
		slot.last = l.prev
	} else {
		l.next.prev = l.prev
	}
	l.calendarEntry = calendarEntry{}
	if slot.first == nil {
		i, _ := c.find(slot.at)
		c.slots = slices.Delete(c.slots, i, i+1)
	}
}

func (c *calendar) find(at time.Duration) (int, bool) {
	return slices.BinarySearchFunc(c.slots, at, func(s *calendarSlot, at time.Duration) int { return cmp.Compare(s.at, at) })
}

// first returns the lease that is next and its time, or nil and zero.
func (c *calendar) first() (*lease, time.Time) {
	if len(c.slots) == 0 {
		return nil, time.Time{}
	}
	return c.slots[0].first, c.origin.Add(c.slots[0].at)
}

// all yields the leases in order of time.
func (c *calendar) all(yield func(*lease) bool) {
	for _, slot := range c.slots {
		for l := slot.first; l != nil; l = l.next {
			if !yield(l) {
				return
			}
		}
	}
}
