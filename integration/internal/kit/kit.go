// Package kit holds the helpers that the integration tests share: how a test
// binary starts, how a test waits, and how it runs with either client.
package kit

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

const (
	// Patience is a limit that only a hung test reaches. Speed is measured elsewhere.
	Patience = 25 * time.Second
	// Brief is a deadline that is meant to pass, but only after an attempt has had
	// its outcome on a crowded machine.
	Brief = 2 * time.Second
)

// Main is the whole of a TestMain. It runs so many tests at once, unless the command
// line says otherwise: they mostly wait, so that can be more than there are cores.
// No name is looked up outside the process, and no goroutine may be left at the end.
func Main(m goleak.TestingM, parallel int) {
	stubNameLookUps()
	if err := flag.Set("test.parallel", strconv.Itoa(parallel)); err != nil {
		log.Fatal(err)
	}
	goleak.VerifyTestMain(thenCloseShared{m})
}

// These are shared with the root module's tests.
var (
	// Check ends the test if there is an error.
	Check = etcdtest.Check
	// Within returns a context that ends after a duration, or with the test.
	Within = etcdtest.Context
)

// ErrOf drops a call's result.
func ErrOf[T any](_ T, err error) error { return err }

// Bounded returns a context for a call that should not time out.
func Bounded(t testing.TB) context.Context { return Within(t, Patience) }

// Eventually polls condition until it returns nil, and ends the test with the last
// error if it never does.
func Eventually(t testing.TB, condition func() error) {
	t.Helper()
	cluster.Eventually(t, Patience, condition)
}

// Next receives from ch, and ends the test if ch stays open and silent.
func Next[T any](t testing.TB, ch <-chan T) (v T, open bool) {
	t.Helper()
	select {
	case v, open = <-ch:
	case <-time.After(Patience):
		t.Fatal("the channel stayed silent")
	}
	return v, open
}

// Receive is Next for a channel that must not close.
func Receive[T any](t testing.TB, ch <-chan T) T {
	t.Helper()
	v, open := Next(t, ch)
	if !open {
		t.Fatal("the channel is closed")
	}
	return v
}

var lastName atomic.Int32

// Unique returns a name for a key or a user that no other run of any test has.
func Unique() string { return fmt.Sprintf("n%d-", lastName.Add(1)) }

// HostPort returns an endpoint without its scheme.
func HostPort(url string) string {
	_, addr, _ := strings.Cut(url, "://")
	return addr
}
