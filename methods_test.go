package etcdx_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// A clientMethod calls one method of a client, and returns how that failed.
type clientMethod func(context.Context, *clientv3.Client) error

// These methods have no error from the server to return. The other tests of
// watches and leases cover them.
var methodsWithoutServerErrors = []string{"Watcher.Close", "Lease.Close", "Watcher.RequestProgress", "Lease.KeepAlive"}

// These report through a response that builds its error from private fields,
// which therefore cannot carry a status.
var methodsWithErrorsInResponses = []string{"Watcher.Watch", "KV.GetStream"}

// For this one clientv3 returns gRPC's error as it is, status included.
const methodWithGRPCErrors = "Maintenance.SnapshotWithVersion"

// clientMethods finds the methods of every service by reflection, so that one
// which clientv3 gains is tested without anyone listing it.
func clientMethods(t *testing.T) map[string]clientMethod {
	methods := make(map[string]clientMethod)
	for service := range reflect.TypeFor[clientv3.Client]().Fields() {
		if !service.Anonymous || service.Type.Kind() != reflect.Interface {
			continue
		}
		for m := range service.Type.Methods() {
			if name := service.Name + "." + m.Name; !slices.Contains(methodsWithoutServerErrors, name) {
				methods[name] = func(ctx context.Context, cli *clientv3.Client) error {
					return callMethod(ctx, reflect.ValueOf(cli).Elem().FieldByIndex(service.Index).MethodByName(m.Name), cli.Endpoints()[0])
				}
			}
		}
	}
	for m := range reflect.TypeFor[clientv3.Txn]().Methods() {
		methods["Txn."+m.Name] = func(ctx context.Context, cli *clientv3.Client) error {
			return callMethod(ctx, reflect.ValueOf(cli.Txn(ctx)).MethodByName(m.Name), "")
		}
	}
	if len(methods) < 45 {
		t.Fatalf("found only %v", slices.Sorted(maps.Keys(methods)))
	}
	return methods
}

// callMethod passes the endpoint for every string, since some are dialled.
func callMethod(ctx context.Context, method reflect.Value, endpoint string) error {
	args := slices.Collect(method.Type().Ins())
	if method.Type().IsVariadic() {
		args = args[:len(args)-1]
	}
	var values []reflect.Value
	for _, arg := range args {
		switch {
		case arg == reflect.TypeFor[context.Context]():
			values = append(values, reflect.ValueOf(ctx))
		case arg == reflect.TypeFor[string]():
			values = append(values, reflect.ValueOf(endpoint))
		case arg == reflect.TypeFor[[]string]():
			values = append(values, reflect.ValueOf([]string{"http://127.0.0.1:2380"}))
		case arg == reflect.TypeFor[clientv3.Op]():
			values = append(values, reflect.ValueOf(clientv3.OpGet("k")))
		case arg.Kind() == reflect.Pointer:
			values = append(values, reflect.New(arg.Elem()))
		default:
			values = append(values, reflect.Zero(arg))
		}
	}
	return failureIn(method.Call(values))
}

// failureIn follows a method's results to where its error comes out.
func failureIn(results []reflect.Value) error {
	if err, ok := reflect.TypeAssert[error](results[len(results)-1]); ok && err != nil {
		return err
	}
	var body io.ReadCloser
	switch result := results[0].Interface().(type) {
	case clientv3.Txn:
		_, err := result.Commit()
		return err
	case clientv3.WatchChan:
		resp := <-result
		return resp.Err()
	case io.ReadCloser:
		body = result
	default:
		// An older clientv3 has no names for these types.
		switch fmt.Sprintf("%T", result) {
		case "clientv3.GetStreamChan":
			var err error
			for resp := range results[0].Seq() {
				held := reflect.New(resp.Type())
				held.Elem().Set(resp)
				err = held.Interface().(interface{ Err() error }).Err()
			}
			return err
		case "*clientv3.SnapshotResponse":
			body = results[0].Elem().FieldByName("Snapshot").Interface().(io.ReadCloser)
		default:
			return fmt.Errorf("no error came out of a %T", result)
		}
	}
	defer func() { _ = body.Close() }()
	_, err := io.ReadAll(body)
	return err
}

func TestEveryMethodReturnsTheServersStatus(t *testing.T) {
	cli := mustNew(t, etcdtest.Start(t, etcdtest.FailAlways(rpctypes.ErrGRPCPermissionDenied)).Config())
	for name, call := range clientMethods(t) {
		t.Run(name, func(t *testing.T) {
			err := call(etcdtest.Context(t, etcdtest.Ample), cli)
			switch {
			case slices.Contains(methodsWithErrorsInResponses, name):
				err = etcdx.Wrap(err)
			case name == methodWithGRPCErrors && errors.Is(err, rpctypes.ErrGRPCPermissionDenied):
				return
			}
			checkCarriesStatus(t, err, etcdErrorOf(rpctypes.ErrPermissionDenied))
		})
	}
}

func TestEveryMethodReturnsClientv3sOwnValueWithPlainErrors(t *testing.T) {
	cli := mustNew(t, etcdtest.Start(t, etcdtest.FailAlways(rpctypes.ErrGRPCPermissionDenied)).Config(), etcdx.WithPlainErrors())
	for name, call := range clientMethods(t) {
		err := call(etcdtest.Context(t, etcdtest.Ample), cli)
		if name == methodWithGRPCErrors && reflect.TypeOf(err) == reflect.TypeOf(rpctypes.ErrGRPCPermissionDenied) {
			err = rpctypes.Error(err)
		}
		if !identical(err, rpctypes.ErrPermissionDenied) {
			t.Errorf("%s returned %T %v", name, err, err)
		}
	}
}

// A cuedContext ends on cue and with any error, which a real deadline cannot.
type cuedContext struct {
	context.Context
	done chan struct{}
	err  error
}

func (c *cuedContext) Done() <-chan struct{} { return c.done }

func (c *cuedContext) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

func TestEveryMethodReturnsTheVerySameContextErrorWhileConnected(t *testing.T) {
	for name, call := range clientMethods(t) {
		if name == "Watcher.Watch" || name == methodWithGRPCErrors {
			continue // clientv3 returns no context error from these
		}
		for _, want := range []error{context.Canceled, context.DeadlineExceeded} {
			t.Run(name+"/"+want.Error(), func(t *testing.T) {
				t.Parallel()
				ctx := &cuedContext{context.Background(), make(chan struct{}), want}
				end := sync.OnceFunc(func() { close(ctx.done) })
				server := etcdtest.Start(t, func(_ string, _ int, stream grpc.ServerStream) error {
					end()
					for stream.RecvMsg(new(pb.StatusRequest)) == nil {
					}
					<-stream.Context().Done()
					return nil
				})
				if err := call(ctx, mustNew(t, server.Config())); !identical(err, want) {
					t.Errorf("got %T %v", err, err)
				}
			})
		}
	}
}

// timeOutEveryMethod calls them all at once on a client that cannot connect.
func timeOutEveryMethod(t *testing.T, check func(name string, err error), opts ...etcdx.Option) {
	cli := mustNew(t, dialOnly(refuseDial, "etcd-0:2379"), opts...)
	ctx := etcdtest.Context(t, 2*time.Second)
	var wg sync.WaitGroup
	for name, call := range clientMethods(t) {
		if name != "Watcher.Watch" {
			wg.Go(func() { check(name, call(ctx, cli)) })
		}
	}
	wg.Wait()
}

func TestEveryMethodExplainsADeadlineThatPassedWithNoConnection(t *testing.T) {
	t.Parallel()
	timeOutEveryMethod(t, func(name string, err error) {
		_, isDialErr := errors.AsType[*etcdx.DialError](err)
		if !isDialErr || !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, syscall.ECONNREFUSED) || etcdx.MaybeApplied(err) {
			t.Errorf("%s returned %T %v", name, err, err)
		}
	})
}

func TestEveryMethodReturnsTheBareDeadlineWithPlainErrors(t *testing.T) {
	t.Parallel()
	timeOutEveryMethod(t, func(name string, err error) {
		if !identical(err, context.DeadlineExceeded) {
			t.Errorf("%s returned %T %v", name, err, err)
		}
	}, etcdx.WithPlainErrors())
}
