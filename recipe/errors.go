package recipe

import (
	"context"
	"errors"
	"fmt"
	"io"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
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
	switch {
	case etcdx.IsTransient(err), interrupted(err), errors.Is(err, etcdx.ErrClusterChanged):
		return true
	case errors.Is(etcdx.Wrap(err), rpctypes.ErrAuthFailed):
		return true // the password worked when the client was made, so it is being rotated
	default:
		return etcdx.StatusOf(err).Code() == codes.Internal || errors.Is(err, io.EOF) // a broken stream
	}
}

// forbidden reports whether etcd itself says that the user lacks a permission.
func forbidden(err error) bool { return errors.Is(etcdx.Wrap(err), rpctypes.ErrPermissionDenied) }

// interrupted reports whether err says only that some context ended. That may
// be the server's or an interceptor's.
func interrupted(err error) bool {
	class := etcdx.Classify(err)
	return class == etcdx.ClassDeadlineExceeded || class == etcdx.ClassCanceled
}

// denied reports whether etcd or a gateway refused the user, or its login.
func denied(err error) bool { return etcdx.Classify(err) == etcdx.ClassDenied }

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

// whyStopped returns the error of a wait that ctx or the closing of c has ended. latest
// is the result of the last attempt, and earlier is that of the one before, or nil.
func whyStopped(ctx context.Context, c *clientv3.Client, latest, earlier error) error {
	switch stop := ended(ctx, c); {
	case !errors.Is(latest, stop):
		latest = fmt.Errorf("%w: last failure: %w", stop, latest)
	case earlier != nil:
		latest = fmt.Errorf("%w, after starting over for: %w", latest, earlier)
	}
	return withCause(ctx, latest)
}

// withCause adds to err the cause of ctx's end, if that says more.
func withCause(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); cause != nil && !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", cause, err)
	}
	return err
}
