package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// A briefTest ends with one turn of a benchmark.
type briefTest struct {
	testing.TB
	end func()
}

// Cleanup is called once for a cluster.
func (t *briefTest) Cleanup(f func()) { t.end = f }

// BenchmarkStartCluster times etcdxtest.NewCluster, a client and its first write. Raft
// draws the wait for the first election at random, so the slowest start is reported too.
func BenchmarkStartCluster(b *testing.B) {
	start := func(b *testing.B, size int) time.Duration {
		t, began := &briefTest{TB: b}, time.Now()
		c := etcdxtest.NewCluster(t, size)
		defer t.end()
		kit.Check(b, kit.ErrOf(c.Client().Put(kit.Bounded(b), "key", "value")))
		return time.Since(began)
	}
	start(b, 1) // which may have to build etcd
	for _, size := range []int{1, 3} {
		b.Run(fmt.Sprintf("members=%d", size), func(b *testing.B) {
			var total, slowest time.Duration
			for b.Loop() {
				took := start(b, size)
				total, slowest = total+took, max(slowest, took)
			}
			b.ReportMetric(float64(total)/float64(b.N), "ns/op")
			b.ReportMetric(float64(slowest), "slowest-ns")
		})
	}
}
