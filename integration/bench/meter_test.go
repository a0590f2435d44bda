package bench

import (
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// clientCPU returns the user and system time of this process, without its children.
func clientCPU(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func serverCPU(b *testing.B, c *cluster.Fixture) (sum time.Duration) {
	for _, m := range c.Members {
		sum += memberCPU(b, m)
	}
	return sum
}

func memberCPU(b *testing.B, m *cluster.Member) time.Duration {
	used, err := m.CPUTime()
	if err != nil {
		b.Fatal(err)
	}
	return used
}

// liveMemory returns the bytes of heap and stacks that survive collection.
func liveMemory() float64 {
	// Pools take two collections to empty, and each one halves a stack at most.
	for range 3 {
		runtime.GC()
	}
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc + stats.StackInuse)
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

// A meter counts this process's CPU time and allocations from its start.
type meter struct {
	b      *testing.B
	allocs uint64
	cpu    time.Duration
	start  time.Time
}

func startMeter(b *testing.B) meter { return meter{b, allocations(), clientCPU(b), time.Now()} }

// reportPerOp counts allocations itself, because the testing package drops
// the fraction.
func (m meter) reportPerOp() {
	n := float64(m.b.N)
	m.b.ReportMetric(float64(clientCPU(m.b)-m.cpu)/n, "cpu-ns/op")
	m.b.ReportMetric(float64(allocations()-m.allocs)/n, "mallocs/op")
}

// reportLoad reports CPU time per second, for work that a timer paces. The time
// that such an op takes says nothing, and is left out.
func (m meter) reportLoad() {
	m.b.ReportMetric(float64(clientCPU(m.b)-m.cpu)/time.Since(m.start).Seconds(), "cpu-ns/s")
	m.b.ReportMetric(0, "ns/op")
}
