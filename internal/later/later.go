// Package later has a mutex that can put work off until it is unlocked.
package later

import "sync"

// Mutex lets code that holds the lock decide on something that must not run
// under it, such as writing to the user's logger.
type Mutex struct {
	mu    sync.Mutex
	queue []func()
}

// Lock locks m.
func (m *Mutex) Lock() { m.mu.Lock() }

// Defer has the next Unlock run f. The caller must hold m.
func (m *Mutex) Defer(f func()) { m.queue = append(m.queue, f) }

// Unlock unlocks m, and then runs what was deferred, in order.
func (m *Mutex) Unlock() {
	queue := m.queue
	m.queue = nil
	m.mu.Unlock()
	for _, f := range queue {
		f()
	}
}
