package etcdx

import (
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
)

// StatusOf returns the gRPC status that err stands for, in any of the
// forms that [Classify] accepts.
//
// An error from etcd has the status of its rpctypes sentinel. Nil is OK, the
// context errors get their codes, and a [DialError] is Unavailable. Any other
// error keeps the status that it carries, and is Unknown without one.
func StatusOf(err error) *status.Status {
	return errclass.Status(err)
}

// Wrap gives an error from etcd its gRPC status, as the client from [New]
// does. Use it for errors that come from elsewhere: a plain clientv3 client,
// WatchResponse.Err or RangeStreamResponse.Err.
//
// The result has the same text, unwraps to err, and matches the rpctypes
// sentinel with errors.Is and errors.As. Wrap returns other errors, nil and
// those that have the right status already as they are.
func Wrap(err error) error {
	return errclass.Wrap(err)
}
