package recipe

import (
	"context"
	"errors"
	"fmt"
	"io"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
)

// A codedError has a gRPC code, from which etcdx.Classify takes its class.
type codedError struct {
	code codes.Code
	text string
}

func (e *codedError) Error() string              { return e.text }
func (e *codedError) GRPCStatus() *status.Status { return status.New(e.code, e.text) }

// errClientClosed has gRPC's text for the case, which makes it etcdx.ClassClosed.
var errClientClosed = &codedError{codes.Canceled, "grpc: the client connection is closing"}

// invalid returns an error for bad input.
func invalid(format string, args ...any) error {
	return &codedError{codes.InvalidArgument, "recipe: " + fmt.Sprintf(format, args...)}
}

func emptyKeyError(what string) error {
	return fmt.Errorf("recipe: %s is empty: %w", what, rpctypes.ErrEmptyKey)
}

// retryable reports whether another attempt may fare better, provided that the
// caller's own context is alive.
func retryable(err error) bool {
	return etcdx.IsTransient(err) || interrupted(err) || errors.Is(err, etcdx.ErrClusterChanged) ||
		etcdx.StatusOf(err).Code() == codes.Internal || errors.Is(err, io.EOF) // a broken stream
}

// interrupted reports whether err says only that some context ended. That may
// be the server's or an interceptor's.
func interrupted(err error) bool {
	class := etcdx.Classify(err)
	return class == etcdx.ClassDeadlineExceeded || class == etcdx.ClassCanceled
}

func leaseGone(err error) bool { return etcdx.Classify(err) == etcdx.ClassLeaseNotFound }

// beyondRenewal reports whether err, from etcdx.LeaseContext, means that the lease
// can never be renewed again. From a watch, ErrClusterChanged can also mean a
// restore, which a lease may survive.
func beyondRenewal(err error) bool {
	return leaseGone(err) || errors.Is(err, etcdx.ErrClusterChanged)
}

// lostHold reports whether err means that a lease or its key can no longer be
// relied on, which starting over can mend.
func lostHold(err error) bool {
	return leaseGone(err) || errors.Is(err, etcdx.ErrLeaseUncertain) || errors.Is(err, errKeyChanged)
}

// withCause adds to err the cause of ctx's end, if that says more.
func withCause(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); cause != nil && !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", cause, err)
	}
	return err
}
