package leases

import (
	"runtime"
	"sync"
	"testing"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// This test measures the whole process, so it runs alone.
func TestGrantsThatAreNeverKeptAliveDoNotPileUp(t *testing.T) {
	cluster.Long(t)
	const callers, each = 32, 320
	cli := subject.Start(t, cluster.Start(t, cluster.Config{}).ClientConfig())
	heapAfterGrants := func() int {
		var calls sync.WaitGroup
		for range callers {
			calls.Go(func() {
				for range each {
					if _, err := cli.Grant(t.Context(), 3600); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		calls.Wait()
		runtime.GC()
		runtime.GC() // which empties gRPC's pools of buffers
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heapAfterGrants()
	if grown := (heapAfterGrants() - before) / (callers * each); grown > 50 {
		t.Errorf("%d bytes were kept for each Grant", grown)
	}
	kit.CheckWorks(t, cli)
}
