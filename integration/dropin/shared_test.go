package dropin

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

const (
	// ample is a limit that only a hung test reaches.
	ample = 20 * time.Second
	// brief is a deadline that is meant to pass, but only after an attempt to
	// connect has had its outcome on a crowded machine.
	brief = 2 * time.Second
)

// Tests that break nothing share these clusters, each under its own keys.
var (
	single  = sharedCluster{}
	secured = sharedCluster{cfg: cluster.Config{ClientCertAuth: true, Auth: true}}
	trio    = sharedCluster{cfg: cluster.Config{Size: 3}}
)

type sharedCluster struct {
	cfg  cluster.Config
	once sync.Once
	c    *cluster.Cluster
	err  error
}

func (s *sharedCluster) get(t *testing.T) *cluster.Cluster {
	t.Helper()
	s.once.Do(func() { s.c, s.err = cluster.New(s.cfg) })
	check(t, s.err)
	return s.c
}

func (s *sharedCluster) close() {
	if s.c != nil {
		s.c.Close()
	}
}

var lastName atomic.Int32

// unique returns a name for a key or a user that no other run of any test has.
func unique() string { return fmt.Sprintf("n%d-", lastName.Add(1)) }

// confinedUser returns the login of a new user who may touch only keys under
// the user's own name.
func confinedUser(t *testing.T, c *cluster.Cluster) clientv3.Config {
	t.Helper()
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = unique(), "password"
	check(t, c.AddUser(cfg.Username, cfg.Password, cfg.Username, cluster.ReadWrite))
	return cfg
}

// memberConfig leads to the members themselves, past any grpc-proxy.
func memberConfig(c *cluster.Cluster) clientv3.Config {
	cfg := c.ClientConfig()
	cfg.Endpoints = nil
	for _, m := range c.Members {
		cfg.Endpoints = append(cfg.Endpoints, m.Endpoint())
	}
	return cfg
}

func hostPort(url string) string {
	_, addr, _ := strings.Cut(url, "://")
	return addr
}

// dialerTo ignores the address that it is given.
func dialerTo(url string) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", hostPort(url))
	}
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

// identical is ==, which programs use on clientv3's errors.
func identical(a, b error) bool {
	return a == b //nolint:errorlint // Identity is what is tested.
}

func receive[T any](t *testing.T, ch <-chan T) T {
	t.Helper()
	select {
	case v, ok := <-ch:
		if !ok {
			t.Fatal("the channel is closed")
		}
		return v
	case <-time.After(ample):
		t.Fatal("nothing came")
		panic("unreachable")
	}
}

func checkValue(t *testing.T, kv clientv3.KV, key, want string) {
	t.Helper()
	resp, err := kv.Get(within(t, ample), key)
	check(t, err)
	if len(resp.Kvs) != 1 || string(resp.Kvs[0].Value) != want {
		t.Errorf("%s is %v, want %q", key, resp.Kvs, want)
	}
}

// checkWorks uses a unary call and both kinds of stream.
func checkWorks(t *testing.T, cli *clientv3.Client) {
	t.Helper()
	ctx, key := within(t, ample), unique()
	lease, err := cli.Grant(ctx, 60)
	check(t, err)
	check(t, errOf(cli.KeepAliveOnce(ctx, lease.ID)))
	put, err := cli.Put(ctx, key, "v", clientv3.WithLease(lease.ID))
	check(t, err)
	if resp := receive(t, cli.Watch(ctx, key, clientv3.WithRev(put.Header.Revision))); len(resp.Events) != 1 {
		t.Errorf("the watch gave %v, %v", resp.Events, resp.Err())
	}
}
