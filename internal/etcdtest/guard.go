package etcdtest

import (
	"context"
	"fmt"
	"net"
	"path"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

// A Guard is a member that has auth on, for tests on a fake clock. Each login gives a new
// token. As in etcd, only a Txn and a health check are served without one.
type Guard struct {
	server *Server

	mu       sync.Mutex
	rules    GuardRules
	valid    map[string]bool // has every token that was issued
	requests []Request
	conns    []net.Conn
}

// GuardRules are what a test can change about a Guard.
type GuardRules struct {
	Version string
	Cluster uint64
	// Certificate has requests with no token served, as under a client certificate.
	Certificate bool
	// Lags has new tokens refused, as by a member that has yet to apply their logins.
	Lags bool
	// Renews has leases renewed for 10 s whatever the token, as by an older etcd.
	Renews bool
	// Token, if set, makes the token of the nth login.
	Token func(nth int) string
	// Before, if set, sees each request first, and may hold it up or fail it.
	Before func(context.Context, Request) error
}

// A Request is one that a Guard has received.
type Request struct {
	Method string // without its service
	Token  string
	Probe  bool
}

// StartGuard runs a Guard until the test ends.
func StartGuard(t testing.TB) *Guard {
	g := &Guard{rules: GuardRules{Version: "3.7.4", Cluster: 1}, valid: make(map[string]bool)}
	g.server = StartInMemory(t, g.serve, HandleProbes)
	return g
}

// Config is for a client that has a password.
func (g *Guard) Config(opts ...grpc.DialOption) clientv3.Config {
	cfg := g.server.Config(opts...)
	cfg.Username, cfg.Password = "user", "secret"
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := g.server.Dial(ctx, addr)
		if err == nil {
			g.locked(func() { g.conns = append(g.conns, conn) })
		}
		return conn, err
	}))
	return cfg
}

// Set changes the rules, once all that is under way has settled.
func (g *Guard) Set(change func(*GuardRules)) {
	synctest.Wait()
	g.locked(func() { change(&g.rules) })
}

// On has each request of one method take so long, and then fail with err unless that is
// nil. It replaces GuardRules.Before.
func (g *Guard) On(method string, takes time.Duration, err error) {
	g.Set(func(rules *GuardRules) {
		rules.Before = func(ctx context.Context, r Request) error {
			if r.Method != method {
				return nil
			}
			select {
			case <-time.After(takes):
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	})
}

// Revoke has all tokens so far refused.
func (g *Guard) Revoke() {
	g.Set(func(*GuardRules) {
		for token := range g.valid {
			g.valid[token] = false
		}
	})
}

// Disconnect breaks all connections.
func (g *Guard) Disconnect() {
	g.Set(func(*GuardRules) {
		for _, conn := range g.conns {
			_ = conn.Close()
		}
	})
	synctest.Wait()
}

// During returns the requests of one method, or of all if that is "", that came while f ran.
func (g *Guard) During(method string, f func()) (found []Request) {
	g.Set(func(*GuardRules) { g.requests = nil })
	f()
	g.Set(func(*GuardRules) {
		for _, r := range g.requests {
			if method == "" || r.Method == method {
				found = append(found, r)
			}
		}
	})
	return found
}

func (g *Guard) locked(f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	f()
}

func (g *Guard) serve(method string, nth int, s grpc.ServerStream) error {
	ctx := s.Context()
	r := Request{path.Base(method), strings.Join(metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC), ","), IsProbe(ctx)}
	var rules GuardRules
	var valid bool
	g.locked(func() { g.requests, rules, valid = append(g.requests, r), g.rules, g.valid[r.Token] })
	if rules.Before != nil {
		if err := rules.Before(ctx, r); err != nil {
			return err
		}
	}

	header := &pb.ResponseHeader{ClusterId: rules.Cluster, MemberId: 1, RaftTerm: 1, Revision: 1}
	switch {
	case r.Method == "Authenticate":
		time.Sleep(time.Millisecond) // as a bcrypt would, so that a login is over after it began
		token := fmt.Sprint("token-", nth)
		if rules.Token != nil {
			token = rules.Token(nth)
		}
		g.locked(func() { g.valid[token] = !rules.Lags })
		return s.SendMsg(&pb.AuthenticateResponse{Header: header, Token: token})
	case r.Method == "Watch":
		return serveWatch(s, header, valid)
	case r.Method == "LeaseKeepAlive" && rules.Renews:
		return serveKeepAlive(s, header)
	case r.Method == "Check":
		return s.SendMsg(new(healthpb.HealthCheckResponse))
	case r.Token == "" && r.Method != "Txn" && !rules.Certificate:
		return rpctypes.ErrGRPCUserEmpty
	case r.Token != "" && !valid:
		return rpctypes.ErrGRPCInvalidAuthToken
	case r.Method == "Status":
		return s.SendMsg(&pb.StatusResponse{Header: header, Version: rules.Version, Leader: 1})
	default:
		return s.SendMsg(&pb.PutResponse{Header: header}) // every response starts with a header
	}
}

func serveWatch(s grpc.ServerStream, header *pb.ResponseHeader, validToken bool) error {
	for {
		var req pb.WatchRequest
		if err := s.RecvMsg(&req); err != nil {
			return err
		}
		create := req.GetCreateRequest()
		if create == nil {
			continue
		}
		resp := &pb.WatchResponse{Header: header, WatchId: create.WatchId, Created: true}
		if !validToken {
			resp.WatchId, resp.Canceled, resp.CancelReason = -1, true, rpctypes.ErrGRPCInvalidAuthToken.Error()
		}
		if err := s.SendMsg(resp); err != nil {
			return err
		}
	}
}

func serveKeepAlive(s grpc.ServerStream, header *pb.ResponseHeader) error {
	for {
		var req pb.LeaseKeepAliveRequest
		if err := s.RecvMsg(&req); err != nil {
			return err
		}
		if err := s.SendMsg(&pb.LeaseKeepAliveResponse{Header: header, ID: req.ID, TTL: 10}); err != nil {
			return err
		}
	}
}
