package compat_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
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

// spyAuth notes how each login looks to package compat, and gives it no token.
type spyAuth struct {
	clientv3.Auth
	logins []string
}

func (a *spyAuth) Authenticate(ctx context.Context, _, _ string) (*clientv3.AuthenticateResponse, error) {
	from := "program"
	if compat.InsideInterceptor(ctx) {
		from = "interceptor"
	} else if compat.InsideMaintenanceDial() {
		from = "maintenance"
	}
	a.logins = append(a.logins, from)
	return &clientv3.AuthenticateResponse{}, nil
}

func (a *spyAuth) expect(t *testing.T, after string, want ...string) {
	t.Helper()
	if !slices.Equal(a.logins, want) {
		t.Errorf("after %s, the logins came from %q, want %q", after, a.logins, want)
	}
	a.logins = nil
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
	auth := new(spyAuth)
	cli.Auth = auth

	openStream(t, cli)
	openStream(t, cli)
	auth.expect(t, "two streams", "interceptor", "interceptor")

	for _, err := range []error{rpctypes.ErrGRPCInvalidAuthToken, rpctypes.ErrGRPCAuthOldRevision, rpctypes.ErrGRPCUserEmpty} {
		refusal.Store(&err)
		_, putErr := cli.Put(t.Context(), "k", "v")
		etcdtest.Check(t, putErr)
		auth.expect(t, err.Error(), "interceptor")
	}

	_, err := cli.Status(t.Context(), "member")
	etcdtest.Check(t, err)
	if strings.HasPrefix(version.Version, "3.5.") {
		auth.expect(t, "Status", "maintenance")
	} else {
		auth.expect(t, "Status")
	}

	_, err = cli.Authenticate(cli.Ctx(), cli.Username, cli.Password)
	etcdtest.Check(t, err)
	auth.expect(t, "the program's own call", "program")

	for _, call := range s.Take() {
		if call.Method == compat.MethodAuthenticate || call.Tokens != nil {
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
