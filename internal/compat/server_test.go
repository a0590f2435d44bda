package compat_test

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"
)

// These tests are about plain clientv3. If one fails after an upgrade, clientv3 has
// changed something that etcdx relies on.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A server runs in memory, and records the calls that it gets.
type server struct {
	listener *bufconn.Listener

	mu    sync.Mutex
	calls []call
}

type call struct {
	method string
	tokens []string
}

type handler func(method string, stream grpc.ServerStream) error

// succeed suits any unary method. As a login, it gives an empty token.
func succeed(_ string, stream grpc.ServerStream) error { return stream.SendMsg(&pb.PutResponse{}) }

func serve(t *testing.T, handle handler) *server {
	s := &server{listener: bufconn.Listen(1 << 16)}
	g := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		s.mu.Lock()
		s.calls = append(s.calls, call{method, metadata.ValueFromIncomingContext(stream.Context(), rpctypes.TokenFieldNameGRPC)})
		s.mu.Unlock()
		return handle(method, stream)
	}))
	go func() { _ = g.Serve(s.listener) }()
	t.Cleanup(g.Stop)
	return s
}

// take returns the calls since the last take.
func (s *server) take() []call {
	s.mu.Lock()
	defer s.mu.Unlock()
	calls := s.calls
	s.calls = nil
	return calls
}

func (s *server) config(opts ...grpc.DialOption) clientv3.Config {
	dial := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return s.listener.DialContext(ctx) })
	return clientv3.Config{Endpoints: []string{"member"}, Logger: zap.NewNop(), DialOptions: append(slices.Clip(opts), dial)}
}

func withPassword(cfg clientv3.Config) clientv3.Config {
	cfg.Username, cfg.Password = "app", "secret"
	return cfg
}

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cli, err := clientv3.New(cfg)
	check(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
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
	check(t, err)
	_, err = stream.Recv()
	check(t, err)
}
