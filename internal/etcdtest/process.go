package etcdtest

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

const aloneVariable = "ETCDX_TEST_ALONE"

// Alone is for a test that needs a process to itself, as one that sets
// HTTPS_PROXY does: Go reads that only once. It runs t again in a new process, and
// reports whether this is that one. There, every name look-up fails without a query.
func Alone(t *testing.T) bool {
	t.Helper()
	if os.Getenv(aloneVariable) == t.Name() {
		net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			return nil, errors.New("this test has no DNS")
		}}
		return true
	}
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout=1m", "-test.run="+only)
	cmd.Env = append(os.Environ(), aloneVariable+"="+t.Name())
	out, err := cmd.CombinedOutput()
	if err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Errorf("in a process of its own: %v\n%s", err, out)
	}
	return false
}

// UseProxy sets HTTPS_PROXY, for all hosts. It needs a test that is [Alone].
func UseProxy(t *testing.T, url string) {
	t.Setenv("HTTPS_PROXY", url)
	t.Setenv("NO_PROXY", "")
	t.Setenv("no_proxy", "")
}
