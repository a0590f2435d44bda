package lease

import (
	"container/heap"
	"time"
)

// timerStep is the timer queue's precision. Rounding to it makes batches.
const timerStep = 100 * time.Millisecond

// A timerQueue orders leases by the next time at which each needs attention.
type timerQueue struct {
	origin time.Time
	heap   leaseHeap
}

// timerEntry is a lease's place in the timer queue.
type timerEntry struct {
	at    time.Duration // since the queue's origin
	index int32         // in the heap, counted from 1; zero if not queued
}

// before returns the last step that is not after t.
func (q *timerQueue) before(t time.Time) time.Duration {
	return t.Sub(q.origin).Truncate(timerStep)
}

// after returns the first multiple of step that is after t.
func (q *timerQueue) after(t time.Time, step time.Duration) time.Duration {
	return t.Sub(q.origin).Truncate(step) + step
}

func (q *timerQueue) set(l *lease, at time.Duration) {
	if l.index != 0 && l.at == at {
		return
	}
	if l.at = at; l.index == 0 {
		heap.Push(&q.heap, l)
	} else {
		heap.Fix(&q.heap, int(l.index)-1)
	}
}

func (q *timerQueue) remove(l *lease) {
	if l.index != 0 {
		heap.Remove(&q.heap, int(l.index)-1)
	}
}

// first returns the lease that is next and its time, or nil and zero.
func (q *timerQueue) first() (*lease, time.Time) {
	if len(q.heap) == 0 {
		return nil, time.Time{}
	}
	return q.heap[0], q.origin.Add(q.heap[0].at)
}

type leaseHeap []*lease

func (h leaseHeap) Len() int           { return len(h) }
func (h leaseHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h leaseHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = int32(i+1), int32(j+1)
}

func (h *leaseHeap) Push(x any) {
	l := x.(*lease)
	*h = append(*h, l)
	l.index = int32(len(*h))
}

func (h *leaseHeap) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	(*h)[last], *h, l.index = nil, (*h)[:last], 0
	return l
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// earliest returns the earlier time, where zero means never.
func earliest(a, b time.Time) time.Time {
	if b.IsZero() || !a.IsZero() && a.Before(b) {
		return a
	}
	return b
}
