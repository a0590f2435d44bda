// Package etcdtest has a fake member of etcd, and the helpers that tests share.
// Only tests import it. It imports nothing of etcdx, so that any of them can.
package etcdtest

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"
)

// A Server is a member that passes every health probe, and leaves all other
// calls to one [Handler].
type Server struct {
	// Addr is the server's endpoint.
	Addr string

	listener net.Listener
	server   *grpc.Server
	handle   Handler
	probed   bool // the handler gets the probes

	mu     sync.Mutex
	calls  []Call
	counts map[string]int
}

// A Call is one that reached the handler.
type Call struct {
	Method string
	Tokens []string
}

// HandleProbes is an option that leaves the health probes to the handler too.
var HandleProbes grpc.ServerOption = grpc.EmptyServerOption{}

// New starts a server on loopback, for an example. It panics on failure, since
// an example has no test to fail.
func New(handle Handler, opts ...grpc.ServerOption) *Server {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	return serve(listener, handle, opts)
}

// Start runs a server on loopback until the test ends.
func Start(t testing.TB, handle Handler, opts ...grpc.ServerOption) *Server {
	s := New(handle, opts...)
	t.Cleanup(s.Stop)
	return s
}

// StartInMemory is like [Start], but only [Server.Dial] reaches the server. It
// works in a synctest bubble.
func StartInMemory(t testing.TB, handle Handler, opts ...grpc.ServerOption) *Server {
	s := serve(bufconn.Listen(1<<16), handle, opts)
	t.Cleanup(s.Stop)
	return s
}

func serve(listener net.Listener, handle Handler, opts []grpc.ServerOption) *Server {
	s := &Server{Addr: listener.Addr().String(), listener: listener, handle: handle, counts: make(map[string]int)}
	s.probed = slices.Contains(opts, HandleProbes)
	s.server = grpc.NewServer(append(opts, grpc.UnknownServiceHandler(s.answer), grpc.WaitForHandlers(true))...)
	go func() { _ = s.server.Serve(listener) }()
	return s
}

func (s *Server) answer(_ any, stream grpc.ServerStream) error {
	ctx := stream.Context()
	if IsProbe(ctx) && !s.probed {
		return stream.SendMsg(&pb.StatusResponse{}) // which is empty, and so suits any method
	}
	method, _ := grpc.MethodFromServerStream(stream)
	s.mu.Lock()
	s.calls = append(s.calls, Call{method, metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC)})
	s.counts[method]++
	nth := s.counts[method]
	s.mu.Unlock()
	return s.handle(method, nth, stream)
}

// IsProbe reports whether a handler's call is a health probe.
func IsProbe(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, "etcdx-probe")) > 0
}

// Stop closes the server's connections, and waits for its handlers.
func (s *Server) Stop() { s.server.Stop() }

// Dial connects to the server, whatever the address.
func (s *Server) Dial(ctx context.Context, _ string) (net.Conn, error) {
	if inMemory, ok := s.listener.(*bufconn.Listener); ok {
		return inMemory.DialContext(ctx)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", s.Addr)
}

// Config is for a quiet client of the server, with the given dial options.
func (s *Server) Config(opts ...grpc.DialOption) clientv3.Config {
	if _, inMemory := s.listener.(*bufconn.Listener); inMemory {
		opts = append(slices.Clip(opts), grpc.WithContextDialer(s.Dial))
	}
	return clientv3.Config{Endpoints: []string{s.Addr}, DialTimeout: Ample, DialOptions: opts, Logger: zap.NewNop()}
}

// Count returns how often the handler has been called for a method.
func (s *Server) Count(method string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[method]
}

// Take returns the calls since the last Take.
func (s *Server) Take() []Call {
	s.mu.Lock()
	defer s.mu.Unlock()
	calls := s.calls
	s.calls = nil
	return calls
}
