package soak

import (
	"fmt"
	"runtime"
	"runtime/pprof"
	"strings"
	"testing"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// heapSlack allows for what a process keeps once it has been busy: goroutine
// descriptors, codec tables, the proxies' buffers and the test's log.
const heapSlack = 2 << 20

type footprint struct {
	goroutines int
	heap       uint64
}

func measureFootprint() footprint {
	var f footprint
	for stack := range strings.SplitSeq(goroutineDump(), "\n\n") {
		// The members' own connections come and go in the proxies, and a subtest
		// has a goroutine.
		if !strings.Contains(stack, "internal/testbed/proxy.") && !strings.Contains(stack, "testing.tRunner") {
			f.goroutines++
		}
	}
	runtime.GC()
	runtime.GC() // a sync.Pool takes two to empty
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	f.heap = stats.HeapAlloc
	return f
}

func (f footprint) String() string {
	return fmt.Sprintf("%d goroutines and %d KiB", f.goroutines, f.heap>>10)
}

// awaitReturn fails the test unless the process shrinks back to f.
func (f footprint) awaitReturn(t *testing.T, when string) {
	t.Helper()
	var now footprint
	err := cluster.Wait(patience, func() error {
		if now = measureFootprint(); now.goroutines > f.goroutines || now.heap > f.heap+heapSlack {
			return fmt.Errorf("%v, up from %v", now, f)
		}
		return nil
	})
	if err != nil {
		t.Fatalf("%s: %v\n%s", when, err, goroutineDump())
	}
	t.Logf("%s: %v before, %v after", when, f, now)
}

func goroutineDump() string {
	var dump strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&dump, 2) // a Builder does not fail
	return dump.String()
}
