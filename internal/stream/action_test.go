package stream

import (
	"io"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
)

func TestEachFailureHasItsAction(t *testing.T) {
	for _, tc := range []struct {
		err        error
		needsLogin bool
		want       Action
	}{
		{err: io.EOF, want: Retry},
		{err: ErrMove, want: Retry},
		{err: status.Error(codes.Unavailable, "any text"), want: Retry},
		{err: status.Error(codes.Internal, "stream terminated by RST_STREAM"), want: Retry},
		{err: status.Error(codes.Canceled, "context canceled"), want: Retry},
		{err: rpctypes.ErrGRPCTimeout, want: Retry},
		{err: rpctypes.ErrGRPCNoLeader, want: NoLeader},
		{err: rpctypes.ErrGRPCInvalidAuthToken, needsLogin: true, want: Login},
		{err: rpctypes.ErrGRPCInvalidAuthToken, want: Fatal},
		{err: rpctypes.ErrGRPCPermissionDenied, want: Fatal},
		{err: status.Error(codes.Unimplemented, "unknown service"), want: Fatal},
		{err: errclass.ErrClusterChanged, want: Fatal},
		{err: errclass.ErrConnClosing, want: Closed},
	} {
		got := ActionFor(tc.err, tc.needsLogin)
		if got != tc.want || got.Retries() != (tc.want != Fatal && tc.want != Closed) {
			t.Errorf("for %v, got action %d, want %d", tc.err, got, tc.want)
		}
	}
}
