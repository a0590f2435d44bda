package transport

import "context"

// A canceler is context.WithCancel for one call after another. A new context
// costs five allocations, and this costs three, since it keeps its channel and its
// map of children for as long as it is not canceled.
//
// A context from it must not be used after its call, when it may end with a later
// one. gRPC does not, but the caller's interceptors and stats handlers might.
type canceler struct {
	ctx    context.Context
	cancel context.CancelFunc
	unlink func() bool
}

// begin returns a context that ends with parent, or by c.cancel. Either way its
// error is context.Canceled.
func (c *canceler) begin(parent context.Context) context.Context {
	if c.ctx == nil {
		c.ctx, c.cancel = context.WithCancel(context.Background())
	}
	if c.unlink = context.AfterFunc(parent, c.cancel); parent.Err() != nil {
		c.cancel() // AfterFunc would take a moment
	}
	return &cancelerContext{parent, c.ctx}
}

// end must follow each begin, once nothing else can call c.cancel.
func (c *canceler) end() {
	if !c.unlink() || c.ctx.Err() != nil {
		c.ctx = nil
	}
	c.unlink = nil
}

type cancelerContext struct {
	context.Context // for the deadline and the values
	ending          context.Context
}

func (c *cancelerContext) Done() <-chan struct{} { return c.ending.Done() }
func (c *cancelerContext) Err() error            { return c.ending.Err() }

// Value asks ending first, which is how package context finds where to register a
// child. It has no other values.
func (c *cancelerContext) Value(key any) any {
	if v := c.ending.Value(key); v != nil {
		return v
	}
	return c.Context.Value(key)
}
