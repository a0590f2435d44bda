package transport

import (
	"cmp"
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// loginTimeout is how long a refused login is retried when nothing else bounds
	// that. It is how long etcd would have let the request wait.
	loginTimeout = 7 * time.Second
	// turnTimeout is how long a stream waits for another's login, which may hang.
	turnTimeout = time.Second
	// maxLoginBackoff is clientv3's pause between keep-alive streams.
	maxLoginBackoff = 500 * time.Millisecond
)

// A login gets a token, retrying for as long as that may help.
type login struct {
	name, password string
	// reuse takes the current token, if it is usable, in place of a login.
	reuse bool
	// giveUp, if set, is when to stop retrying.
	giveUp time.Time
	// notify, if set, is told the result of each attempt that is not the last
	// failure.
	notify func(error)
	// maxBackoff, if set, replaces maxLoginBackoff.
	maxBackoff time.Duration
	// awaitLeader is set if the cluster is known to have had no leader.
	awaitLeader bool
}

func (c *Client) login(ctx context.Context, l login) error {
	var backoff stream.Backoff
	// A member with no leader then refuses at once, and not after 7 s.
	route := balancer.Route{Kind: balancer.LightRead, RequireLeader: true, Identified: true, AwaitLeader: l.awaitLeader}
	for {
		sent, conn, err := c.tryLogin(ctx, l, route)
		if errclass.Is(err, rpctypes.ErrAuthNotEnabled) {
			err = nil
		}
		if err != nil && (ctx.Err() != nil || !stream.ActionFor(err, false).Retries()) {
			return err
		}
		if sent && l.notify != nil && !errclass.Inspect(err).Expired {
			l.notify(err)
		}
		if err == nil || !l.giveUp.IsZero() && time.Now().After(l.giveUp) {
			return err
		}
		if !stream.Sleep(ctx, backoff.Next(err, 0, cmp.Or(l.maxBackoff, maxLoginBackoff))) {
			return ctx.Err()
		}
		// A wait with no end would outlast giveUp.
		route.Avoid, route.AwaitLeader = conn, l.giveUp.IsZero() && errclass.Is(err, rpctypes.ErrNoLeader)
	}
}

func (c *Client) tryLogin(ctx context.Context, l login, route balancer.Route) (sent bool, conn *balancer.Conn, err error) {
	if l.reuse && !c.tokens.usable(l.name, l.password) {
		select {
		case c.tokens.turn <- struct{}{}:
			defer func() { <-c.tokens.turn }()
		case <-time.After(turnTimeout):
		case <-ctx.Done():
			return false, nil, ctx.Err()
		}
	}
	if l.reuse && c.tokens.usable(l.name, l.password) {
		return false, nil, nil
	}
	if !c.balanced {
		ctx = clientv3.WithRequireLeader(ctx) // there is no picker to add it
	}
	// A login that is part of another call shares its record, so that a deadline
	// which passes here gets its dial causes.
	ctx, call := balancer.Claim(ctx)
	call.Release()
	req := &pb.AuthenticateRequest{Name: l.name, Password: l.password}
	err = c.invoke(ctx, route, compat.MethodAuthenticate, req, new(pb.AuthenticateResponse), grpc.WaitForReady(true))
	conn = call.Conn()
	call.Refused() // as far as the other call goes, nothing has been sent
	return true, conn, err
}

// firstLogin stands in for the login in clientv3.New, which bounds ctx by
// DialTimeout. It leaves clientv3 with an empty token.
func (c *Client) firstLogin(ctx context.Context) error {
	if c.waitsForConnection() {
		if err := c.awaitFirstConnection(ctx); err != nil {
			return err
		}
	}
	var last error
	l := login{name: c.cfg.Username, password: c.cfg.Password, notify: func(err error) { last = err }}
	if c.cfg.DialTimeout <= 0 {
		l.giveUp = time.Now().Add(loginTimeout)
	}
	err := c.login(ctx, l)
	if err == nil || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return err
	}
	if dialErr := c.DialCauses(ctx.Err()); dialErr != nil {
		return dialErr // even with plain errors
	}
	return c.TimedOut(ctx.Err(), "logging in", last)
}

// Auth returns the client's Auth field, given the service for the program's own
// calls. clientv3 logs in through that field: before each stream, and after a
// call was refused for its token.
func (c *Client) Auth(service clientv3.Auth) clientv3.Auth { return &auth{service, c} }

type auth struct {
	clientv3.Auth
	c *Client
}

func (a *auth) Authenticate(ctx context.Context, name, password string) (*clientv3.AuthenticateResponse, error) {
	switch {
	case compat.InsideInterceptor(ctx):
	case compat.InsideMaintenanceDial():
		return &clientv3.AuthenticateResponse{}, nil // the tokenStore serves that connection too
	default:
		return a.Auth.Authenticate(ctx, name, password)
	}
	l := login{name: name, password: password, giveUp: time.Now().Add(loginTimeout)}
	failFast := stream.RequiresLeader(ctx)
	if failFast {
		l.giveUp = time.Now()
	}
	if at, _ := ctx.Value(attemptKey{}).(*attempt); at != nil && at.c == a.c && at.claimLogin() {
		l = at.login(name, password)
	}
	switch err := a.c.login(ctx, l); {
	case err == nil:
		return &clientv3.AuthenticateResponse{}, nil // the token stays in the tokenStore
	case failFast && errclass.Is(err, rpctypes.ErrNoLeader):
		return nil, rpctypes.ErrNoLeader
	default:
		// Given the status, clientv3's own watcher tries again. Its other calls
		// strip it off, as WithPlainErrors needs.
		return nil, errclass.Wrap(clientv3.ContextError(ctx, err))
	}
}

// needsLogin reports whether a stream was refused for its token, or for the
// lack of one now that auth is on, and a new login could mend that.
func (c *Client) needsLogin(err error) bool {
	switch cli := c.cli.Load(); {
	case cli == nil || compat.ClientToken(cli) != "":
		return false
	case cli.Username == "" || cli.Password == "":
		// Under certificate auth this one passes even without a login.
		return errclass.Is(err, rpctypes.ErrAuthOldRevision)
	default:
		return errclass.Of(err) == errclass.StaleToken || errclass.Is(err, rpctypes.ErrUserEmpty)
	}
}
