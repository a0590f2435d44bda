package cluster

import (
	"os"
	"testing"
)

// Long skips a test that takes long, unless ETCDX_TEST_LONG is set, as it is in CI.
func Long(t testing.TB) {
	t.Helper()
	if os.Getenv("ETCDX_TEST_LONG") == "" {
		t.Skip("this test takes long: set ETCDX_TEST_LONG=1 to run it")
	}
}
