// Package subject builds the client under test.
//
// That is etcdx, unless ETCDX_TEST_PLAIN is set. Then it is plain clientv3, and
// each test of a fault that etcdx mends should fail.
package subject

import (
	"os"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

// New is etcdx.New or clientv3.New.
func New(cfg clientv3.Config, opts ...etcdx.Option) (*clientv3.Client, error) {
	if os.Getenv("ETCDX_TEST_PLAIN") != "" {
		return clientv3.New(cfg)
	}
	return etcdx.New(cfg, opts...)
}

// Start returns a client from New that closes when the test ends.
func Start(t testing.TB, cfg clientv3.Config, opts ...etcdx.Option) *clientv3.Client {
	t.Helper()
	cli, err := New(cfg, opts...)
	if err != nil {
		t.Fatalf("creating the client: %v", err)
	}
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}
