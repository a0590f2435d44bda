package etcdx

import (
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// StatusOf returns the gRPC status that err stands for, in any of the
// spellings that [Classify] accepts.
//
// An error from etcd has the status of its rpctypes sentinel. Nil is OK, the
// context errors get their codes, and a [DialError] is Unavailable. Any other
// error keeps the status that it carries, and is Unknown without one.
func StatusOf(err error) *status.Status {
	if err == nil {
		return status.New(codes.OK, "")
	}
	v := inspect(err)
	if v.known != nil && v.known.fromServer {
		return v.known.status
	}
	if st, ok := status.FromError(err); ok && st.Code() == v.code {
		return st
	}
	return status.New(v.code, err.Error())
}

// Wrap gives an error from etcd its gRPC status, as the client from [New]
// does. Use it for errors that come from elsewhere: a plain clientv3 client,
// WatchResponse.Err or RangeStreamResponse.Err.
//
// The result has the same text, unwraps to err, and matches the rpctypes
// sentinel with errors.Is and errors.As. Wrap returns other errors, nil and
// those that have the right status already as they are.
func Wrap(err error) error {
	v := inspect(err)
	if v.known == nil || !v.known.fromServer || status.Code(err) == v.code {
		return err
	}
	return &statusError{err: err, verdict: v}
}

// statusError is an error from etcd together with its status.
type statusError struct {
	err     error
	verdict verdict
}

func (e *statusError) Error() string              { return e.err.Error() }
func (e *statusError) Unwrap() error              { return e.err }
func (e *statusError) GRPCStatus() *status.Status { return e.verdict.known.status }

// Code is the method that programs look for on an EtcdError.
func (e *statusError) Code() codes.Code { return e.verdict.code }

// Is and As supply the sentinel where err holds only its text.
func (e *statusError) Is(target error) bool {
	sentinel := e.verdict.known.sentinel
	return sentinel != nil && errors.Is(sentinel, target)
}

func (e *statusError) As(target any) bool {
	_, ok := target.(*rpctypes.EtcdError)
	return ok && errors.As(e.verdict.known.sentinel, target)
}

// sentinelOf returns the rpctypes value that err spells, or else err.
func sentinelOf(err error) error {
	if k := inspect(err).known; k != nil && k.sentinel != nil {
		return k.sentinel
	}
	return err
}

// spells reports whether err is any spelling of the rpctypes value sentinel.
func spells(err, sentinel error) bool {
	return errors.Is(sentinelOf(err), rpctypes.Error(sentinel))
}
