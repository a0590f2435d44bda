package etcdx_test

import (
	"context"
	"net"
	"os"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
)

var errStubRefused = &net.OpError{Op: "dial", Net: "tcp", Err: os.NewSyscallError("connect", syscall.ECONNREFUSED)}

// dialOnly sends every endpoint to dial, so that no name is looked up.
func dialOnly(dial func(ctx context.Context, addr string) (net.Conn, error), endpoints ...string) clientv3.Config {
	return clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}}
}

func refuseDial(context.Context, string) (net.Conn, error) { return nil, errStubRefused }

func mustNew(t *testing.T, cfg clientv3.Config, opts ...etcdx.Option) *clientv3.Client {
	t.Helper()
	cli, err := etcdx.New(cfg, opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func mustFailNew(t *testing.T, cfg clientv3.Config, opts ...etcdx.Option) error {
	t.Helper()
	cli, err := etcdx.New(cfg, opts...)
	if err == nil {
		_ = cli.Close()
		t.Fatal("New succeeded")
	}
	return err
}

// identical is ==, which programs use on clientv3's errors.
func identical(a, b error) bool {
	return a == b //nolint:errorlint // Identity is what is tested.
}
