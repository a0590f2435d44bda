package monitoring

import (
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, 6) }

func start(t *testing.T, cfg clientv3.Config, opts ...etcdx.Option) *clientv3.Client {
	t.Helper()
	cli, err := etcdx.New(cfg, opts...)
	kit.Check(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}
