package etcdx_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// These tests are about what clientv3 does only before 3.7: it connects inside
// New, honors grpc.WithBlock, and in 3.5 logs in before a maintenance call.

func blocking(cfg clientv3.Config) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithBlock()) //nolint:staticcheck // Programs still pass it.
	return cfg
}

func TestNewGivesTheCauseAlthoughTheDialBlocks(t *testing.T) {
	t.Parallel()
	cfg := blocking(dialOnly(refuseDial, "etcd-0:2379"))
	cfg.DialTimeout = 2 * time.Second
	err := mustFailNew(t, cfg)
	if _, ok := errors.AsType[*etcdx.DialError](err); !ok || !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %T %v", err, err)
	}
	if state := mustNew(t, cfg, etcdx.WithLazyDial()).ActiveConnection().GetState(); state == connectivity.Ready {
		t.Errorf("with WithLazyDial, the connection is %v", state)
	}
}

func TestWithNoDialTimeoutADialBlocksIfClientv3sDoes(t *testing.T) {
	cfg := blocking(etcdtest.Start(t, etcdtest.Succeed).Config())
	cfg.DialTimeout = 0
	plain, err := clientv3.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = plain.Close() }()
	cli := mustNew(t, cfg)
	if got, want := cli.ActiveConnection().GetState(), plain.ActiveConnection().GetState(); got != want {
		t.Errorf("the connection is %v, and clientv3's %v", got, want)
	}
	// The first probe began before New had a connection to send it on.
	if err := etcdx.CheckQuorum(etcdtest.Context(t, etcdtest.Ample), cli); err != nil {
		t.Error(err)
	}
}

func TestDiagnoseDialsEachEndpointOnceAlthoughTheDialBlocks(t *testing.T) {
	var mu sync.Mutex
	dials := make(map[string]int)
	server := etcdtest.Start(t, etcdtest.Succeed)
	cfg := blocking(dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
		mu.Lock()
		defer mu.Unlock()
		dials[addr]++
		return server.Dial(ctx, addr)
	}, "a:2379", "b:2379", "c:2379"))
	cfg.DialTimeout = etcdtest.Ample
	etcdx.Diagnose(etcdtest.Context(t, etcdtest.Ample), cfg)
	mu.Lock()
	defer mu.Unlock()
	for _, endpoint := range cfg.Endpoints {
		if dials[endpoint] != 1 {
			t.Errorf("%s was dialed %d times", endpoint, dials[endpoint])
		}
	}
}

func TestAMaintenanceCallCarriesTheTokenAndLogsInOnlyIfClientv3Does(t *testing.T) {
	server := etcdtest.Start(t, func(method string, nth int, stream grpc.ServerStream) error {
		switch tokens := metadata.ValueFromIncomingContext(stream.Context(), rpctypes.TokenFieldNameGRPC); {
		case method == compat.MethodAuthenticate:
			return stream.SendMsg(&pb.AuthenticateResponse{Token: "issued"})
		case len(tokens) != 1 || tokens[0] != "issued":
			return rpctypes.ErrGRPCPermissionDenied
		}
		return etcdtest.Succeed(method, nth, stream)
	})
	if _, err := mustNew(t, loginConfig(server)).Status(etcdtest.Context(t, etcdtest.Ample), server.Addr); err != nil {
		t.Error(err)
	}
	ours := server.Count(compat.MethodAuthenticate)
	if _, err := mustNewClientv3(t, loginConfig(server)).Status(etcdtest.Context(t, etcdtest.Ample), server.Addr); err != nil {
		t.Error(err)
	}
	if theirs := server.Count(compat.MethodAuthenticate) - ours; ours > theirs {
		t.Errorf("%d logins, and %d from clientv3", ours, theirs)
	}
}
