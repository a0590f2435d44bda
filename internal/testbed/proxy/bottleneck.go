package proxy

import (
	"sync"
	"time"
)

type direction int

const (
	upstream direction = iota // to the server
	downstream
)

// packetSize is about what one Ethernet frame carries.
const packetSize = 1400

// A Bottleneck is one thin link that many connections share. They take turns a
// packet at a time, so one that has ended takes up no more of it.
type Bottleneck struct {
	bytesPerSecond int

	mu   sync.Mutex
	free [2]time.Time // by direction: when the packets booked so far have passed
}

// NewBottleneck returns a link that carries so many bytes a second in each
// direction. See [Proxy.Share].
func NewBottleneck(bytesPerSecond int) *Bottleneck {
	return &Bottleneck{bytesPerSecond: bytesPerSecond}
}

// reserve books a turn for the first n of size bytes, and says when they arrive.
func (b *Bottleneck) reserve(dir direction, size int) (n int, due time.Time) {
	// A fast link takes several packets at once, since timers are coarse.
	n = min(size, max(packetSize, b.bytesPerSecond/50))
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now(); now.After(b.free[dir]) {
		b.free[dir] = now
	}
	b.free[dir] = b.free[dir].Add(time.Duration(n) * time.Second / time.Duration(b.bytesPerSecond))
	return n, b.free[dir]
}
