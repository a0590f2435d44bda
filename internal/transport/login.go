package transport

import (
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
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// loginTimeout is how long a refused login is retried when nothing else bounds
	// that. It is how long etcd would have let the request wait.
	loginTimeout = 7 * time.Second
	// turnTimeout is how long a stream waits for another's login, which may hang.
	turnTimeout = time.Second
)

// A login gets a token for the client's own user, retrying for as long as that may help.
type login struct {
	name, password string
	// giveUp, if set, is when to stop retrying.
	giveUp time.Time
	// notify, if set, is told the result of each attempt that is not the last
	// failure.
	notify func(error)
	// awaitLeader is set if the cluster is known to have had no leader.
	awaitLeader bool
}

// login fails with rpctypes.ErrAuthNotEnabled if there is no token to be had.
func (c *Client) login(ctx context.Context, l login) (*pb.AuthenticateResponse, error) {
	if !c.balanced {
		ctx = clientv3.WithRequireLeader(ctx) // there is no picker to add it
	}
	var backoff retry.Backoff
	// A member with no leader then refuses at once, and not after 7 s.
	route := balancer.Route{Kind: balancer.Login, RequireLeader: true, AwaitLeader: l.awaitLeader}
	for {
		resp, conn, err := c.authenticate(ctx, route, l.name, l.password)
		failure := unlessAuthIsOff(err)
		if failure != nil && (ctx.Err() != nil || !stream.ActionFor(err, false).Retries()) {
			return nil, err
		}
		if l.notify != nil && !errclass.Inspect(err).Expired {
			l.notify(failure)
		}
		if failure == nil || !l.giveUp.IsZero() && time.Now().After(l.giveUp) {
			return resp, err
		}
		if !retry.Sleep(ctx, backoff.Next()) {
			return nil, ctx.Err()
		}
		// A wait with no end would outlast giveUp.
		route.Avoid, route.AwaitLeader = conn, l.giveUp.IsZero() && errclass.Is(err, rpctypes.ErrNoLeader)
	}
}

func unlessAuthIsOff(err error) error {
	if errclass.Is(err, rpctypes.ErrAuthNotEnabled) {
		return nil
	}
	return err
}

// authenticate makes one attempt to log in, and keeps the token. Nothing else does.
func (c *Client) authenticate(ctx context.Context, route balancer.Route, name, password string) (*pb.AuthenticateResponse, *balancer.Conn, error) {
	// A login that is part of another call shares its record, so that a deadline
	// which passes here gets its dial causes.
	ctx, call := balancer.Claim(ctx)
	call.Release()
	req, resp := &pb.AuthenticateRequest{Name: name, Password: password}, new(pb.AuthenticateResponse)
	err := c.invoke(ctx, route, compat.MethodAuthenticate, req, resp, grpc.WaitForReady(true))
	conn := call.Conn()
	call.Refused() // as far as the other call goes, nothing has been sent

	if unlessAuthIsOff(err) == nil {
		c.tokens.keep(token{name: name, password: password, value: resp.Token, cluster: resp.GetHeader().GetClusterId()})
		if owed := c.statusOwed.Swap(false); owed {
			c.pool.AskStatus()
		}
	}
	return resp, conn, err
}

// ensureToken logs in, unless there is a usable token or another's login brings one.
func (c *Client) ensureToken(ctx context.Context, l login) error {
	if c.tokens.usable(l.name, l.password) {
		return nil
	}
	select {
	case c.tokens.turn <- struct{}{}:
		defer func() { <-c.tokens.turn }()
	case <-time.After(turnTimeout):
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.tokens.usable(l.name, l.password) {
		return nil
	}
	_, err := c.login(ctx, l)
	return unlessAuthIsOff(err)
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
	err := c.ensureToken(ctx, l)
	if err == nil || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return err
	}
	if dialErr := c.DialCauses(ctx.Err()); dialErr != nil {
		return dialErr // even with plain errors
	}
	return c.TimedOut(ctx.Err(), "logging in", last)
}

// needsLogin reports whether a request was refused for its token, or for the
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
