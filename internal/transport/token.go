package transport

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// voidToken is sent in place of a token that could hang a call. etcd refuses it at
// once, whereas a call with no token would run as the client certificate's user.
const voidToken = "etcdx-void-token"

// A token is the result of one login. It is never modified.
type token struct {
	name, password string
	value          string // empty if auth is off
	cluster        uint64 // that issued it, or zero
	stale          bool   // it has been refused
}

// A tokenStore holds the latest token, and adds it to each call. etcdx keeps it in
// place of clientv3, which would log in for every stream, and send it with probes.
type tokenStore struct {
	pool    *balancer.Pool
	current atomic.Pointer[token]
	// suspect is set when a request has gone unanswered, which may be for its token.
	// The next probe that finds a healthy member looks into that.
	suspect atomic.Bool
	// turn is held during a login for a stream, so that one serves all.
	turn chan struct{}
}

// GetRequestMetadata implements credentials.PerRPCCredentials.
func (s *tokenStore) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	value := s.value()
	// Older servers refuse even a login that carries a stale token.
	if info, _ := credentials.RequestInfoFromContext(ctx); value == "" ||
		info.Method == compat.MethodAuthenticate || balancer.CallOf(ctx).Anonymous() {
		return nil, nil
	}
	return map[string]string{rpctypes.TokenFieldNameGRPC: value}, nil
}

// RequireTransportSecurity implements credentials.PerRPCCredentials.
func (s *tokenStore) RequireTransportSecurity() bool { return false }

// load returns the current token, which is void if it is from a cluster that the
// client has left.
func (s *tokenStore) load() *token {
	t := s.current.Load()
	if t != nil && t.cluster != 0 && s.pool.Cluster() != 0 && t.cluster != s.pool.Cluster() {
		return &token{name: t.name, password: t.password, value: voidToken, stale: true}
	}
	return t
}

func (s *tokenStore) value() string {
	if t := s.load(); t != nil {
		return t.value
	}
	return ""
}

// usable reports whether there is a token for this user that has not been refused.
func (s *tokenStore) usable(name, password string) bool {
	t := s.load()
	return t != nil && !t.stale && t.name == name && t.password == password
}

// expire has the next stream log in, unless there is a newer token than t.
func (s *tokenStore) expire(t *token) {
	if t != nil && !t.stale {
		stale := *t
		stale.stale = true
		s.current.CompareAndSwap(t, &stale)
	}
}

// void stops sending t, so that the next call is refused and logs in again.
func (s *tokenStore) void(t *token) {
	if now := s.current.Load(); now != nil && now.value == t.value {
		s.current.CompareAndSwap(now, &token{name: t.name, password: t.password, value: voidToken, stale: true})
	}
}

// yield stops sending a token, which would hide clientv3's. That has one of its own
// if the program has replaced the Auth field with one that logs in elsewhere.
func (s *tokenStore) yield() { s.current.Store(nil) }

// keepToken takes the result of an Authenticate call, if it was the client's own
// or was for the client's user.
func (c *Client) keepToken(req, reply any, err error, own bool) {
	login, _ := req.(*pb.AuthenticateRequest)
	resp, _ := reply.(*pb.AuthenticateResponse)
	if (own || login.GetName() == c.cfg.Username) && (err == nil || errclass.Is(err, rpctypes.ErrAuthNotEnabled)) {
		c.tokens.current.Store(&token{
			name: login.GetName(), password: login.GetPassword(), value: resp.GetToken(), cluster: resp.GetHeader().GetClusterId(),
		})
	}
}
