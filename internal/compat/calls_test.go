package compat_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/roundrobin"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/serviceconfig"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestCallOptionsHasTheConfigsLimits(t *testing.T) {
	cfg := etcdtest.StartInMemory(t, etcdtest.Succeed).Config()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 11, 22
	want := []grpc.CallOption{grpc.WaitForReady(true), grpc.MaxCallSendMsgSize(11), grpc.MaxCallRecvMsgSize(22)}
	if got := compat.CallOptions(connect(t, cfg)); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestAChainedInterceptorIsInsideClientv3sUnlessThatIsDisplaced(t *testing.T) {
	s := etcdtest.StartInMemory(t, etcdtest.Succeed)
	var inside []bool
	unary := beforeCall(func(ctx context.Context, _ string, _ *grpc.ClientConn) {
		inside = append(inside, compat.InsideInterceptor(ctx))
	})
	stream := func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		inside = append(inside, compat.InsideInterceptor(ctx))
		return streamer(ctx, desc, cc, method, opts...)
	}
	for _, cfg := range []clientv3.Config{
		s.Config(grpc.WithChainUnaryInterceptor(unary), grpc.WithChainStreamInterceptor(stream)),
		s.Config(grpc.WithUnaryInterceptor(unary), grpc.WithStreamInterceptor(stream)),
	} {
		cli := connect(t, cfg)
		_, err := cli.Put(t.Context(), "k", "v")
		etcdtest.Check(t, err)
		openStream(t, cli)
	}
	if want := []bool{true, true, false, false}; !slices.Equal(inside, want) {
		t.Errorf("got %v, want %v", inside, want)
	}
}

// numberingPolicy is round_robin, and numbers the connections that name it.
type numberingPolicy struct {
	balancer.Builder
	parsed, latestUsed atomic.Int32
}

type numberedConfig struct {
	serviceconfig.LoadBalancingConfig
	number int32
}

type numberedBalancer struct {
	balancer.Balancer
	policy *numberingPolicy
}

var numbering = &numberingPolicy{Builder: balancer.Get(roundrobin.Name)}

func init() { balancer.Register(numbering) }

func (*numberingPolicy) Name() string { return "numbering" }

func (p *numberingPolicy) ParseConfig(json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	return numberedConfig{number: p.parsed.Add(1)}, nil
}

func (p *numberingPolicy) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	return numberedBalancer{p.Builder.Build(cc, opts), p}
}

func (b numberedBalancer) UpdateClientConnState(s balancer.ClientConnState) error {
	b.policy.latestUsed.Store(s.BalancerConfig.(numberedConfig).number)
	s.BalancerConfig = nil
	return b.Balancer.UpdateClientConnState(s)
}

// Package balancer tells the main connection from the rest in this way.
func TestTheMainConnectionIsTheFirstToParseTheServiceConfig(t *testing.T) {
	numbering.parsed.Store(0)
	cli := connect(t, etcdtest.StartInMemory(t, etcdtest.Succeed).Config(
		grpc.WithDisableServiceConfig(), grpc.WithDefaultServiceConfig(`{"loadBalancingConfig":[{"numbering":{}}]}`)))
	_, err := cli.Put(t.Context(), "k", "v")
	etcdtest.Check(t, err)
	if n := numbering.latestUsed.Load(); n != 1 {
		t.Errorf("the main connection is number %d", n)
	}
	_, err = cli.Status(t.Context(), "member")
	etcdtest.Check(t, err)
	if n := numbering.latestUsed.Load(); n != 2 {
		t.Errorf("the connection for Status is number %d", n)
	}
}

func TestResendsAgreesWithClientv3OnEveryWrite(t *testing.T) {
	var code atomic.Uint32
	s := etcdtest.StartInMemory(t, func(string, int, grpc.ServerStream) error { return status.Error(codes.Code(code.Load()), "failed") })
	cfg := s.Config()
	cfg.MaxUnaryRetries, cfg.BackoffWaitBetween = 2, time.Nanosecond
	cli := connect(t, cfg)
	writes := make(map[string]bool)
	for _, stub := range []any{
		clientv3.RetryKVClient(cli), clientv3.RetryLeaseClient(cli), clientv3.RetryClusterClient(cli),
		clientv3.RetryMaintenanceClient(cli, cli.ActiveConnection()), clientv3.RetryAuthClient(cli),
	} {
		for _, invoke := range reflect.ValueOf(stub).Methods() {
			if invoke.Type().Out(0).Kind() != reflect.Pointer {
				continue // a stream
			}
			for c := codes.Canceled; c <= codes.Unauthenticated; c++ {
				code.Store(uint32(c))
				invoke.Call([]reflect.Value{reflect.ValueOf(t.Context()), reflect.New(invoke.Type().In(1).Elem())})
				calls := s.Take()
				method := calls[0].Method
				if errclass.ReadOnly(method, nil) || method == compat.MethodLeaseGrant || method == compat.MethodLeaseRevoke {
					break // etcdx lets clientv3 repeat these
				}
				writes[method] = true
				if resent := len(calls) > 1; resent != compat.Resends(method, c) {
					t.Errorf("%s after %v: clientv3 sent it %d times", method, c, len(calls))
				}
			}
		}
	}
	if !writes[compat.MethodPut] || !writes[compat.MethodTxn] || !writes[compat.MethodMoveLeader] || !writes[compat.MethodAlarm] {
		t.Errorf("found only %v", slices.Sorted(maps.Keys(writes)))
	}
}

func TestClientv3TriesAnotherMemberAfterALearnersRefusal(t *testing.T) {
	var refused atomic.Bool
	cfg := etcdtest.StartInMemory(t, func(method string, nth int, stream grpc.ServerStream) error {
		if !refused.Swap(true) {
			return compat.ErrGRPCNotSupportedForLearner
		}
		return etcdtest.Succeed(method, nth, stream)
	}).Config()
	cfg.Endpoints = []string{"learner", "voter"}
	_, err := connect(t, cfg).Put(t.Context(), "k", "v")
	etcdtest.Check(t, err)
}

func TestCheckVersionAgreesWithRejectOldCluster(t *testing.T) {
	for _, version := range []string{"3.3.27", "3.4.0-rc.1", "3.4.0", "3.5.0-rc.1", "3.5.0", "3.6.0-rc.1", "3.6.0", "4.0.0", "3.9", "3.x", "nonsense", ""} {
		cfg := etcdtest.StartInMemory(t, func(_ string, _ int, stream grpc.ServerStream) error {
			return stream.SendMsg(&pb.StatusResponse{Version: version})
		}).Config()
		cfg.RejectOldCluster = true
		cli, want := clientv3.New(cfg)
		if want == nil {
			_ = cli.Close()
		}
		if got := compat.CheckVersion(version); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%q: got %v, want %v", version, got, want)
		}
	}
}

// The root package tests the hooks' errors, with those of every other method.
func TestAHookedSnapshotHasItsBodyWrapped(t *testing.T) {
	cli := connect(t, etcdtest.StartInMemory(t, func(_ string, _ int, stream grpc.ServerStream) error {
		return stream.SendMsg(&pb.SnapshotResponse{Blob: []byte("data")})
	}).Config())
	errHooked := errors.New("hooked")
	hook := func(ctx context.Context) (context.Context, func(error) error) {
		return ctx, func(error) error { return errHooked }
	}
	var wrapped io.ReadCloser
	hooked := compat.HookMaintenance(cli.Maintenance, hook, func(body io.ReadCloser, end func(error) error) io.ReadCloser {
		if err := end(io.ErrUnexpectedEOF); !errors.Is(err, errHooked) {
			t.Errorf("the body's errors become %v", err)
		}
		wrapped = &struct{ io.ReadCloser }{body}
		return wrapped
	})
	method := reflect.ValueOf(&hooked).Elem().MethodByName("SnapshotWithVersion")
	if !method.IsValid() {
		t.Skip("SnapshotWithVersion is new in clientv3 3.6")
	}
	body := method.Call([]reflect.Value{reflect.ValueOf(t.Context())})[0].Elem().FieldByName("Snapshot").Interface().(io.ReadCloser)
	if data, err := io.ReadAll(body); body != wrapped || string(data) != "data" || err != nil {
		t.Errorf("read %q, %v from a %T", data, err, body)
	}
	etcdtest.Check(t, body.Close())
}
