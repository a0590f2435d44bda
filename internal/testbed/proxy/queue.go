package proxy

import (
	"context"
	"sync"
	"time"
)

// A chunk is the result of one read, and when to pass it on.
type chunk struct {
	data []byte
	err  error
	due  time.Time
}

// A queue carries chunks to one consumer. It has no bound of its own: gRPC and
// raft both limit what they have in flight.
type queue struct {
	pushed chan struct{}

	mu     sync.Mutex
	chunks []chunk
}

func newQueue() *queue { return &queue{pushed: make(chan struct{}, 1)} }

func (q *queue) push(c chunk) {
	q.mu.Lock()
	q.chunks = append(q.chunks, c)
	q.mu.Unlock()
	select {
	case q.pushed <- struct{}{}:
	default:
	}
}

// pop waits for the oldest chunk. It reports false if ctx ends first.
func (q *queue) pop(ctx context.Context) (chunk, bool) {
	for {
		q.mu.Lock()
		if len(q.chunks) > 0 {
			c := q.chunks[0]
			q.chunks[0] = chunk{}
			q.chunks = q.chunks[1:]
			q.mu.Unlock()
			return c, true
		}
		q.mu.Unlock()

		select {
		case <-q.pushed:
		case <-ctx.Done():
			return chunk{}, false
		}
	}
}
