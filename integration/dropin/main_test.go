package dropin

import (
	"flag"
	"log"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

func TestMain(m *testing.M) {
	cluster.Main()
	stubNameLookUps()

	// These tests mostly wait, so more can run at once than there are cores.
	// The command line is parsed later, and overrides this.
	if err := flag.Set("test.parallel", "12"); err != nil {
		log.Fatal(err)
	}
	goleak.VerifyTestMain(suite{m})
}

// suite closes the shared clusters before the check for leaks.
type suite struct{ *testing.M }

func (s suite) Run() int {
	defer single.close()
	defer secured.close()
	defer trio.close()
	return s.M.Run()
}
