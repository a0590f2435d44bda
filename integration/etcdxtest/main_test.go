package etcdxtest_test

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, 8) }

// clientOf returns a plain client of one member.
func clientOf(t *testing.T, c *etcdxtest.Cluster, m *etcdxtest.Member) *clientv3.Client {
	cfg := c.Config()
	cfg.Endpoints = []string{m.Endpoint()}
	return kit.Clientv3.Start(t, cfg)
}

// An innerTest is a test whose failure and whose end the real one can look at.
type innerTest struct {
	testing.TB
	failure  string // empty unless it has failed
	log      strings.Builder
	cleanups []func()
}

// runInner returns once body and its cleanups have ended.
func runInner(t *testing.T, body func(testing.TB)) *innerTest {
	inner := &innerTest{TB: t}
	var running sync.WaitGroup
	running.Go(func() { body(inner) })
	running.Wait()
	for _, f := range slices.Backward(inner.cleanups) {
		f()
	}
	return inner
}

func (t *innerTest) Cleanup(f func())                { t.cleanups = append(t.cleanups, f) }
func (t *innerTest) Failed() bool                    { return t.failure != "" }
func (t *innerTest) Logf(format string, args ...any) { fmt.Fprintf(&t.log, format, args...) }

func (t *innerTest) Fatalf(format string, args ...any) {
	t.failure = fmt.Sprintf(format, args...)
	runtime.Goexit()
}
