package event

import (
	"fmt"
	"sync"
)

// queueSize bounds the events that wait for an observer.
const queueSize = 1024

// A Queue hands events to the log or an observer, one at a time and in order. It has a
// goroutine only while events are waiting.
type Queue struct {
	observer func(Event)

	mu      sync.Mutex
	waiting []Event
	dropped int // since the last in waiting
	running bool
}

// NewQueue returns a Queue for observer.
func NewQueue(observer func(Event)) *Queue { return &Queue{observer: observer} }

// Push never blocks. If the queue is full it drops e, and the observer gets an
// EventsDropped where the gap is. Leases that were lost together take one place,
// so that an observer that keeps up hears of each, however many there are.
func (q *Queue) Push(e Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) >= queueSize {
		q.dropped += max(len(e.Leases), 1)
		return
	}
	q.markGap()
	q.waiting = append(q.waiting, e)
	if !q.running {
		q.running = true
		go q.run()
	}
}

func (q *Queue) markGap() {
	if q.dropped > 0 {
		err := fmt.Errorf("etcdx: %d events were dropped, because their reader fell behind", q.dropped)
		q.waiting, q.dropped = append(q.waiting, Event{Kind: EventsDropped, Err: err}), 0
	}
}

func (q *Queue) run() {
	for e, ok := q.pop(); ok; e, ok = q.pop() {
		q.observer(e)
	}
}

func (q *Queue) pop() (Event, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		q.markGap()
	}
	if len(q.waiting) == 0 {
		q.waiting, q.running = nil, false
		return Event{}, false
	}
	e := q.waiting[0]
	q.waiting = q.waiting[1:]
	return e, true
}
