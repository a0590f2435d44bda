package errclass

import (
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Status returns the gRPC status that err stands for.
func Status(err error) *status.Status {
	if err == nil {
		return status.New(codes.OK, "")
	}
	v := Inspect(err)
	if v.fromServer() {
		return v.known.status
	}
	if st, ok := status.FromError(err); ok && st.Code() == v.Code {
		return st
	}
	return status.New(v.Code, err.Error())
}

// Wrap gives an error from etcd its status, and returns any other as it is.
func Wrap(err error) error {
	v := Inspect(err)
	if !v.fromServer() || status.Code(err) == v.Code {
		return err
	}
	return &statusError{err: err, class: v}
}

// WrapMaybeApplied is Wrap for a call of which an earlier attempt may have taken effect,
// whatever err says of the last. That effect may even be why etcd refused the last.
func WrapMaybeApplied(err error) error {
	v := Inspect(err)
	if v.MaybeApplied() {
		return Wrap(err)
	}
	v.effect = maybeApplied
	return &statusError{err: err, class: v}
}

// WrapNotApplied is Wrap for work that failed before its write was sent, whatever err says.
func WrapNotApplied(err error) error {
	v := Inspect(err)
	v.effect = notApplied
	return &statusError{err: err, class: v}
}

// statusError is an error together with its status.
type statusError struct {
	err   error
	class Classification
}

func (e *statusError) Error() string              { return e.err.Error() }
func (e *statusError) Unwrap() error              { return e.err }
func (e *statusError) GRPCStatus() *status.Status { return Status(e.err) }

// Code is the method that programs look for on an EtcdError.
func (e *statusError) Code() codes.Code { return e.class.Code }

// Is and As let errors.Is and errors.As find the rpctypes value, even if err has only its text.
func (e *statusError) Is(target error) bool { return errors.Is(Sentinel(e.err), target) }

func (e *statusError) As(target any) bool {
	_, ok := target.(*rpctypes.EtcdError)
	return ok && errors.As(Sentinel(e.err), target)
}

// Sentinel returns the rpctypes value that err stands for, or else err.
func Sentinel(err error) error {
	if k := Inspect(err).known; k != nil && k.sentinel != nil {
		return k.sentinel
	}
	return err
}

// Is reports whether err is one of these rpctypes values, in any form: as that
// value, as its gRPC status, wrapped or flattened to text.
func Is(err error, sentinels ...error) bool {
	err = Sentinel(err)
	return slices.ContainsFunc(sentinels, func(s error) bool { return errors.Is(err, rpctypes.Error(s)) })
}

// RefusedForAuth reports whether etcd itself, and not a gateway, refused a request for
// its token or its user.
func RefusedForAuth(err error) bool {
	v := Inspect(err)
	return (v.Class == Denied || v.Class == StaleToken) && v.ServerText() != ""
}
