package monitoring

import (
	"context"
	"flag"
	"fmt"
	"log"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

const (
	// ample is a limit that only a hung test reaches.
	ample = 30 * time.Second
	// brief is a deadline that is meant to pass, but only after an attempt has had
	// its outcome on a crowded machine.
	brief = 2 * time.Second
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

// direct has cfg lead to the members themselves, past any grpc-proxy.
func direct(c *cluster.Fixture, cfg clientv3.Config) clientv3.Config {
	cfg.Endpoints = nil
	for _, m := range c.Members {
		cfg.Endpoints = append(cfg.Endpoints, m.Endpoint())
	}
	return cfg
}

func start(t *testing.T, cfg clientv3.Config, opts ...etcdx.Option) *clientv3.Client {
	t.Helper()
	cli, err := etcdx.New(cfg, opts...)
	check(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func startClientv3(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cli, err := clientv3.New(cfg)
	check(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

var check = etcdtest.Check

func errOf[T any](_ T, err error) error { return err }

// awaitStates keeps cli in use until its members are in these states.
func awaitStates(t *testing.T, cli *clientv3.Client, want ...etcdx.MemberState) {
	t.Helper()
	cluster.Eventually(t, ample, func() error {
		_ = etcdx.CheckQuorum(within(t, 300*time.Millisecond), cli)
		got := etcdx.Members(cli)
		if !slices.EqualFunc(got, want, func(m etcdx.Member, s etcdx.MemberState) bool { return m.State == s }) {
			return fmt.Errorf("the members are %v, want %v", got, want)
		}
		return nil
	})
}

// A record collects values from any goroutine.
type record[T any] struct {
	mu     sync.Mutex
	values []T
}

func (r *record[T]) add(v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.values = append(r.values, v)
}

func (r *record[T]) all() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.values)
}

// await returns the first value that matches.
func (r *record[T]) await(t *testing.T, what string, match func(T) bool) (found T) {
	t.Helper()
	cluster.Eventually(t, ample, func() error {
		all := r.all()
		i := slices.IndexFunc(all, match)
		if i < 0 {
			return fmt.Errorf("no %s in %v", what, all)
		}
		found = all[i]
		return nil
	})
	return found
}
