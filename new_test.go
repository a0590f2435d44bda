package etcdx_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

type recordedLogs struct{ *observer.ObservedLogs }

func recordLogs(cfg *clientv3.Config) recordedLogs {
	core, logs := observer.New(zap.DebugLevel)
	cfg.Logger = zap.New(core)
	return recordedLogs{logs}
}

// own returns the lines that etcdx wrote, as opposed to clientv3.
func (l recordedLogs) own() (lines []string) {
	for _, e := range l.FilterMessageSnippet("etcdx: ").All() {
		lines = append(lines, fmt.Sprintf("%v %s %v", e.Level, e.Message, e.ContextMap()))
	}
	return lines
}

// configHasToken is false before clientv3 3.7.
var _, configHasToken = reflect.TypeFor[clientv3.Config]().FieldByName("Token")

func TestNewRefusesWhatClientv3Refuses(t *testing.T) {
	one := []string{"127.0.0.1:2379"}
	configs := map[string]clientv3.Config{
		"no endpoints":         {},
		"sends above receives": {Endpoints: one, MaxCallSendMsgSize: 2, MaxCallRecvMsgSize: 1},
		"a bad log config":     {Endpoints: one, LogConfig: &zap.Config{}},
		"a bad dial option":    {Endpoints: one, DialOptions: []grpc.DialOption{grpc.WithDisableServiceConfig(), grpc.WithDefaultServiceConfig("{")}},
	}
	if configHasToken {
		cfg := clientv3.Config{Endpoints: one, Username: "app"}
		compat.SetToken(&cfg, "t")
		configs["a token and a user"] = cfg
	}
	for name, cfg := range configs {
		_, want := clientv3.New(cfg)
		if got := mustFailNew(t, cfg); want == nil || got.Error() != want.Error() {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

func TestBlanksAndEmptyEndpointsAreIgnored(t *testing.T) {
	server := etcdtest.Start(t, etcdtest.Succeed)
	cfg := server.Config()
	cfg.Endpoints = []string{"", " " + server.Addr + "\n", "\t"}
	if got := mustNew(t, cfg).Endpoints(); !slices.Equal(got, []string{server.Addr}) {
		t.Errorf("the endpoints are %q", got)
	}
	cfg.Endpoints = []string{"", " "}
	if err := mustFailNew(t, cfg); !identical(err, clientv3.ErrNoAvailableEndpoints) {
		t.Errorf("with only blanks: %v", err)
	}
}

func TestEveryConstructorGivesErrorsAStatus(t *testing.T) {
	t.Setenv("ETCD_CLIENT_DEBUG", "error")
	server := etcdtest.Start(t, etcdtest.FailAlways(rpctypes.ErrGRPCCompacted))
	for _, construct := range []func() (*clientv3.Client, error){
		func() (*clientv3.Client, error) { return etcdx.NewFromURL("http://" + server.Addr) },
		func() (*clientv3.Client, error) { return etcdx.NewFromURLs([]string{server.Addr, server.Addr}) },
	} {
		cli, err := construct()
		if err != nil {
			t.Fatal(err)
		}
		_, err = cli.Get(etcdtest.Context(t, etcdtest.Ample), "k")
		checkCarriesStatus(t, err, etcdErrorOf(rpctypes.ErrCompacted))
		if err := cli.Close(); err != nil {
			t.Error(err)
		}
	}
}

func TestNewWaitsForAConnectionOnlyWithADialTimeoutAndNoLazyDial(t *testing.T) {
	cfg := dialOnly(refuseDial, "etcd-0:2379")
	plain, err := clientv3.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = plain.Close() }()
	idle := func(cli *clientv3.Client) bool { return cli.ActiveConnection().GetState() == connectivity.Idle }
	// Before 3.7, clientv3 starts to connect in the background.
	if got, want := idle(mustNew(t, cfg)), idle(plain); got != want {
		t.Errorf("with no DialTimeout, idle is %t, and with clientv3 %t", got, want)
	}
	cfg.DialTimeout = etcdtest.Ample
	if got, want := idle(mustNew(t, cfg, etcdx.WithLazyDial())), idle(plain); got != want {
		t.Errorf("with WithLazyDial, idle is %t, and with clientv3 %t", got, want)
	}
	cfg.DialOptions = dialOnly(etcdtest.Start(t, etcdtest.Succeed).Dial).DialOptions
	if state := mustNew(t, cfg).ActiveConnection().GetState(); state != connectivity.Ready {
		t.Errorf("New returned with the connection %v", state)
	}
}

func TestCancelingTheConfigsContextEndsNew(t *testing.T) {
	for _, password := range []string{"", "secret"} {
		ctx, cancel := context.WithCancel(t.Context())
		cfg := dialOnly(func(context.Context, string) (net.Conn, error) {
			cancel()
			return nil, errStubRefused
		}, "etcd-0:2379")
		cfg.Context, cfg.DialTimeout, cfg.Username, cfg.Password = ctx, etcdtest.Ample, "app", password
		if err := mustFailNew(t, cfg); !identical(err, context.Canceled) {
			t.Errorf("with the password %q: got %T %v", password, err, err)
		}
	}
}

func loginConfig(server *etcdtest.Server) clientv3.Config {
	cfg := server.Config()
	cfg.Username, cfg.Password = "app", "secret"
	return cfg
}

func TestNewWaitsOutALeaderChangeDuringLoginAndLogsNoRetry(t *testing.T) {
	for _, failure := range []error{rpctypes.ErrGRPCLeaderChanged, rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCTimeoutDueToLeaderFail} {
		for _, timeout := range []time.Duration{0, etcdtest.Ample} {
			server := etcdtest.Start(t, etcdtest.FailFirst(3, failure))
			cfg := loginConfig(server)
			cfg.DialTimeout = timeout
			logs := recordLogs(&cfg)
			mustNew(t, cfg)
			if n := server.Count(compat.MethodAuthenticate); n != 4 {
				t.Errorf("%v: %d logins, want 4", failure, n)
			}
			if warnings := logs.FilterLevelExact(zap.WarnLevel).All(); len(warnings) > 1 {
				t.Errorf("%v: logged %v", failure, warnings)
			}
		}
	}
}

func TestALoginThatTimesOutSaysWhatItWaitedFor(t *testing.T) {
	t.Parallel()
	cfg := loginConfig(etcdtest.Start(t, etcdtest.FailAlways(rpctypes.ErrGRPCNoLeader)))
	cfg.DialTimeout = 2 * time.Second
	err := mustFailNew(t, cfg)
	checkText(t, err, "etcdx: logging in: context deadline exceeded, after: etcdserver: no leader")
	if !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, rpctypes.ErrNoLeader) || !etcdx.IsLeaderChange(err) {
		t.Errorf("%v does not match both of its parts", err)
	}
}

func TestNewTriesAWrongPasswordOnce(t *testing.T) {
	server := etcdtest.Start(t, etcdtest.FailAlways(rpctypes.ErrGRPCAuthFailed))
	checkCarriesStatus(t, mustFailNew(t, loginConfig(server)), etcdErrorOf(rpctypes.ErrAuthFailed))
	if n := server.Count(compat.MethodAuthenticate); n != 1 {
		t.Errorf("%d logins", n)
	}
	if err := mustFailNew(t, loginConfig(server), etcdx.WithPlainErrors()); !identical(err, rpctypes.ErrAuthFailed) {
		t.Errorf("with plain errors: %T %v", err, err)
	}
}

func TestRejectOldClusterAgreesWithClientv3(t *testing.T) {
	for _, version := range []string{"3.3.27", "3.4.0-rc.1", "3.4.40", "3.5.99", "3.6.0-rc.1", "3.6.0", "3.7.4", "4.0.0", "nonsense", "3.x", "3.9"} {
		cfg := etcdtest.Start(t, func(_ string, _ int, stream grpc.ServerStream) error {
			return stream.SendMsg(&pb.StatusResponse{Version: version})
		}).Config()
		cfg.RejectOldCluster = true
		outcome := func(cli *clientv3.Client, err error) string {
			if err == nil {
				err = cli.Close()
			}
			return fmt.Sprint(err, identical(err, clientv3.ErrOldCluster))
		}
		if got, want := outcome(etcdx.New(cfg)), outcome(clientv3.New(cfg)); got != want {
			t.Errorf("%s: got %s, want %s", version, got, want)
		}
	}
}

func TestAnOutageIsLoggedWhenItBeginsAndEndsAndNotOnEachRetry(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t, etcdtest.Succeed)
	var attempts atomic.Int32
	cfg := dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
		if attempts.Add(1) <= 4 {
			return nil, errStubRefused
		}
		return server.Dial(ctx, addr)
	}, "etcd-0:2379")
	cfg.DialTimeout = etcdtest.Ample
	logs := recordLogs(&cfg)
	cli := mustNew(t, cfg)
	etcdtest.Until(t, "the return is logged", func() bool { return logs.FilterMessageSnippet("back").Len() > 0 })
	if err := cli.Close(); err != nil {
		t.Error(err)
	}
	want := []string{
		"warn etcdx: member is unreachable map[cause:" + refusedText + " endpoint:etcd-0:2379]",
		"info etcdx: member is back map[endpoint:etcd-0:2379]",
	}
	if got := logs.own(); !slices.Equal(got, want) {
		t.Errorf("logged\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestAFailingAutoSyncIsLoggedWhenItBeginsAndEnds(t *testing.T) {
	t.Parallel()
	cfg := dialOnly(etcdtest.Start(t, func(_ string, nth int, stream grpc.ServerStream) error {
		if nth <= 4 {
			return rpctypes.ErrGRPCPermissionDenied
		}
		return stream.SendMsg(&pb.MemberListResponse{Members: []*pb.Member{{Name: "m", ClientURLs: []string{"etcd-0:2379"}}}})
	}).Dial, "etcd-0:2379")
	cfg.AutoSyncInterval = time.Millisecond
	logs := recordLogs(&cfg)
	mustNew(t, cfg)
	etcdtest.Until(t, "the recovery is logged", func() bool { return logs.FilterMessageSnippet("works again").Len() > 0 })
	want := []string{
		"warn etcdx: auto-sync keeps the current endpoints map[error:etcdserver: permission denied]",
		"info etcdx: auto-sync works again map[]",
	}
	if got := logs.own(); !slices.Equal(got, want) {
		t.Errorf("logged\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestEveryMethodFailsAfterClose(t *testing.T) {
	cfg := etcdtest.Start(t, etcdtest.Succeed).Config()
	cfg.MaxUnaryRetries = 1 // clientv3 retries a read even on a closed connection
	cli := mustNew(t, cfg)
	if err := cli.Close(); err != nil {
		t.Fatal(err)
	}
	// clientv3 gives these a connection of their own, which Close does not touch.
	perEndpoint := []string{"Maintenance.Status", "Maintenance.HashKV", "Maintenance.Defragment"}
	for name, call := range clientMethods(t) {
		if slices.Contains(perEndpoint, name) || name == "Watcher.Watch" {
			continue
		}
		if err := call(etcdtest.Context(t, etcdtest.Ample), cli); etcdx.Classify(err) != etcdx.ClassClosed || !clientv3.IsConnCanceled(err) {
			t.Errorf("%s returned %T %v, of class %v", name, err, err, etcdx.Classify(err))
		}
	}
}

// The second Close can stop gRPC before the first has had it close the balancer.
func TestTwoClosesAtOnceLeaveNoGoroutine(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	cfg := dialOnly(func(context.Context, string) (net.Conn, error) { return nil, errStubRefused }, "etcd-0:2379")
	for range 500 {
		cli, err := etcdx.New(cfg)
		if err != nil {
			t.Fatal(err)
		}
		conn := cli.ActiveConnection()
		conn.Connect()
		var closing sync.WaitGroup
		closing.Go(func() { _ = cli.Close() })
		for conn.GetState() != connectivity.Shutdown {
			runtime.Gosched()
		}
		_ = conn.Close() // as a second cli.Close does last
		closing.Wait()
	}
}
