package transport

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// Auth returns the client's Auth field, given the service for the program's own
// calls. clientv3 logs in through that field: before each stream, and after a
// call was refused for its token.
func (c *Client) Auth(service clientv3.Auth) clientv3.Auth {
	c.auth = &auth{service, c}
	return c.auth
}

type auth struct {
	clientv3.Auth
	c *Client
}

// Authenticate cannot tell clientv3 from the program, except under a stream of etcdx's
// own. So it goes by the user: a login as the client's own gives the client its token,
// and the caller too. Any other login is none of the client's business.
func (a *auth) Authenticate(ctx context.Context, name, password string) (*clientv3.AuthenticateResponse, error) {
	c := a.c
	if cli := c.cli.Load(); name != cli.Username || password != cli.Password || password == "" {
		return a.Auth.Authenticate(ctx, name, password)
	}
	if own, _ := ctx.Value(ownStreamKey{}).(*ownStream); own != nil && own.c == c && !own.loggedIn.Load() {
		return new(clientv3.AuthenticateResponse), own.logIn(ctx, name, password) // the token stays in the tokenStore
	}

	call := balancer.CallOf(ctx)
	inner := call != nil // to a call, which will explain the error
	if !inner {
		call = balancer.NewCall(ctx)
		ctx = call
	}
	l := login{name: name, password: password, giveUp: time.Now().Add(loginTimeout)}
	if stream.RequiresLeader(ctx) {
		l.giveUp = time.Now()
	}
	resp, err := c.login(ctx, l)
	switch {
	case err == nil:
		c.tokens.lent.Store(true)
		return (*clientv3.AuthenticateResponse)(resp), nil
	case unlessAuthIsOff(err) == nil:
		return nil, rpctypes.ErrAuthNotEnabled // clientv3 3.5 compares it with ==
	case errclass.Is(err, rpctypes.ErrNoLeader) && stream.RequiresLeader(ctx):
		return nil, rpctypes.ErrNoLeader // given a status, clientv3's own watcher would try again
	case inner:
		return nil, errclass.Wrap(clientv3.ContextError(ctx, err))
	default:
		return nil, c.Finish(call, clientv3.ContextError(ctx, err))
	}
}

// checkRefreshed is for a call that may be making another attempt after its token was
// refused. If no login has come through etcdx since, clientv3 has got a token elsewhere,
// and etcdx's must not hide it.
func (c *Client) checkRefreshed(call *balancer.Call) {
	if call.RefusedToken == 0 {
		return
	}
	if t := c.tokens.current.Load(); t != nil && t.serial == call.RefusedToken && c.authIsReplaced() {
		c.tokens.current.CompareAndSwap(t, nil)
	}
	call.RefusedToken = 0
}

// authIsReplaced reports whether the program has replaced the Auth field. Call it only
// where clientv3 reads that field too.
func (c *Client) authIsReplaced() bool { return c.cli.Load().Auth != c.auth }
