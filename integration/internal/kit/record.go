package kit

import (
	"fmt"
	"slices"
	"sync"
	"testing"
)

// A Record collects values from any goroutine. The zero value is empty.
type Record[T any] struct {
	mu     sync.Mutex
	values []T
}

// Add appends v.
func (r *Record[T]) Add(v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.values = append(r.values, v)
}

// All returns the values so far, in order.
func (r *Record[T]) All() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.values)
}

// Await returns the first value that matches, once there is one.
func (r *Record[T]) Await(t testing.TB, what string, match func(T) bool) (found T) {
	t.Helper()
	Eventually(t, func() error {
		all := r.All()
		i := slices.IndexFunc(all, match)
		if i < 0 {
			return fmt.Errorf("no %s in %v", what, all)
		}
		found = all[i]
		return nil
	})
	return found
}
