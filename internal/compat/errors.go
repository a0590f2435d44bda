package compat

import (
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// These are the errors that rpctypes lacks in 3.5, or names differently there.
var (
	ErrGRPCNotSupportedForLearner  = serverError(codes.FailedPrecondition, "etcdserver: rpc not supported for learner")
	ErrGRPCClusterIDMismatch       = serverError(codes.FailedPrecondition, "etcdserver: cluster ID mismatch")
	ErrGRPCInvalidClientAPIVersion = serverError(codes.InvalidArgument, "etcdserver: invalid client api version")
	ErrGRPCInvalidSortOption       = serverError(codes.InvalidArgument, "etcdserver: invalid sort option")
)

// TokenAndUserText is the text of ErrMutuallyExclusiveCfg, which 3.7 added.
const TokenAndUserText = "Username/Password and Token configurations are mutually exclusive"

// serverError prefers the code that rpctypes has for text, since clientv3
// compares errors with its own value.
func serverError(code codes.Code, text string) error {
	if known, ok := errors.AsType[rpctypes.EtcdError](rpctypes.Error(errors.New(text))); ok {
		code = known.Code()
	}
	return status.Error(code, text)
}
