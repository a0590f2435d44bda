package etcdx

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/pool"
)

// firstLoginPatience is how long New retries a refused login when it has no
// DialTimeout. It is how long etcd would have let the request wait.
const firstLoginPatience = 7 * time.Second

// A loginPlan directs the login that clientv3 makes before it opens a stream.
// With a plan, the login is retried for as long as its context lives.
type loginPlan struct {
	// reuse takes the latest token, if there is one, in place of a login.
	reuse bool
	// stale is set if the last stream was refused for its token.
	stale bool
	// observe is told the result of each attempt.
	observe func(error)
	// giveUp, if set, is when to stop retrying.
	giveUp time.Time
}

type loginPlanKey struct{}

func withLoginPlan(ctx context.Context, plan *loginPlan) context.Context {
	return context.WithValue(ctx, loginPlanKey{}, plan)
}

func loginPlanOf(ctx context.Context) *loginPlan {
	plan, _ := ctx.Value(loginPlanKey{}).(*loginPlan)
	return plan
}

// interceptLogin makes an Authenticate call. Retrying here, inside clientv3's
// interceptor, spares the log a line for each attempt.
func (c *client) interceptLogin(ctx context.Context, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts []grpc.CallOption) error {
	send := func(ctx context.Context) error {
		return invoker(ctx, pb.Auth_Authenticate_FullMethodName, req, reply, cc, opts...)
	}
	var err error
	switch plan := loginPlanOf(ctx); {
	case c.cli.Load() == nil:
		c.conn.Store(cc)
		c.unaryDisplaced.Store(!insideClientv3(ctx))
		err = c.firstLogin(ctx, cc, send)
	case plan != nil:
		err = c.retryLogin(ctx, cc, plan, send)
	default:
		err = c.tryLogin(ctx, cc, send)
	}
	c.rememberLogin(req, reply, err)
	return err
}

// firstLogin is the login in clientv3.New, which bounds ctx by DialTimeout.
func (c *client) firstLogin(ctx context.Context, cc *grpc.ClientConn, send func(context.Context) error) error {
	if c.waitsForConnection() {
		if err := c.awaitFirstConnection(ctx); err != nil {
			return err
		}
	}
	var last error
	plan := &loginPlan{observe: func(err error) { last = err }}
	if c.cfg.DialTimeout <= 0 {
		plan.giveUp = time.Now().Add(firstLoginPatience)
	}
	err := c.retryLogin(ctx, cc, plan, send)
	if err == nil || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return err
	}
	if dialErr := c.dialCauses(ctx.Err()); dialErr != nil {
		return dialErr // even with plain errors
	}
	return c.timedOut(ctx.Err(), "logging in", last)
}

func (c *client) retryLogin(ctx context.Context, cc *grpc.ClientConn, plan *loginPlan, send func(context.Context) error) error {
	// A member with no leader then refuses at once, and not after 7 s.
	ctx = clientv3.WithRequireLeader(ctx)
	var pause backoff
	var route pool.Route
	for {
		call := pool.NewCall(ctx, route)
		err := c.tryLogin(call, cc, send)
		switch {
		case err == nil || errclass.Is(err, rpctypes.ErrAuthNotEnabled):
			plan.observe(nil)
			return err
		case ctx.Err() != nil || !worthReopening(err):
			return err
		case !errclass.Inspect(err).Expired:
			plan.observe(err)
		}
		if !plan.giveUp.IsZero() && time.Now().After(plan.giveUp) {
			return err
		}
		if !sleep(ctx, pause.after(err, leasePause)) {
			return ctx.Err()
		}
		route.Avoid = call.Member()
	}
}

// tryLogin makes one attempt, but starts over if its member goes bad.
func (c *client) tryLogin(ctx context.Context, cc *grpc.ClientConn, send func(context.Context) error) error {
	for {
		ctx, call := c.prepare(ctx, cc)
		ctx, release := c.pool.Tether(ctx, call)
		err := send(ctx)
		release()
		if err == nil {
			call.Answered(true)
		}
		if err == nil || !errors.Is(context.Cause(ctx), pool.ErrMoved) {
			return err
		}
	}
}

// auth is the client's Auth field. clientv3 logs in through that field, so
// Authenticate serves both the program and clientv3.
type auth struct {
	clientv3.Auth
	bare clientv3.Auth
	c    *client
}

type loggingInKey struct{}

func (a *auth) Authenticate(ctx context.Context, name, password string) (*clientv3.AuthenticateResponse, error) {
	if !insideClientv3(ctx) {
		return a.Auth.Authenticate(ctx, name, password)
	}
	if plan := loginPlanOf(ctx); plan != nil && plan.reuse {
		if token, ok := a.c.token.get(name, password); ok {
			return &clientv3.AuthenticateResponse{Token: token}, nil
		}
	}
	if ctx.Value(loggingInKey{}) != nil {
		// Older servers refuse even a login that carries a stale token, and
		// clientv3 has come to renew that. Have it try again with none.
		return &clientv3.AuthenticateResponse{}, nil
	}
	// This login is part of another call, and shares its record.
	resp, err := a.bare.Authenticate(context.WithValue(ctx, loggingInKey{}, true), name, password)
	if errors.Is(err, rpctypes.ErrNoLeader) && requiresLeader(ctx) {
		return resp, err
	}
	// Given the status, clientv3's own watcher tries again. Its other calls
	// strip it off, as WithPlainErrors needs.
	return resp, Wrap(err)
}

func (c *client) rememberLogin(req, reply any, err error) {
	login, _ := req.(*pb.AuthenticateRequest)
	resp, _ := reply.(*pb.AuthenticateResponse)
	if login.GetName() == c.cfg.Username && (err == nil || errclass.Is(err, rpctypes.ErrAuthNotEnabled)) {
		c.token.put(login.GetName(), login.GetPassword(), resp.GetToken())
	}
}

// needsLogin reports whether a stream was refused for its token, or for the
// lack of one now that auth is on, and a new login could mend that.
func (c *client) needsLogin(err error) bool {
	cli := c.cli.Load()
	switch {
	case cli == nil || cli.Token != "":
		return false
	case cli.Username == "" || cli.Password == "":
		// Under certificate auth this one passes even without a login.
		return errclass.Is(err, rpctypes.ErrAuthOldRevision)
	case c.unaryDisplaced.Load() && c.streamDisplaced.Load():
		return false
	default:
		return Classify(err) == ClassStaleToken || errclass.Is(err, rpctypes.ErrUserEmpty)
	}
}

// provokeLogin has clientv3 renew a stale token where opening a stream does not.
// Only its interceptors can, and the unary one does when a call is refused.
func (c *client) provokeLogin(ctx context.Context, cc *grpc.ClientConn) error {
	ctx, cancel := context.WithTimeout(ctx, c.openTimeout())
	defer cancel()
	err := quietly(pool.NewCall(ctx, pool.Route{}), func(ctx context.Context) error {
		_, err := pb.NewKVClient(cc).Range(ctx, &pb.RangeRequest{Key: []byte{0}, Serializable: true, CountOnly: true})
		return err
	})
	if errclass.Is(err, rpctypes.ErrAuthFailed) {
		return err
	}
	return nil // the stream will show whether it helped
}

// tokenCache holds the result of the latest login. With it a keep-alive stream
// can open during an election, and costs the server no bcrypt.
type tokenCache struct {
	mu             sync.Mutex
	name, password string
	token          string    // empty if auth is off
	at             time.Time // zero if there is none
}

func (t *tokenCache) put(name, password, token string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.name, t.password, t.token, t.at = name, password, token, time.Now()
}

func (t *tokenCache) get(name, password string) (string, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.token, !t.at.IsZero() && name == t.name && password == t.password
}

// forget drops the token that a stream opened with, unless there is a newer.
func (t *tokenCache) forget(opened time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.at.After(opened) {
		t.at = time.Time{}
	}
}
