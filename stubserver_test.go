package etcdx_test

import (
	"context"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
)

// ample is a limit that only a hung test reaches.
const ample = 20 * time.Second

// A stubHandler answers the nth call of a method, counted from 1.
type stubHandler func(method string, nth int, stream grpc.ServerStream) error

// A stubServer is a healthy member on loopback that leaves every call of etcd's
// API to one handler.
type stubServer struct {
	addr   string
	server *grpc.Server
	handle stubHandler

	mu    sync.Mutex
	calls map[string]int
}

// newStubServer panics on failure, since examples have no test to fail.
func newStubServer(handle stubHandler, opts ...grpc.ServerOption) *stubServer {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	s := &stubServer{addr: l.Addr().String(), handle: handle, calls: make(map[string]int)}
	s.server = grpc.NewServer(append(opts, grpc.UnknownServiceHandler(s.serve), grpc.WaitForHandlers(true))...)
	go func() { _ = s.server.Serve(l) }()
	return s
}

func startStubServer(t *testing.T, handle stubHandler, opts ...grpc.ServerOption) *stubServer {
	s := newStubServer(handle, opts...)
	t.Cleanup(s.stop)
	return s
}

func (s *stubServer) stop() { s.server.Stop() }

func (s *stubServer) serve(_ any, stream grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(stream)
	if len(metadata.ValueFromIncomingContext(stream.Context(), "etcdx-probe")) > 0 {
		return stream.SendMsg(&pb.StatusResponse{}) // which is empty, and so suits any method
	}
	s.mu.Lock()
	s.calls[method]++
	nth := s.calls[method]
	s.mu.Unlock()
	return s.handle(method, nth, stream)
}

func (s *stubServer) count(method string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[method]
}

func (s *stubServer) config() clientv3.Config {
	return clientv3.Config{Endpoints: []string{s.addr}, DialTimeout: ample, Logger: zap.NewNop()}
}

// answerEmpty suits any unary method, because every response starts with a header.
func answerEmpty(_ string, _ int, stream grpc.ServerStream) error {
	return stream.SendMsg(&pb.PutResponse{Header: &pb.ResponseHeader{Revision: 1}})
}

func failAlways(err error) stubHandler {
	return func(string, int, grpc.ServerStream) error { return err }
}

// failFirst fails the first n calls of each method.
func failFirst(n int, err error) stubHandler {
	return func(method string, nth int, stream grpc.ServerStream) error {
		if nth <= n {
			return err
		}
		return answerEmpty(method, nth, stream)
	}
}

var errStubRefused = &net.OpError{Op: "dial", Net: "tcp", Err: os.NewSyscallError("connect", syscall.ECONNREFUSED)}

// dialOnly sends every endpoint to dial, so that no name is looked up.
func dialOnly(dial func(ctx context.Context, addr string) (net.Conn, error), endpoints ...string) clientv3.Config {
	return clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}}
}

func refuseDial(context.Context, string) (net.Conn, error) { return nil, errStubRefused }

func (s *stubServer) dial(ctx context.Context, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", s.addr)
}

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

func contextFor(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func pollUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(ample); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// identical is ==, which programs use on clientv3's errors.
func identical(a, b error) bool {
	return a == b //nolint:errorlint // Identity is what is tested.
}
