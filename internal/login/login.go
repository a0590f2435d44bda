package login

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// Timeout is how long a refused login is retried when nothing else bounds
	// that. It is how long etcd would have let the request wait.
	Timeout = 7 * time.Second
	// turnTimeout is how long a login waits for another, which may hang.
	turnTimeout = time.Second
)

// A Policy says how to go about a login. The zero value retries for as long as that may help.
type Policy struct {
	// GiveUp, if set, is when to stop retrying.
	GiveUp time.Time
	// Notify, if set, is told of a success, and of each failure that may pass.
	Notify func(error)
	// AwaitLeader is set if the cluster is known to have had no leader.
	AwaitLeader bool
	// Extra is set for a login that clientv3 would not make: a side call's, or a hedged stream's.
	Extra bool

	only *balancer.Conn // if set, the one connection to use
}

// ends reports whether a login that has failed with err is not to be tried again.
func (p Policy) ends(ctx context.Context, err error) bool {
	hasGivenUp := !p.GiveUp.IsZero() && !time.Now().Before(p.GiveUp)
	return hasGivenUp || ctx.Err() != nil || !stream.MayPass(err)
}

// Ensure logs in, unless u has a usable token. It also succeeds if auth is off. If another's
// login brings a token meanwhile, it stops waiting, and looks whether that one will do.
func (k *Keeper) Ensure(ctx context.Context, u User, p Policy) error {
	for {
		untilToken, cancel := context.WithCancel(ctx)
		stop := context.AfterFunc(k.nextToken(), cancel)
		err := k.logInInTurn(untilToken, u, p)
		tokenCame := !stop()
		cancel()
		if err == nil || !tokenCame || ctx.Err() != nil {
			return err
		}
	}
}

func (k *Keeper) logInInTurn(ctx context.Context, u User, p Policy) error {
	if k.Token().serves(u) {
		return nil
	}
	release, err := k.takeTurn(ctx, p)
	if err != nil {
		return err
	}
	defer release()
	if k.Token().serves(u) {
		return nil
	}
	_, err = k.logIn(ctx, u, p)
	return unlessAuthIsOff(err)
}

// takeTurn waits for the login that is under way. After turnTimeout the caller goes ahead
// beside that one, but an extra login first needs the spare turn.
func (k *Keeper) takeTurn(ctx context.Context, p Policy) (release func(), err error) {
	var spare chan struct{} // nil until turnTimeout
	for late := time.After(turnTimeout); ; {
		select {
		case k.turn <- struct{}{}:
			return func() { <-k.turn }, nil
		case spare <- struct{}{}:
			return func() { <-spare }, nil
		case <-late:
			if !p.Extra {
				return func() {}, nil
			}
			spare = k.spareTurn
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// EnsureFresh logs in again for a side call, if the token would be refused.
func (k *Keeper) EnsureFresh(ctx context.Context) error {
	if t := k.Token(); t.IsSet() && t.IsStale() {
		return k.Ensure(ctx, t.user, Policy{Extra: true})
	}
	return nil
}

// Replace logs in on conn, where t hangs. conn leads to the given cluster. If etcd refuses
// the login, t is void, so that calls fail with that refusal and do not hang. After any
// other failure t stays, since the member may only be slow.
func (k *Keeper) Replace(ctx context.Context, t *Token, conn *balancer.Conn, cluster uint64) {
	if !health.Admits(t.cluster, cluster) {
		return // the password goes only to the cluster that has had it before
	}
	_, err := k.logIn(balancer.NewInternalCall(ctx), t.user, Policy{GiveUp: time.Now().Add(Timeout), only: conn})
	if errclass.RefusedForAuth(unlessAuthIsOff(err)) {
		k.void(t)
	}
}

// logIn fails with rpctypes.ErrAuthNotEnabled if there is no token to be had.
func (k *Keeper) logIn(ctx context.Context, u User, p Policy) (*pb.AuthenticateResponse, error) {
	var backoff retry.Backoff
	// RequireLeader makes a member with no leader refuse the login at once, and not after 7 s.
	route := balancer.Route{Kind: balancer.Login, Only: p.only, RequireLeader: true, AwaitLeader: p.AwaitLeader}
	for {
		resp, err := k.authenticate(ctx, route, u)
		failure := unlessAuthIsOff(err)
		if p.Notify != nil && isNews(failure) {
			p.Notify(failure)
		}
		if failure == nil || p.ends(ctx, err) {
			return resp, err
		}
		if !retry.Sleep(ctx, backoff.Next()) {
			return nil, ctx.Err()
		}
		// The picker holds an AwaitLeader call with no time limit, so use that only if there is
		// no GiveUp.
		route.AwaitLeader = p.GiveUp.IsZero() && errclass.Is(err, rpctypes.ErrNoLeader)
	}
}

// isNews reports whether Policy.Notify is to hear of an attempt's result.
func isNews(err error) bool {
	if err == nil {
		return true
	}
	return stream.MayPass(err) && !errclass.Inspect(err).Expired
}

func unlessAuthIsOff(err error) error {
	if errclass.Is(err, rpctypes.ErrAuthNotEnabled) {
		return nil
	}
	return err
}

// authenticate makes one attempt to log in. It is the only function that stores a new token. If
// ctx has the record of the call that needs the login, the attempt uses that record, so that the
// call's timeout can say why no endpoint was connected.
func (k *Keeper) authenticate(ctx context.Context, route balancer.Route, u User) (*pb.AuthenticateResponse, error) {
	req, resp := &pb.AuthenticateRequest{Name: u.Name, Password: u.Password}, new(pb.AuthenticateResponse)
	err := k.cfg.Invoke(ctx, route, compat.MethodAuthenticate, req, resp)
	if unlessAuthIsOff(err) == nil {
		k.keep(u, resp.Token, resp.GetHeader().GetClusterId())
		k.cfg.LoggedIn()
	}
	return resp, err
}
