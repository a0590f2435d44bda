// Package compat holds each reliance on what clientv3 does but does not promise.
// Each has a test that fails if clientv3 changes.
package compat

import (
	"context"
	"errors"
	"reflect"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
)

// CallOptions returns the options that clientv3 passes with each call, such as
// the message size limits. It keeps them private, but shows them to any stub.
func CallOptions(cli *clientv3.Client) []grpc.CallOption {
	var spy optionSpy
	_, _ = clientv3.NewKVFromKVClient(&spy, cli).Compact(context.Background(), 0)
	return spy.opts
}

type optionSpy struct {
	pb.KVClient
	opts []grpc.CallOption
}

func (s *optionSpy) Compact(_ context.Context, _ *pb.CompactionRequest, opts ...grpc.CallOption) (*pb.CompactionResponse, error) {
	s.opts = opts
	return nil, nil
}

// InsideInterceptor reports whether ctx has passed through one of clientv3's own
// interceptors, which stamp it with the API version. A caller's
// grpc.WithUnaryInterceptor or WithStreamInterceptor displaces those.
func InsideInterceptor(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return len(md[rpctypes.MetadataClientAPIVersionKey]) > 0
}

// Resends reports whether clientv3 answers a failure with this code by sending a
// write of this method again, although its context is alive.
func Resends(method string, code codes.Code) bool {
	switch code {
	case codes.DeadlineExceeded, codes.Canceled:
		return true
	case codes.Unavailable:
		return method == pb.Maintenance_MoveLeader_FullMethodName || method == pb.Maintenance_Alarm_FullMethodName
	default:
		return false
	}
}

// WatchOptions is what the arguments of a Watch call ask for.
type WatchOptions struct {
	Request       *pb.WatchCreateRequest
	CreatedNotify bool
	// LogBacklog is set by WithWatchBufLog.
	LogBacklog bool
}

// ParseWatch applies the options of a Watch call.
func ParseWatch(key string, opts ...clientv3.OpOption) WatchOptions {
	op := clientv3.OpWatch(key, opts...)
	req := &pb.WatchCreateRequest{
		Key:            op.KeyBytes(),
		RangeEnd:       op.RangeBytes(),
		StartRevision:  op.Rev(),
		ProgressNotify: op.IsProgressNotify(),
		PrevKv:         op.IsPrevKV(),
		Fragment:       op.IsFragment(),
	}
	if op.IsFilterPut() {
		req.Filters = append(req.Filters, pb.WatchCreateRequest_NOPUT)
	}
	if op.IsFilterDelete() {
		req.Filters = append(req.Filters, pb.WatchCreateRequest_NODELETE)
	}
	// WithWatchBufLog has no getter. It was given if giving it changes nothing.
	logging := op
	clientv3.WithWatchBufLog()(&logging)
	return WatchOptions{Request: req, CreatedNotify: op.IsCreatedNotify(), LogBacklog: reflect.DeepEqual(op, logging)}
}

// WatchResponse returns a response with this header and these events.
func WatchResponse(header *pb.ResponseHeader, events []*mvccpb.Event) clientv3.WatchResponse {
	return clientv3.WatchResponse{Header: header, Events: events}
}

// FailedWatchResponse returns a watch's last response, whose Err is err.
func FailedWatchResponse(err error) clientv3.WatchResponse {
	if sentinel, ok := err.(rpctypes.EtcdError); ok { //nolint:errorlint // Only the bare value can be rebuilt from its text.
		return clientv3.WatchResponse{Header: &pb.ResponseHeader{}, Canceled: true, CancelReason: sentinel.Error()}
	}
	// Any other error lives in a private field, which only clientv3's watcher
	// can fill. One whose stream does not open does so at once.
	w := clientv3.NewWatchFromWatchClient(&failingWatchClient{err}, nil)
	defer func() { _ = w.Close() }()
	return <-w.Watch(context.Background(), "")
}

type failingWatchClient struct{ err error }

func (f *failingWatchClient) Watch(context.Context, ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	err := f.err
	f.err = errors.New(err.Error()) // should clientv3 try again, it will not on this
	return nil, err
}
