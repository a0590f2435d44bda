package etcdx_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
)

// checkCarriesStatus checks every way in which programs look at the error that
// clientv3 would have returned as sentinel.
func checkCarriesStatus(t *testing.T, err error, sentinel rpctypes.EtcdError) {
	t.Helper()
	if err == nil {
		t.Errorf("got no error, want %q", sentinel)
		return
	}
	if st, ok := status.FromError(err); !ok || st.Code() != sentinel.Code() || st.Message() != sentinel.Error() {
		t.Errorf("%T %q has the status %v, want %v", err, err, st, sentinel.Code())
	}
	if err.Error() != sentinel.Error() {
		t.Errorf("the text is %q, want %q", err, sentinel)
	}
	if !errors.Is(err, sentinel) {
		t.Errorf("errors.Is does not match %q", sentinel)
	}
	if got, _ := errors.AsType[rpctypes.EtcdError](err); got != sentinel {
		t.Errorf("errors.As finds %q, want %q", got, sentinel)
	}
	if coded, ok := err.(interface{ Code() codes.Code }); !ok || coded.Code() != sentinel.Code() {
		t.Errorf("%T %q has no Code method that returns %v", err, err, sentinel.Code())
	}
	if got := rpctypes.Error(err); !identical(got, sentinel) {
		t.Errorf("rpctypes.Error returns %T %q, want %q", got, got, sentinel)
	}
}

func etcdErrorOf(err error) rpctypes.EtcdError {
	sentinel, _ := errors.AsType[rpctypes.EtcdError](rpctypes.Error(err))
	return sentinel
}

func TestWrapGivesEveryEtcdErrorItsStatusAndTakesNothingAway(t *testing.T) {
	for _, err := range rpctypesErrors(t) {
		if sentinel := etcdErrorOf(err); sentinel.Code() != codes.OK {
			checkCarriesStatus(t, etcdx.Wrap(sentinel), sentinel)
		}
	}
}

func TestWrapMakesTextMatchItsSentinelAndNoOther(t *testing.T) {
	// This is what WatchResponse.Err makes of a refusal by the server.
	refusedWatch := status.Error(codes.FailedPrecondition, rpctypes.ErrGRPCPermissionDenied.Error())
	for _, err := range []error{
		refusedWatch,
		errors.New("saving: " + rpctypes.ErrPermissionDenied.Error()),
		fmt.Errorf("saving: %w", rpctypes.ErrPermissionDenied),
	} {
		got := etcdx.Wrap(err)
		if got.Error() != err.Error() || !identical(errors.Unwrap(got), err) {
			t.Errorf("Wrap(%q) = %q, which unwraps to %v", err, got, errors.Unwrap(got))
		}
		if status.Code(got) != codes.PermissionDenied || !errors.Is(got, rpctypes.ErrPermissionDenied) || errors.Is(got, rpctypes.ErrAuthFailed) {
			t.Errorf("Wrap(%q) is not just permission denied: code %v", err, status.Code(got))
		}
		if found, _ := errors.AsType[rpctypes.EtcdError](got); !identical(found, rpctypes.ErrPermissionDenied) {
			t.Errorf("errors.As finds %q in Wrap(%q)", found, err)
		}
	}
}

func TestWrapCorrectsAMisleadingCode(t *testing.T) {
	for _, text := range []string{"raft proposal dropped", "not a primary lessor"} {
		err := status.Error(codes.Unknown, text)
		got := etcdx.Wrap(err)
		if status.Code(got) != codes.Unavailable || got.Error() != err.Error() {
			t.Errorf("Wrap(%q) = %q with the code %v", err, got, status.Code(got))
		}
		if found, ok := errors.AsType[rpctypes.EtcdError](got); ok {
			t.Errorf("%q has no sentinel, but errors.As finds %q", text, found)
		}
	}
}

func TestWrapLeavesOtherErrorsAlone(t *testing.T) {
	for _, err := range []error{
		nil, io.EOF, context.Canceled, context.DeadlineExceeded, clientv3.ErrOldCluster,
		rpctypes.ErrGRPCCompacted, etcdx.Wrap(rpctypes.ErrCompacted),
		status.Error(codes.Aborted, "a gateway's own words"), dialErrorOf(errStubRefused),
	} {
		if got := etcdx.Wrap(err); !identical(got, err) {
			t.Errorf("Wrap(%T %v) returned a %T", err, err, got)
		}
	}
}

func TestStatusOfGivesAServerErrorTheStatusOfItsSentinel(t *testing.T) {
	for name, err := range spellingsOf(rpctypes.ErrGRPCCompacted) {
		if got := etcdx.StatusOf(err).Err(); !errors.Is(got, rpctypes.ErrGRPCCompacted) {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestStatusOfKeepsTheWordsOfOtherErrors(t *testing.T) {
	dialErr := dialErrorOf(errStubRefused)
	for _, tc := range []struct {
		err     error
		code    codes.Code
		message string
	}{
		{nil, codes.OK, ""},
		{io.EOF, codes.Unknown, "EOF"},
		{context.Canceled, codes.Canceled, "context canceled"},
		{fmt.Errorf("saving: %w", context.DeadlineExceeded), codes.DeadlineExceeded, "saving: context deadline exceeded"},
		{status.Error(codes.Aborted, "try later"), codes.Aborted, "try later"},
		{dialErr, codes.Unavailable, dialErr.Error()},
	} {
		if st := etcdx.StatusOf(tc.err); st == nil || st.Code() != tc.code || st.Message() != tc.message {
			t.Errorf("StatusOf(%v) = %v, want %v %q", tc.err, st, tc.code, tc.message)
		}
	}
}

func TestStatusOfKeepsDetails(t *testing.T) {
	st, err := status.New(codes.Aborted, "try later").WithDetails(&pb.ResponseHeader{Revision: 7})
	if err != nil {
		t.Fatal(err)
	}
	if got := etcdx.StatusOf(fmt.Errorf("saving: %w", st.Err())).Details(); len(got) != 1 {
		t.Errorf("the details are %v", got)
	}
}
