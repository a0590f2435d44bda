package kit

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Starve runs the process on one thread, beside so many goroutines that spin, until stop
// is called. The harness's proxies starve with it. With no spinners it does nothing.
func Starve(spinners int) (stop func()) {
	if spinners == 0 {
		return func() {}
	}
	threads := runtime.GOMAXPROCS(1)
	var stopped atomic.Bool
	var spinning sync.WaitGroup
	for range spinners {
		spinning.Go(func() {
			for !stopped.Load() {
			}
		})
	}
	return func() {
		stopped.Store(true)
		spinning.Wait()
		runtime.GOMAXPROCS(threads)
	}
}
