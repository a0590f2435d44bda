package compat_test

import (
	"context"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// These tests are about plain clientv3. If one fails after an upgrade, clientv3 has
// changed something that etcdx relies on.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func withPassword(cfg clientv3.Config) clientv3.Config {
	cfg.Username, cfg.Password = "app", "secret"
	return cfg
}

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cli, err := clientv3.New(cfg)
	etcdtest.Check(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

// beforeCall returns an interceptor that shows each call to see.
func beforeCall(see func(ctx context.Context, method string, cc *grpc.ClientConn)) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		see(ctx, method, cc)
		return invoker(ctx, method, req, reply, cc, opts...)
	}
}

func openStream(t *testing.T, cli *clientv3.Client) {
	t.Helper()
	stream, err := pb.NewWatchClient(cli.ActiveConnection()).Watch(t.Context())
	etcdtest.Check(t, err)
	_, err = stream.Recv()
	etcdtest.Check(t, err)
}
