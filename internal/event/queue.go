package event

import (
	"fmt"
	"sync"
)

// queueSize bounds the deliveries that wait for a reader.
const queueSize = 1024

// A Queue delivers events to one reader, one at a time and in order. It has a goroutine
// only while some are waiting. The zero value is ready for use.
type Queue struct {
	mu      sync.Mutex
	waiting []delivery // oldest first; only a gap is added beyond queueSize
	running bool       // set while the goroutine exists, so always if waiting is not empty
}

// A delivery hands over events with deliver. If dropped is above zero it is a gap, and
// calls tellGap instead.
type delivery struct {
	deliver func()
	tellGap func(error)
	dropped int
}

// Push queues deliver, which hands over n events. It never blocks. A full queue drops
// them, and calls tellGap in their place: once, for all that it drops in a row.
func (q *Queue) Push(n int, deliver func(), tellGap func(error)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch last := len(q.waiting) - 1; {
	case len(q.waiting) < queueSize:
		q.waiting = append(q.waiting, delivery{deliver: deliver})
	case q.waiting[last].dropped > 0:
		q.waiting[last].dropped += n
	default:
		q.waiting = append(q.waiting, delivery{tellGap: tellGap, dropped: n})
	}
	if !q.running {
		q.running = true
		go q.run()
	}
}

func (q *Queue) run() {
	for d, ok := q.pop(); ok; d, ok = q.pop() {
		if d.dropped > 0 {
			d.tellGap(fmt.Errorf("etcdx: %d events were dropped, because their reader fell behind", d.dropped))
		} else {
			d.deliver()
		}
	}
}

func (q *Queue) pop() (delivery, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		q.waiting, q.running = nil, false
		return delivery{}, false
	}
	d := q.waiting[0]
	q.waiting = q.waiting[1:]
	return d, true
}
