// Package compat holds each reliance on what clientv3 does but does not promise,
// and all that differs between clientv3 3.5, 3.6 and 3.7. Each has a test that
// fails if clientv3 changes.
//
// It needs no build tag. To reach a field or method that only some releases have,
// a struct embeds clientv3's type and, one level deeper, a stand-in with the same
// name. Go selects the shallower of the two, which is clientv3's wherever it exists.
package compat

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
)

// CallOptions returns the options that clientv3 passes with each call, such as size limits.
// Workaround: they are private, so this makes a call on a stub that only records them.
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
		return method == MethodMoveLeader || method == MethodAlarm
	default:
		return false
	}
}
