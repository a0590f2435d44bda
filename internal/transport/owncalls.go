package transport

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/login"
	"github.com/etcdx/etcdx/internal/sidecall"
)

// This file is how logins and side calls reach the connection.

func (c *Client) initOwnCalls() {
	cluster := func() uint64 { return c.pool.Cluster() }
	c.logins = login.NewKeeper(login.Config{
		HasPassword: c.cfg.Username != "" && c.cfg.Password != "",
		Client:      c.cli.Load, Cluster: cluster, Invoke: c.invokeWhenReady, LoggedIn: c.loggedIn, Lifetime: c.lifetime,
	})
	c.Caller = sidecall.New(sidecall.Config{
		Invoke: c.invokeWhenReady, InvokeAsStream: c.invokeAsStream,
		Logins: c.logins, Cluster: cluster, Serves: c.Serves,
	})
}

// Auth returns the client's Auth field, given the service for the program's own calls.
func (c *Client) Auth(service clientv3.Auth) clientv3.Auth { return c.logins.Auth(service, c.Finish) }

// loggedIn implements login.Config.LoggedIn.
func (c *Client) loggedIn() {
	if c.TakeStatusOwed() {
		c.pool.AskStatus()
	}
}

// probe implements balancer.Config.Probe.
func (c *Client) probe(ctx context.Context, conn *balancer.Conn, q health.Question) health.Result {
	select {
	case <-c.dialed:
		return c.Probe(ctx, conn, q)
	case <-ctx.Done():
		return health.Result{}
	}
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
	p := login.Policy{Notify: func(err error) { last = err }}
	if c.cfg.DialTimeout <= 0 {
		p.GiveUp = time.Now().Add(login.Timeout)
	}
	err := c.logins.Ensure(ctx, login.User{Name: c.cfg.Username, Password: c.cfg.Password}, p)
	if err == nil || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return err
	}
	if dialErr := c.DialCauses(ctx.Err()); dialErr != nil {
		return dialErr // even with plain errors
	}
	return c.TimedOut(ctx.Err(), "logging in", last)
}

func (c *Client) invokeWhenReady(ctx context.Context, route balancer.Route, method string, req, reply any) error {
	return c.invoke(c.withLeaderHeader(ctx, route), route, method, req, reply, grpc.WaitForReady(true))
}

// invokeAsStream sends a unary request as a stream. That is the same on the wire, and a
// program's limiter on unary calls cannot hold it up.
func (c *Client) invokeAsStream(ctx context.Context, route balancer.Route, method string, req, reply any) error {
	if c.adopted { // a plain clientv3 client would log in for each stream
		return c.invokeWhenReady(ctx, route, method, req, reply)
	}
	ctx, cancel := context.WithCancel(c.withLeaderHeader(ctx, route))
	defer cancel()
	var policy *login.Policy // nil means no login; if auth has been turned on since, a refusal will show it
	if c.logins.Token().IsStale() {
		policy = &login.Policy{Extra: true}
	}
	s, err := c.logins.NewTicket(policy).Open(ctx, method, &ownStream{route: route})
	if err == nil {
		// RecvMsg gives the reason if either of these fails.
		_ = s.SendMsg(req)
		_ = s.CloseSend()
		err = s.RecvMsg(reply)
	}
	if err != nil {
		return c.withoutSecrets(err)
	}
	_ = s.RecvMsg(new(pb.ResponseHeader)) // io.EOF, without which the call counts as canceled
	if !health.Admits(c.pool.Cluster(), headerOf(reply).Cluster) {
		return errStrayMember
	}
	return nil
}

// withLeaderHeader adds the require-leader header if route asks for it and etcdx's picker, which
// usually adds it, is not in use.
func (c *Client) withLeaderHeader(ctx context.Context, route balancer.Route) context.Context {
	if route.RequireLeader && !c.balanced {
		return clientv3.WithRequireLeader(ctx)
	}
	return ctx
}
