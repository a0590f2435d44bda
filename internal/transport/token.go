package transport

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
)

// voidToken is sent in place of a token that could hang a call. etcd refuses it at
// once, whereas a call with no token would run as the client certificate's user.
const voidToken = "etcdx-void-token"

// A token is the result of one login as the client's own user. It is never modified.
type token struct {
	name, password string
	value          string    // empty if auth is off
	replaced       string    // the value before, which calls in flight may still carry
	cluster        uint64    // that issued it, or zero
	serial         uint32    // counts the logins
	stale          bool      // it has been refused
	expires        time.Time // or zero, if only the server knows
}

func (t *token) isSet() bool { return t != nil && t.value != "" }

// needsRenewal reports whether t would be refused, which etcd logs.
func (t *token) needsRenewal() bool {
	return t == nil || t.stale || !t.expires.IsZero() && time.Now().After(t.expires)
}

// expiryOf returns the second before a JWT that has just been issued expires. It returns
// zero for a simple token, and if this machine's clock is too far ahead to tell.
func expiryOf(value string) time.Time {
	var claims struct{ Exp int64 }
	if parts := strings.Split(value, "."); len(parts) == 3 {
		_ = json.NewDecoder(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(parts[1]))).Decode(&claims)
	}
	if expires := time.Unix(claims.Exp-1, 0); time.Now().Before(expires) {
		return expires
	}
	return time.Time{}
}

func (t *token) voided() *token {
	void := *t
	void.value, void.replaced, void.stale = voidToken, t.value, true
	return &void
}

// A tokenStore holds the latest token, and adds it to each call. etcdx keeps it in
// place of clientv3, which would log in for every stream, and send it with probes.
type tokenStore struct {
	pool    *balancer.Pool
	current atomic.Pointer[token]
	logins  atomic.Uint32
	// lent is set once a token has been returned to a caller that may be clientv3.
	lent atomic.Bool
	// turn is held during a login for a stream, so that one serves all.
	turn chan struct{}
}

// GetRequestMetadata implements credentials.PerRPCCredentials.
func (s *tokenStore) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	t := s.load()
	// Older servers refuse even a login that carries a stale token.
	info, _ := credentials.RequestInfoFromContext(ctx)
	if !t.isSet() || info.Method == compat.MethodAuthenticate || balancer.CallOf(ctx).Anonymous() {
		return nil, nil
	}
	return map[string]string{rpctypes.TokenFieldNameGRPC: t.value}, nil
}

// RequireTransportSecurity implements credentials.PerRPCCredentials.
func (s *tokenStore) RequireTransportSecurity() bool { return false }

// load returns the current token, which is void if it is from a cluster that the
// client has left.
func (s *tokenStore) load() *token {
	t := s.current.Load()
	if t != nil && !admits(s.pool.Cluster(), t.cluster) {
		return t.voided()
	}
	return t
}

func (s *tokenStore) keep(t token) {
	if old := s.current.Load(); old != nil {
		t.replaced = old.value
	}
	t.serial, t.expires = s.logins.Add(1), expiryOf(t.value)
	s.current.Store(&t)
}

// usable reports whether there is a token for this user that has not been refused. That
// auth was off is no such thing: it may be on by now, and then a request with no token
// runs as the client certificate's user.
func (s *tokenStore) usable(name, password string) bool {
	t := s.load()
	return t.isSet() && !t.needsRenewal() && t.name == name && t.password == password
}

// expire has the next stream log in, unless there is a newer token than t. It reports
// whether that is news.
func (s *tokenStore) expire(t *token) bool {
	if t == nil || t.stale {
		return false
	}
	stale := *t
	stale.stale = true
	return s.current.CompareAndSwap(t, &stale)
}

// void stops sending t, so that the next call is refused and logs in again.
func (s *tokenStore) void(t *token) {
	if now := s.current.Load(); now != nil && now.serial == t.serial {
		s.current.CompareAndSwap(now, now.voided())
	}
}
