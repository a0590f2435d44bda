// Package login logs a client in as its own user, keeps the token, and adds it to each call.
//
// clientv3 would log in for every stream and for every call whose token is refused, at
// the cost of a bcrypt and a raft entry each, and would send its token with probes. So a
// [Keeper] takes over the client's Auth field, through which clientv3 logs in:
//
//   - A stream that etcdx opens has a [Ticket], and reuses the token.
//   - The calls for which one token was refused share one login.
//   - A login as any other user passes through untouched.
//
// A login may hang, and then another must be sent. But as a rule a slow one means that the
// server is busy with other clients' bcrypts. So each call or stream sends at most one, as it
// would with clientv3. All side calls and hedged streams together have at most two in flight.
// The first token to arrive serves all who wait.
//
// The package sends through [Config.Invoke], and leaves the choice of member to the balancer.
package login

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

// Config connects a Keeper to the rest of the client.
type Config struct {
	// HasPassword is set if the client was made with one. Otherwise gRPC never asks the
	// Keeper for a token.
	HasPassword bool
	// Client returns nil until clientv3.New has returned.
	Client func() *clientv3.Client
	// Cluster returns the ID of the client's cluster, or zero.
	Cluster func() uint64
	// Invoke makes one attempt at a call.
	Invoke func(ctx context.Context, route balancer.Route, method string, req, reply any) error
	// LoggedIn is told of each login that has succeeded.
	LoggedIn func()
	// Lifetime ends when the client has been closed.
	Lifetime context.Context
}

// A Keeper holds a client's token.
type Keeper struct {
	cfg  Config
	auth clientv3.Auth // what it has put in the client's field; nil on a plain clientv3 client

	// current is nil before the first login, and while clientv3 has a token from elsewhere.
	current atomic.Pointer[Token]
	logins  atomic.Uint32 // counts the logins that have succeeded
	// lent is set once a token has been returned to a caller that may be clientv3.
	lent atomic.Bool
	// turn is a semaphore that Ensure holds during a login, so that other callers wait for that
	// token and do not log in too. spareTurn lets one extra login go beside it.
	turn, spareTurn chan struct{}
	// refreshes is the login that refused calls share. Calls that require a leader share
	// strictRefreshes instead, because they must fail at once if there is none, and the other
	// login would wait.
	refreshes, strictRefreshes retry.Shared[struct{}]

	mu sync.Mutex
	// awaited ends, and is replaced, when a login brings a token.
	awaited context.Context
	arrived context.CancelFunc
}

// NewKeeper returns a Keeper that has no token yet.
func NewKeeper(cfg Config) *Keeper {
	k := &Keeper{cfg: cfg, turn: make(chan struct{}, 1), spareTurn: make(chan struct{}, 1)}
	k.awaited, k.arrived = context.WithCancel(context.Background())
	k.refreshes.Linger, k.strictRefreshes.Linger = Timeout, Timeout
	return k
}

// GetRequestMetadata implements credentials.PerRPCCredentials.
func (k *Keeper) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	t := k.Token()
	// Older servers refuse even a login that carries a stale token.
	info, _ := credentials.RequestInfoFromContext(ctx)
	if !t.IsSet() || info.Method == compat.MethodAuthenticate || balancer.CallOf(ctx).Anonymous() {
		return nil, nil
	}
	return map[string]string{rpctypes.TokenFieldNameGRPC: t.value}, nil
}

// RequireTransportSecurity implements credentials.PerRPCCredentials.
func (k *Keeper) RequireTransportSecurity() bool { return false }

// Token returns the current token, or nil. It is void if it is from a cluster that the
// client has left.
func (k *Keeper) Token() *Token {
	t := k.current.Load()
	if t != nil && !health.Admits(k.cfg.Cluster(), t.cluster) {
		return t.voided()
	}
	return t
}

// Secrets returns what must not appear in an error.
func (k *Keeper) Secrets() []string {
	if t := k.current.Load(); t != nil {
		return []string{t.value, t.replaced, t.user.Password}
	}
	return nil
}

// HasPassword reports whether the client was made with one.
func (k *Keeper) HasPassword() bool { return k.cfg.HasPassword }

// AwaitsFirstLogin reports whether New has yet to log in.
func (k *Keeper) AwaitsFirstLogin() bool { return k.cfg.HasPassword && k.logins.Load() == 0 }

// NeedsLogin reports whether a request was refused for its token, or for the
// lack of one now that auth is on, and a new login could mend that.
func (k *Keeper) NeedsLogin(err error) bool {
	switch cli := k.cfg.Client(); {
	case cli == nil || compat.ClientToken(cli) != "":
		return false
	case cli.Username == "" || cli.Password == "":
		// There is no password to log in with. But under certificate auth, a retry alone mends
		// this error.
		return errclass.Is(err, rpctypes.ErrAuthOldRevision)
	default:
		return errclass.Of(err) == errclass.StaleToken || errclass.Is(err, rpctypes.ErrUserEmpty)
	}
}

// Expire notes that the token with this serial has been refused, so that the next caller who
// needs a token logs in.
func (k *Keeper) Expire(serial uint32) {
	if t := k.current.Load(); t != nil && t.serial == serial {
		refused := *t
		refused.refused = true
		k.current.CompareAndSwap(t, &refused)
	}
}

// void stops sending t, so that the next call is refused and logs in again.
func (k *Keeper) void(t *Token) {
	if now := k.current.Load(); now.Serial() == t.serial {
		k.current.CompareAndSwap(now, now.voided())
	}
}

func (k *Keeper) keep(u User, value string, cluster uint64) {
	t := &Token{user: u, value: value, cluster: cluster, serial: k.logins.Add(1), issued: time.Now(), expires: expiryOf(value)}
	if old := k.current.Load(); old != nil {
		t.replaced = old.value
	}
	k.current.Store(t)
	if t.IsSet() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.arrived()
		k.awaited, k.arrived = context.WithCancel(context.Background())
	}
}

// nextToken returns a context that ends when a login next brings a token.
func (k *Keeper) nextToken() context.Context {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.awaited
}
