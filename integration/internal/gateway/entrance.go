package gateway

import (
	"net"

	"google.golang.org/grpc"
)

// An Entrance is a further address of a gateway, with server options of its own. It lets
// each of many clients meet its own trouble, over the gateway's few connections.
type Entrance struct {
	listener net.Listener
	server   *grpc.Server
	served   chan struct{}
}

// NewEntrance starts an entrance, which must be closed before the gateway. A stream
// interceptor among opts sees unary calls too.
func (g *Gateway) NewEntrance(opts ...grpc.ServerOption) (*Entrance, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	opts = append([]grpc.ServerOption{grpc.UnknownServiceHandler(g.handle), grpc.WaitForHandlers(true)}, opts...)
	e := &Entrance{listener: listener, server: grpc.NewServer(opts...), served: make(chan struct{})}
	go func() {
		defer close(e.served)
		_ = e.server.Serve(listener)
	}()
	return e, nil
}

// Addr returns the host:port to dial.
func (e *Entrance) Addr() string { return e.listener.Addr().String() }

// Close breaks the entrance's connections, and waits for its calls to end.
func (e *Entrance) Close() {
	e.server.Stop()
	<-e.served
}
