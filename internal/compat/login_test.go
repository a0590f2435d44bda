package compat_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// Package transport takes over clientv3's logins. These tests pin down when and
// how clientv3 makes them.

func TestTheOnlyCallInNewIsTheLoginAndItIsOnTheMainConnection(t *testing.T) {
	var methods []string
	var conn *grpc.ClientConn
	cfg := etcdtest.StartInMemory(t, etcdtest.Succeed).Config(grpc.WithChainUnaryInterceptor(beforeCall(func(_ context.Context, method string, cc *grpc.ClientConn) {
		methods, conn = append(methods, method), cc
	})))
	if connect(t, cfg); len(methods) > 0 {
		t.Errorf("with no password, New called %v", methods)
	}
	if cli := connect(t, withPassword(cfg)); !slices.Equal(methods, []string{compat.MethodAuthenticate}) || conn != cli.ActiveConnection() {
		t.Errorf("New called %v on %p, and the main connection is %p", methods, conn, cli.ActiveConnection())
	}
}

// spyAuth notes the mark in the context of each login, and gives it this token.
type spyAuth struct {
	clientv3.Auth
	token string
	marks []string
}

type markKey struct{}

func (a *spyAuth) Authenticate(ctx context.Context, _, _ string) (*clientv3.AuthenticateResponse, error) {
	mark, _ := ctx.Value(markKey{}).(string)
	a.marks = append(a.marks, mark)
	return &clientv3.AuthenticateResponse{Token: a.token}, nil
}

func TestClientv3LogsInThroughItsAuthFieldAndTakesAnEmptyToken(t *testing.T) {
	var refusal atomic.Pointer[error]
	s := etcdtest.StartInMemory(t, func(method string, nth int, stream grpc.ServerStream) error {
		if err := refusal.Swap(nil); err != nil {
			return *err
		}
		return etcdtest.Succeed(method, nth, stream)
	})
	cli := connect(t, withPassword(s.Config()))
	s.Take()
	auth := &spyAuth{token: "lent"}
	cli.Auth = auth
	openStream(t, cli)
	s.Take()

	// Even a stream that has already ended logs in, and so replaces the token.
	auth.token, auth.marks = "", nil
	ended, cancel := context.WithCancel(context.WithValue(t.Context(), markKey{}, "stream"))
	cancel()
	if _, err := pb.NewWatchClient(cli.ActiveConnection()).Watch(ended); err == nil {
		t.Error("a stream was opened with a context that had ended")
	}
	for _, err := range []error{nil, rpctypes.ErrGRPCInvalidAuthToken, rpctypes.ErrGRPCAuthOldRevision, rpctypes.ErrGRPCUserEmpty} {
		if err != nil {
			refusal.Store(&err)
		}
		_, putErr := cli.Put(context.WithValue(t.Context(), markKey{}, "call"), "k", "v")
		etcdtest.Check(t, putErr)
	}
	if want := []string{"stream", "call", "call", "call"}; !slices.Equal(auth.marks, want) {
		t.Errorf("the logins were for %q, want %q", auth.marks, want)
	}

	for _, call := range s.Take() {
		if call.Method != compat.MethodWatch && (call.Method != compat.MethodPut || call.Tokens != nil) {
			t.Errorf("the server got %s with the tokens %q", call.Method, call.Tokens)
		}
	}
}

func TestAConfigWithATokenSendsItAndNeverLogsIn(t *testing.T) {
	s := etcdtest.StartInMemory(t, etcdtest.Succeed)
	cfg := s.Config()
	if compat.SetToken(&cfg, ""); compat.Token(cfg) != "" || len(cfg.DialOptions) != 1 {
		t.Errorf("an empty token made %+v", cfg)
	}
	if compat.SetToken(&cfg, "t"); compat.Token(cfg) != "t" {
		t.Errorf("the token is %q", compat.Token(cfg))
	}
	_, err := pb.NewKVClient(connect(t, cfg).ActiveConnection()).Put(t.Context(), &pb.PutRequest{})
	etcdtest.Check(t, err)
	if calls := s.Take(); len(calls) != 1 || !slices.Equal(calls[0].Tokens, []string{"t"}) {
		t.Errorf("the server got %v", calls)
	}
}
