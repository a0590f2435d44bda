package login

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// Auth returns the client's Auth field, given the service for the program's own calls, and
// the function that gives their errors their final form. clientv3 logs in through that
// field: before each stream, and after a call was refused for its token.
func (k *Keeper) Auth(service clientv3.Auth, finish func(*balancer.Call, error) error) clientv3.Auth {
	k.auth = &auth{service, k, finish}
	return k.auth
}

type auth struct {
	clientv3.Auth
	k      *Keeper
	finish func(*balancer.Call, error) error
}

// Authenticate is called by both clientv3 and the program, and can tell them apart only under a
// Ticket. So it decides by the user. A login as the client's own user updates the client's
// token, and returns that token to the caller. Any other login is passed through.
func (a *auth) Authenticate(ctx context.Context, name, password string) (*clientv3.AuthenticateResponse, error) {
	k, u := a.k, User{name, password}
	if u != k.ownUser() || password == "" {
		return a.Auth.Authenticate(ctx, name, password)
	}
	if ticket := k.unusedTicketIn(ctx); ticket != nil {
		return new(clientv3.AuthenticateResponse), ticket.use(ctx, u) // the token stays with the Keeper
	}

	call := balancer.CallOf(ctx)
	inner := call != nil // the login is part of another call, which will finish the error
	if !inner {
		call = balancer.NewCall(ctx)
		ctx = call
	}
	resp, err := k.logInFor(ctx, call, u)
	switch {
	case err == nil:
		k.lent.Store(true)
		return (*clientv3.AuthenticateResponse)(resp), nil
	case unlessAuthIsOff(err) == nil:
		return nil, rpctypes.ErrAuthNotEnabled // clientv3 3.5 compares it with ==
	case errclass.Is(err, rpctypes.ErrNoLeader) && stream.RequiresLeader(ctx):
		return nil, rpctypes.ErrNoLeader // given a status, clientv3's own watcher would try again
	case inner:
		return nil, errclass.Wrap(clientv3.ContextError(ctx, err))
	default:
		return nil, a.finish(call, clientv3.ContextError(ctx, err))
	}
}

// logInFor logs in on behalf of call. If call's token has been refused, it shares one login with
// the other refused calls. Otherwise it makes a login of its own, because the caller may be the
// program, checking a password or wanting a new token.
func (k *Keeper) logInFor(ctx context.Context, call *balancer.Call, u User) (*pb.AuthenticateResponse, error) {
	if call.RefusedToken == 0 {
		return k.logIn(ctx, u, policyOfCall(ctx))
	}
	if err := k.refresh(ctx, u, call.RefusedToken, policyOfCall(ctx)); err != nil {
		return nil, err
	}
	if t := k.Token(); t.IsSet() {
		return &pb.AuthenticateResponse{Token: t.value}, nil
	}
	return nil, rpctypes.ErrAuthNotEnabled
}

// CheckRefreshed runs before each attempt of a call, and acts only if the previous attempt's
// token was refused. If the program has replaced the client's Auth field, clientv3 has then
// logged in without the Keeper. The Keeper drops its refused token, so that clientv3's new one
// is used.
func (k *Keeper) CheckRefreshed(call *balancer.Call) {
	if call.RefusedToken == 0 {
		return
	}
	if t := k.current.Load(); t.Serial() == call.RefusedToken && k.authIsReplaced() {
		k.current.CompareAndSwap(t, nil)
	}
	call.RefusedToken = 0
}

// These two read fields of the client that the program may set, with no lock. To add no data
// race, call them only where clientv3 reads the same fields.

func (k *Keeper) authIsReplaced() bool { return k.cfg.Client().Auth != k.auth }

func (k *Keeper) ownUser() User {
	cli := k.cfg.Client()
	return User{cli.Username, cli.Password}
}
