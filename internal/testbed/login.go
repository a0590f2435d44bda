package testbed

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/compat"
)

// maxLogins bounds the logins for one call. One can fall short when the next
// member has yet to apply it.
const maxLogins = 5

// A rootLogin keeps one of the harness's own clients logged in as root.
//
// clientv3's login will not do. It sends the stale token along with Authenticate,
// which etcd 3.4.23 then refuses, so a restart locks the client out for good. It
// also calls Authenticate while auth is off, which would show in the metrics.
type rootLogin struct {
	cluster *Cluster
	token   atomic.Pointer[string]
}

func (c *Cluster) newLogin() *rootLogin {
	l := &rootLogin{cluster: c}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.logins = append(c.logins, l)
	return l
}

// ForgetTokens is for when the raft index goes back. A member does not refuse a
// simple token from a later index, but waits until it has reached that index.
func (c *Cluster) ForgetTokens() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.logins {
		l.token.Store(nil)
	}
}

func (l *rootLogin) dialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(l.unary), grpc.WithChainStreamInterceptor(l.stream)}
}

func (l *rootLogin) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method == compat.MethodAuthenticate {
		return invoke(ctx, method, req, reply, cc, opts...)
	}
	for logins := 0; ; logins++ {
		err := invoke(l.withToken(ctx), method, req, reply, cc, opts...)
		if !needsLogin(err) || logins == maxLogins {
			return err
		}
		if err := l.login(ctx, cc); err != nil {
			return err
		}
	}
}

func (l *rootLogin) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if l.cluster.AuthEnabled() {
		if err := l.login(ctx, cc); err != nil {
			return nil, err
		}
	}
	return open(l.withToken(ctx), desc, cc, method, opts...)
}

func (l *rootLogin) login(ctx context.Context, cc *grpc.ClientConn) error {
	req := &pb.AuthenticateRequest{Name: RootUser, Password: RootPassword}
	resp, err := pb.NewAuthClient(cc).Authenticate(ctx, req, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	l.token.Store(&resp.Token)
	return nil
}

func (l *rootLogin) withToken(ctx context.Context) context.Context {
	token := l.token.Load()
	if token == nil {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, *token)
}

// needsLogin reports whether the server refused a call, unapplied, for its token.
func needsLogin(err error) bool {
	err = rpctypes.Error(err)
	return errors.Is(err, rpctypes.ErrUserEmpty) ||
		errors.Is(err, rpctypes.ErrInvalidAuthToken) ||
		errors.Is(err, rpctypes.ErrAuthOldRevision)
}
