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

func begin(ctx context.Context) *balancer.Call {
	return balancer.NewCall(ctx)
}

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
