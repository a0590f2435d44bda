// Package gateway is a loopback gRPC gateway. Like a service mesh, it routes each
// call on its own, so a connection to it says nothing of which member will answer.
package gateway

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// scheme has gRPC dial a target as it is written.
const scheme = "passthrough:///"

// Rules say which calls a gateway refuses or pins. The zero value passes all.
type Rules struct {
	// Forbid lists full method names, which are refused as PermissionDenied.
	Forbid []string
	// RequireHeader names a header. A call without it is refused as Unauthenticated.
	RequireHeader string
	// Pin is a full method name. Its calls always go to the first target.
	Pin string
}

// A Gateway sends each call or stream to the next of its targets, starting with
// the first, whether or not that target works. It speaks no TLS.
type Gateway struct {
	rules    Rules
	listener net.Listener
	server   *grpc.Server
	targets  []*grpc.ClientConn
	wg       sync.WaitGroup
	refused  atomic.Int64

	mu      sync.Mutex
	turn    int
	dropped map[string]bool
}

// New starts a gateway to targets, each a host:port.
func New(rules Rules, targets ...string) (_ *Gateway, err error) {
	g := &Gateway{rules: rules, dropped: make(map[string]bool)}
	g.server = grpc.NewServer(grpc.UnknownServiceHandler(g.handle), grpc.WaitForHandlers(true))
	for _, target := range targets {
		conn, err := grpc.NewClient(scheme+target, grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
		if err != nil {
			g.Close()
			return nil, err
		}
		g.targets = append(g.targets, conn)
	}
	if g.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		g.Close()
		return nil, err
	}
	g.wg.Go(func() { _ = g.server.Serve(g.listener) })
	return g, nil
}

// Endpoint returns the URL to dial.
func (g *Gateway) Endpoint() string { return "http://" + g.listener.Addr().String() }

// Refused returns how many calls the rules have refused.
func (g *Gateway) Refused() int { return int(g.refused.Load()) }

// Drop routes no more calls to target, as a gateway that checks health would.
// Current ones carry on.
func (g *Gateway) Drop(target string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.dropped[scheme+target] = true
}

func (g *Gateway) next(method string) (*grpc.ClientConn, error) {
	if method == g.rules.Pin {
		return g.targets[0], nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for range g.targets {
		conn := g.targets[g.turn%len(g.targets)]
		g.turn++
		if !g.dropped[conn.Target()] {
			return conn, nil
		}
	}
	return nil, status.Error(codes.Unavailable, "the gateway has dropped every target")
}

// Close breaks all connections and waits for the gateway's goroutines.
func (g *Gateway) Close() {
	g.server.Stop()
	for _, conn := range g.targets {
		_ = conn.Close()
	}
	g.wg.Wait()
}

func (r Rules) check(method string, md metadata.MD) error {
	switch {
	case slices.Contains(r.Forbid, method):
		return status.Errorf(codes.PermissionDenied, "the gateway forbids %s", method)
	case r.RequireHeader != "" && len(md.Get(r.RequireHeader)) == 0:
		return status.Errorf(codes.Unauthenticated, "the gateway requires the header %s", r.RequireHeader)
	}
	return nil
}

func (g *Gateway) handle(_ any, client grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(client)
	md, _ := metadata.FromIncomingContext(client.Context())
	if err := g.rules.check(method, md); err != nil {
		g.refused.Add(1)
		return err
	}

	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(client.Context(), md))
	defer cancel()
	target, err := g.next(method)
	if err != nil {
		return err
	}
	server, err := target.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	g.wg.Go(func() {
		if relay(server, client) == nil {
			_ = server.CloseSend()
		}
	})
	return relay(client, server)
}

type stream interface {
	SendMsg(any) error
	RecvMsg(any) error
}

// relay copies messages until src ends. An Empty keeps every field that it does
// not know, so it carries any message.
func relay(dst, src stream) error {
	for {
		msg := new(emptypb.Empty)
		if err := src.RecvMsg(msg); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := dst.SendMsg(msg); err != nil {
			return err
		}
	}
}
