package ordinary

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/gateway"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// targetHeader marks a call that the cell's fault is for. Only the client can tell a side
// call from the program's own, and most faults lie beyond the client.
const targetHeader = "side-call"

// startSidecars puts a gateway before each of members, for all cells to share.
func startSidecars(t *testing.T, members ...*cluster.Member) (sidecars []*gateway.Gateway) {
	t.Helper()
	for _, m := range members {
		g, err := gateway.New(gateway.Rules{}, kit.HostPort(m.DirectEndpoint()))
		kit.Check(t, err)
		t.Cleanup(g.Close)
		sidecars = append(sidecars, g)
	}
	return sidecars
}

// A path is one client's own way to the members, on which one cell's fault lies.
type path struct {
	cell  cell
	links []*proxy.Proxy

	armed      atomic.Bool
	logins     atomic.Int64              // in flight since before the path was armed
	spent      atomic.Bool               // set once a single fault has struck
	struck     atomic.Int64              // how many calls have met the fault
	stallsTill atomic.Pointer[time.Time] // nil if there has been no stall
}

func newPath(t *testing.T, c cell, sidecars []*gateway.Gateway, opts ...grpc.ServerOption) *path {
	t.Helper()
	p := &path{cell: c}
	for _, g := range sidecars {
		entrance, err := g.NewEntrance(append([]grpc.ServerOption{grpc.StreamInterceptor(p.atSidecar)}, opts...)...)
		kit.Check(t, err)
		t.Cleanup(entrance.Close)
		p.links = append(p.links, proxy.Start(t, entrance.Addr()))
	}
	return p
}

// route returns cfg for a client that takes this path.
func (p *path) route(cfg clientv3.Config) clientv3.Config {
	cfg.Endpoints = nil
	for _, link := range p.links {
		cfg.Endpoints = append(cfg.Endpoints, "http://"+link.Addr())
	}
	cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(p.unary), grpc.WithChainStreamInterceptor(p.stream)}
	return cfg
}

func (p *path) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	call := request{method: method, isProbe: etcdx.IsProbe(ctx)}
	if isLogin(call) && !p.armed.Load() {
		p.logins.Add(1)
		defer p.logins.Add(-1)
	}
	ctx, err := p.inClient(ctx, call)
	if err != nil {
		return err
	}
	return invoke(ctx, method, req, reply, cc, opts...)
}

func (p *path) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	ctx, err := p.inClient(ctx, request{method: method, isProbe: etcdx.IsProbe(ctx), isStream: true})
	if err != nil {
		return nil, err
	}
	return open(ctx, desc, cc, method, opts...)
}

func (p *path) inClient(ctx context.Context, req request) (context.Context, error) {
	switch {
	case !p.armed.Load():
		return ctx, nil
	case p.cell.kind.backlog && quorumRead.matches(req):
		return ctx, hang(ctx)
	case !p.cell.kind.matches(req):
		return ctx, nil
	case p.cell.fault.inClient:
		return ctx, p.strike(ctx)
	default:
		return metadata.AppendToOutgoingContext(ctx, targetHeader, "yes"), nil
	}
}

func (p *path) atSidecar(server any, call grpc.ServerStream, info *grpc.StreamServerInfo, forward grpc.StreamHandler) error {
	ctx := call.Context()
	if len(metadata.ValueFromIncomingContext(ctx, targetHeader)) > 0 {
		if err := p.strike(ctx); err != nil {
			return err
		}
	}
	if end := p.stallsTill.Load(); end != nil && info.FullMethod != healthpb.Health_Check_FullMethodName {
		sleep(ctx, time.Until(*end))
	}
	return forward(server, call)
}

// arm puts the fault in force, or a single one again. It waits for logins that have got past,
// since one of them could bring a token after all others were dropped.
func (p *path) arm(t *testing.T) {
	t.Helper()
	p.spent.Store(false)
	p.armed.Store(true)
	kit.Eventually(t, func() error {
		if n := p.logins.Load(); n > 0 {
			return fmt.Errorf("%d logins are in flight", n)
		}
		return nil
	})
}

// strike returns nil if the call is to go on.
func (p *path) strike(ctx context.Context) error {
	if !p.cell.forGood && p.spent.Swap(true) {
		return nil
	}
	p.struck.Add(1)
	return p.cell.fault.strike(ctx)
}

// breakConnections makes the client connect again, and ask each member who it is.
func (p *path) breakConnections() {
	for _, link := range p.links {
		link.Reset()
	}
}

// stall holds up new calls for d, as a busy cluster would. Health checks still pass.
func (p *path) stall(d time.Duration) { p.stallsTill.Store(new(time.Now().Add(d))) }
