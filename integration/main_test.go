package integration

import (
	"flag"
	"log"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

func TestMain(m *testing.M) {
	cluster.Main()

	// These tests mostly wait, so more can run at once than there are cores.
	// The command line is parsed later, and overrides this.
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	goleak.VerifyTestMain(m)
}
