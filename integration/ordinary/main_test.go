package ordinary

import (
	"flag"
	"sync"
	"testing"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

var full = flag.Bool("full", false, "run every cell of both tables")

func TestMain(m *testing.M) { kit.Main(m, 12) }

// long marks a table, which runs beside the others.
func long(t *testing.T) {
	t.Helper()
	if !*full {
		cluster.Long(t)
	}
	kit.SkipBehindProxy(t, "renews no lease with auth on")
	t.Parallel()
}

// machine is held by a table that runs the workload. Two at once would starve each other.
var machine sync.Mutex

func takeMachine(t *testing.T) {
	machine.Lock()
	t.Cleanup(machine.Unlock)
}
