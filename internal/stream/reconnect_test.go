package stream

import (
	"io"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
)

func TestStreamsThatFailTogetherAreNotReopenedTogether(t *testing.T) {
	pauses := make(map[time.Duration]bool)
	for range 10 {
		pauses[new(Backoff).Next(io.EOF, 0, time.Second)] = true
	}
	if len(pauses) < 5 {
		t.Errorf("10 streams paused for %v", pauses)
	}
}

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

func TestBackoffGrowsToItsLimitAndStartsOverAfterASteadyStream(t *testing.T) {
	var b Backoff
	var wait time.Duration
	for range 10 {
		wait = b.Next(io.EOF, steadyAfter, time.Second)
	}
	if wait < time.Second/2 || wait > time.Second {
		t.Errorf("after ten short-lived streams, the wait is %v", wait)
	}
	if wait = b.Next(io.EOF, 2*steadyAfter, time.Second); wait > FirstBackoff {
		t.Errorf("after a steady stream, the wait is %v", wait)
	}
}

func TestBackoffStaysShortForTheLengthOfAnElection(t *testing.T) {
	var b Backoff
	for total := time.Duration(0); total < electionLength; {
		wait := b.Next(rpctypes.ErrGRPCNoLeader, 0, time.Minute)
		if total += wait; wait > electionBackoff {
			t.Fatalf("%v into the election, the wait is %v", total, wait)
		}
	}
	if wait := b.Next(rpctypes.ErrGRPCNoLeader, 0, time.Minute); wait < electionBackoff {
		t.Errorf("after the election should have ended, the wait is %v", wait)
	}
}
