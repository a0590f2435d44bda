// Package forward wraps clientv3's service interfaces, to give each call a
// record and each error a last look. That cannot be done in an interceptor,
// because clientv3 strips the status from errors after all of those have run.
//
// The wrappers embed the interfaces, so that programs still build with a
// clientv3 that has gained a method. A test finds such methods. Those that an
// older clientv3 lacks are wrapped in package compat.
package forward

import (
	"context"

	"github.com/etcdx/etcdx/internal/balancer"
)

// Finish turns the error of a failed call into the one that its caller gets.
type Finish func(call *balancer.Call, err error) error

// begin returns the record for a new call.
func begin(ctx context.Context) *balancer.Call {
	growStack(false)
	return balancer.NewCall(ctx)
}

// growStack is a workaround for the cost of Go's stack growth. A call takes a little over 8 kB
// of stack. A new goroutine would get there in three steps, the last of which copies and adjusts
// dozens of frames deep inside gRPC. A large frame here makes that one step, with few frames.
// The caller passes false, so that the array is never filled in.
//
//go:noinline
func growStack(use bool) {
	if use {
		var frame [8 << 10]byte
		keep(frame[:])
	}
}

//go:noinline
func keep([]byte) {}

func (f Finish) end(call *balancer.Call, err error) error {
	if err == nil {
		return nil
	}
	return f(call, err)
}

// hook implements compat.Hook.
func (f Finish) hook(ctx context.Context) (context.Context, func(error) error) {
	call := begin(ctx)
	return call, func(err error) error { return f.end(call, err) }
}

// call0, call1 and call2 forward a method that has so many arguments after the context.

func call0[R any](ctx context.Context, f Finish, method func(context.Context) (R, error)) (R, error) {
	call := begin(ctx)
	resp, err := method(call)
	return resp, f.end(call, err)
}

func call1[A, R any](ctx context.Context, f Finish, method func(context.Context, A) (R, error), a A) (R, error) {
	call := begin(ctx)
	resp, err := method(call, a)
	return resp, f.end(call, err)
}

func call2[A, B, R any](ctx context.Context, f Finish, method func(context.Context, A, B) (R, error), a A, b B) (R, error) {
	call := begin(ctx)
	resp, err := method(call, a, b)
	return resp, f.end(call, err)
}
