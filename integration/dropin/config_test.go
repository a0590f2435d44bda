package dropin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestEveryConfigFieldHasATest(t *testing.T) {
	tests := map[string]func(*testing.T){
		"Endpoints":             TestSetEndpointsMovesTheClient,
		"AutoSyncInterval":      TestAutoSyncLearnsTheOtherMembers,
		"DialTimeout":           TestNewGivesTheCauseOnceTheDialTimeoutHasPassed,
		"DialKeepAliveTime":     TestKeepAlivePingsFindADeadConnectionWithNoStream,
		"DialKeepAliveTimeout":  TestKeepAlivePingsFindADeadConnectionWithNoStream,
		"PermitWithoutStream":   TestKeepAlivePingsFindADeadConnectionWithNoStream,
		"MaxCallSendMsgSize":    TestMessageSizeLimitsHoldForCallsAndWatches,
		"MaxCallRecvMsgSize":    TestMessageSizeLimitsHoldForCallsAndWatches,
		"TLS":                   TestARegeneratedCAFailsNewAtOnce,
		"Username":              TestAPasswordDecidesWhoTheClientIs,
		"Password":              TestAPasswordDecidesWhoTheClientIs,
		"Token":                 TestATokenStandsInForAPassword,
		"RejectOldCluster":      TestRejectOldClusterRefusesOnlyServersBefore36,
		"DialOptions":           TestTheCallersInterceptorsSeeCallsAndStreams,
		"Context":               TestTheConfigsContextIsTheClients,
		"Logger":                TestRetrySettingsReachClientv3,
		"LogConfig":             TestLogConfigBuildsTheLogger,
		"MaxUnaryRetries":       TestRetrySettingsReachClientv3,
		"BackoffWaitBetween":    TestRetrySettingsReachClientv3,
		"BackoffJitterFraction": TestRetrySettingsReachClientv3,
	}
	for field := range reflect.TypeFor[clientv3.Config]().Fields() {
		if tests[field.Name] == nil {
			t.Errorf("nothing tests that Config.%s keeps its meaning", field.Name)
		}
	}
}

func TestTheCallersConfigIsNotModified(t *testing.T) {
	t.Parallel()
	cfg := secured.Get(t).ClientConfig()
	// Spare capacity shows an append in place.
	cfg.Endpoints = append(make([]string, 0, 8), cfg.Endpoints[0], "", " "+cfg.Endpoints[0])
	cfg.DialOptions = append(make([]grpc.DialOption, 0, 8), grpc.WithUserAgent("test"))
	endpoints, options, tls := slices.Clone(cfg.Endpoints[:8]), slices.Clone(cfg.DialOptions[:8]), cfg.TLS.Clone()

	cli := subject.Start(t, cfg)
	kit.Check(t, kit.ErrOf(cli.Status(kit.Bounded(t), cfg.Endpoints[0])))
	kit.Check(t, cli.Sync(kit.Bounded(t)))
	kit.Check(t, cli.Close())
	if !slices.Equal(cfg.Endpoints[:8], endpoints) || !slices.Equal(cfg.DialOptions[:8], options) || !reflect.DeepEqual(cfg.TLS.Clone(), tls) {
		t.Errorf("the config is now %q, %v, %+v", cfg.Endpoints[:8], cfg.DialOptions[:8], cfg.TLS)
	}
}

func TestKeepAlivePingsFindADeadConnectionWithNoStream(t *testing.T) {
	t.Parallel()
	cfg, p := behindProxy(t, single.Get(t).ClientConfig())
	// gRPC allows no shorter time. Its default timeout would add 20 s.
	cfg.DialKeepAliveTime, cfg.DialKeepAliveTimeout, cfg.PermitWithoutStream = 10*time.Second, time.Second, true
	cli := subject.Start(t, cfg, etcdx.WithHealthInterval(0))
	kit.Check(t, kit.ErrOf(cli.Get(kit.Bounded(t), "k")))
	conn := cli.ActiveConnection()
	state := conn.GetState()
	p.Darken()
	if !conn.WaitForStateChange(kit.Within(t, 28*time.Second), state) {
		t.Fatal("the dead connection is still in use")
	}
	kit.CheckWorks(t, cli)
}

func TestMessageSizeLimitsHoldForCallsAndWatches(t *testing.T) {
	t.Parallel()
	c, key, ctx := single.Get(t), kit.Unique(), kit.Bounded(t)
	cfg := c.ClientConfig()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 1000, 2000
	cli := subject.Start(t, cfg)
	put, err := c.Admin().Put(ctx, key, strings.Repeat("v", 3000))
	kit.Check(t, err)

	watched := kit.Receive(t, cli.Watch(ctx, key, clientv3.WithRev(put.Header.Revision)))
	for name, err := range map[string]error{
		"Put":   kit.ErrOf(cli.Put(ctx, key, strings.Repeat("v", 1500))),
		"Get":   kit.ErrOf(cli.Get(ctx, key)),
		"Watch": watched.Err(),
	} {
		if etcdx.StatusOf(err).Code() != codes.ResourceExhausted || etcdx.Classify(err) != etcdx.ClassInvalid || etcdx.MaybeApplied(err) != (name != "Put") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestATokenStandsInForAPassword(t *testing.T) {
	t.Parallel()
	c, ctx := secured.Get(t), kit.Bounded(t)
	cfg := kit.ConfinedUser(t, c)
	key := cfg.Username
	login, err := c.Admin().Authenticate(ctx, cfg.Username, cfg.Password)
	kit.Check(t, err)
	cfg.Username, cfg.Password, cfg.Token = "", "", login.Token

	cli := subject.Start(t, cfg)
	put, err := cli.Put(ctx, key, "v")
	kit.Check(t, err)
	if resp := kit.Receive(t, cli.Watch(ctx, key, clientv3.WithRev(put.Header.Revision))); len(resp.Events) != 1 {
		t.Errorf("the watch gave %v", resp.Err())
	}
	if _, err := cli.Put(ctx, "forbidden", "v"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("got %v", err)
	}
}

func TestTheConfigsContextIsTheClients(t *testing.T) {
	t.Parallel()
	type key struct{}
	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), key{}, "kept"))
	cfg := single.Get(t).ClientConfig()
	cfg.Context = ctx
	cli := subject.Start(t, cfg)
	if cli.Ctx().Value(key{}) != "kept" || cli.Ctx().Err() != nil {
		t.Errorf("the client's context is %v", cli.Ctx())
	}
	cancel()
	if cli.Ctx().Err() == nil {
		t.Error("the client's context outlives the config's")
	}
	kit.CheckWorks(t, cli) // calls with a context of their own go on
}

func TestLogConfigBuildsTheLogger(t *testing.T) {
	t.Parallel()
	cfg, p := behindProxy(t, single.Get(t).ClientConfig())
	logConfig := zap.NewProductionConfig()
	logConfig.OutputPaths = []string{filepath.Join(t.TempDir(), "log")}
	cfg.Logger, cfg.LogConfig = nil, &logConfig
	subject.Start(t, cfg)
	p.Refuse()
	p.Reset()
	kit.Eventually(t, func() error {
		log, err := os.ReadFile(logConfig.OutputPaths[0])
		if !strings.Contains(string(log), "etcdx: member is unreachable") {
			return errors.Join(errors.New("the outage is not in the log"), err)
		}
		return nil
	})
}

func TestRetrySettingsReachClientv3(t *testing.T) {
	t.Parallel()
	var attempts atomic.Int32
	failReads := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if method != pb.KV_Range_FullMethodName || etcdx.IsProbe(ctx) {
			return invoke(ctx, method, req, reply, cc, opts...)
		}
		attempts.Add(1)
		return status.Error(codes.Unavailable, "on purpose")
	}
	core, logs := observer.New(zap.DebugLevel)
	cfg := single.Get(t).ClientConfig()
	cfg.Logger, cfg.DialOptions = zap.New(core), []grpc.DialOption{grpc.WithChainUnaryInterceptor(failReads)}
	cfg.MaxUnaryRetries, cfg.BackoffWaitBetween, cfg.BackoffJitterFraction = 3, 7*time.Millisecond, 0.42

	_, err := subject.Start(t, cfg).Get(kit.Bounded(t), "k")
	pauses := logs.FilterField(zap.Duration("waitBetween", 7*time.Millisecond)).FilterField(zap.Float64("jitterFraction", 0.42))
	if status.Code(err) != codes.Unavailable || attempts.Load() != 3 || pauses.Len() != 2 {
		t.Errorf("got %v after %d attempts and %d such pauses", err, attempts.Load(), pauses.Len())
	}
}
