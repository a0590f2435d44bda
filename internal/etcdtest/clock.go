package etcdtest

import (
	"runtime"
	"testing"
	"testing/synctest"
)

// OnFakeClock is synctest.Test on one thread, so t must not be parallel. In Go 1.26 all
// timers of a bubble share one context of the race detector, which crashes the process
// if two of them fire on different threads at once.
func OnFakeClock(t *testing.T, f func(*testing.T)) {
	t.Helper()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	synctest.Test(t, f)
}
