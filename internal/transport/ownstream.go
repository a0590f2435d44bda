package transport

import (
	"context"
	"path"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// An ownStream marks a stream that etcdx opens. It is a call option for the stream
// interceptor, and a value in the context for the login, to which clientv3 passes nothing else.
type ownStream struct {
	grpc.EmptyCallOption
	c     *Client
	route balancer.Route
	// login says how to get a token. If it is nil, the stream needs none.
	login    *login
	loggedIn atomic.Bool
	token    atomic.Pointer[token] // that it opened with
}

type ownStreamKey struct{}

func (s *ownStream) open(ctx context.Context, method string) (grpc.ClientStream, error) {
	desc := &grpc.StreamDesc{StreamName: path.Base(method), ClientStreams: true, ServerStreams: true}
	opts := append(slices.Clip(compat.CallOptions(s.c.cli.Load())), s)
	return s.c.conn.Load().NewStream(context.WithValue(ctx, ownStreamKey{}, s), desc, method, opts...)
}

// logIn gets the stream its token. It is called at most once.
func (s *ownStream) logIn(ctx context.Context, name, password string) error {
	s.loggedIn.Store(true)
	if s.login == nil {
		return nil
	}
	l := *s.login
	l.name, l.password = name, password
	return errclass.Wrap(clientv3.ContextError(ctx, s.c.ensureToken(ctx, l)))
}

// prepare is for the stream interceptor, by when clientv3 has usually logged in.
func (s *ownStream) prepare(ctx context.Context) (err error) {
	c, cli := s.c, s.c.cli.Load()
	switch {
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case s.loggedIn.Load() || c.cfg.Password == "" || cli.Username == "":
	case c.authIsReplaced():
		c.tokens.current.Store(nil) // clientv3 has got a token elsewhere
	default: // the program has displaced clientv3's interceptor
		err = s.logIn(ctx, cli.Username, cli.Password)
	}
	s.loggedIn.Store(true) // a login that an interceptor makes from here on is its own
	s.token.Store(c.tokens.current.Load())
	return err
}

// invokeAsStream is invoke for what a lease depends on. A stream is the same on the wire,
// and a program's limiter on unary calls cannot hold it up.
func (c *Client) invokeAsStream(ctx context.Context, route balancer.Route, method string, req, reply any) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	own := &ownStream{c: c, route: route, login: new(login)}
	if !c.tokens.load().needsRenewal() {
		own.login = nil // if auth is off, a refusal will say when that has changed
	}
	s, err := own.open(ctx, method)
	if err == nil {
		// RecvMsg gives the reason if either of these fails.
		_ = s.SendMsg(req)
		_ = s.CloseSend()
		err = s.RecvMsg(reply)
	}
	if err == nil {
		_ = s.RecvMsg(new(pb.ResponseHeader)) // io.EOF, without which the call counts as canceled
	}
	return c.withoutSecrets(err)
}

// takeBackToken makes clientv3 forget any token that it has got from Authenticate, and
// would add to a probe. It takes an empty one for each stream of etcdx's, so this opens
// one that has already ended.
func (c *Client) takeBackToken() {
	if !c.tokens.lent.Load() || c.tokens.current.Load() == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	own := &ownStream{c: c}
	_, _ = own.open(balancer.NewInternalCall(ctx), compat.MethodWatch)
	if !own.loggedIn.Load() {
		c.tokens.lent.Store(false) // the program's own parts have kept it from Authenticate
	}
}
