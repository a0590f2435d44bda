package etcdx_test

import (
	"cmp"
	"context"
	"io"
	"reflect"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// serveWatches confirms each watch, and sends it one event for each revision
// from its start through last.
func serveWatches(last int64) etcdtest.Handler {
	return func(method string, nth int, stream grpc.ServerStream) error {
		if method != "/etcdserverpb.Watch/Watch" {
			return etcdtest.Succeed(method, nth, stream)
		}
		header := &pb.ResponseHeader{Revision: last}
		for {
			var req pb.WatchRequest
			if err := stream.RecvMsg(&req); err != nil {
				return err
			}
			create := req.GetCreateRequest()
			if create == nil {
				continue
			}
			_ = stream.SendMsg(&pb.WatchResponse{Header: header, WatchId: create.WatchId, Created: true})
			for rev := create.StartRevision; rev <= last; rev++ {
				events := []*mvccpb.Event{{Kv: &mvccpb.KeyValue{Key: create.Key, ModRevision: rev}}}
				_ = stream.SendMsg(&pb.WatchResponse{Header: header, WatchId: create.WatchId, Events: events})
			}
		}
	}
}

// withWatchBufLog is clientv3.WithWatchBufLog, which cannot be named in a test that
// compiles with 3.5. A test in integration/dropin checks that it sets this field.
func withWatchBufLog(t *testing.T) clientv3.OpOption {
	field, ok := reflect.TypeFor[clientv3.Op]().FieldByName("watchBufLogEnabled")
	if !ok {
		t.Skip("WithWatchBufLog is new in clientv3 3.7")
	}
	return func(op *clientv3.Op) {
		*(*bool)(reflect.ValueOf(op).Elem().FieldByIndex(field.Index).Addr().UnsafePointer()) = true
	}
}

func TestOnlyAWatchThatAsksForItLogsItsBacklog(t *testing.T) {
	t.Parallel()
	core, logs := observer.New(zap.InfoLevel)
	cfg := etcdtest.Start(t, serveWatches(1000)).Config()
	cfg.Logger = zap.New(core)
	ctx := etcdtest.Context(t, etcdtest.Ample)
	quiet := mustNew(t, cfg).Watch(ctx, "quiet", clientv3.WithRev(1))
	logged := mustNew(t, cfg).Watch(ctx, "logged", clientv3.WithRev(1), withWatchBufLog(t))

	backlogged := func() []observer.LoggedEntry { return logs.FilterMessageSnippet("backlogged").All() }
	for rev := int64(1); len(backlogged()) == 0; rev++ {
		time.Sleep(100 * time.Millisecond) // the readers are slow
		for _, ch := range []clientv3.WatchChan{quiet, logged} {
			if resp := <-ch; len(resp.Events) != 1 || resp.Events[0].Kv.ModRevision != rev {
				t.Fatalf("got %+v, want revision %d, or a line in the log by now", resp, rev)
			}
		}
	}
	for _, line := range backlogged() {
		if key := line.ContextMap()["range-start"]; key != "logged" {
			t.Errorf("the backlog of %q was logged", key)
		}
	}
}

// A replayedStream is what gRPC makes of a stream whose connection breaks before its
// headers are out: SendMsg returns io.EOF, and yet the message goes out on the next one.
type replayedStream struct{ grpc.ClientStream }

func (s replayedStream) SendMsg(m any) error { return cmp.Or(s.ClientStream.SendMsg(m), io.EOF) }

func TestAStreamThatGRPCHasReopenedGoesOnSending(t *testing.T) {
	t.Parallel()
	cfg := etcdtest.Start(t, serveWatches(1)).Config()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			s, err := open(ctx, desc, cc, method, opts...)
			return replayedStream{s}, err
		}))
	cli, ctx := mustNew(t, cfg), etcdtest.Context(t, etcdtest.Ample)
	for _, key := range []string{"first", "second"} {
		if resp := <-cli.Watch(ctx, key, clientv3.WithRev(1)); len(resp.Events) != 1 {
			t.Fatalf("the %s watch got %+v, want an event", key, resp)
		}
	}
}
