package etcdx

import (
	"context"
	"errors"
	"fmt"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/pool"
)

// finish gives the error of a call the form in which its caller gets it.
func (c *client) finish(call *pool.Call, err error) error {
	if hidden, ok := errors.AsType[*unansweredError](err); ok {
		err = hidden.err
	}
	if c.plainErrors {
		return err
	}
	if errors.Is(err, context.DeadlineExceeded) {
		if dialErr := c.whatBlocked(call); dialErr != nil {
			return dialErr
		}
	}
	return Wrap(err)
}

// whatBlocked explains why call had no connection when its deadline passed. It
// returns nil if it had one, or if nothing is known.
func (c *client) whatBlocked(call *pool.Call) *DialError {
	var dialErr *DialError
	switch {
	case call.Blocked():
		names := []string{call.Endpoint}
		if call.Endpoint == "" {
			names = c.endpoints()
		}
		dialErr = c.dialErrorIfKnown(names, call.BlockedBy(), context.DeadlineExceeded)
	case call.Picks() == 0 && call.Endpoint == "":
		// Another balancer is in use, which keeps no record of calls.
		dialErr = c.dialCauses(context.DeadlineExceeded)
	}
	if dialErr != nil {
		dialErr.sent = call.Picks() > 0 || !call.Blocked()
	}
	return dialErr
}

// present is finish for an error that may be in any spelling.
func (c *client) present(err error) error {
	if c.plainErrors {
		return errclass.Sentinel(err)
	}
	return Wrap(err)
}

// withDialCauses explains a context's error if it is a deadline that passed with
// no connection. It is for calls that have no single record.
func (c *client) withDialCauses(ctxErr error) error {
	if !c.plainErrors && errors.Is(ctxErr, context.DeadlineExceeded) {
		if dialErr := c.dialCauses(ctxErr); dialErr != nil {
			return dialErr
		}
	}
	return ctxErr
}

// timedOut returns the error for something that was retried until its context
// ended with ctxErr. last is the latest failure, or nil.
func (c *client) timedOut(ctxErr error, doing string, last error) error {
	err := c.withDialCauses(ctxErr)
	if last == nil || c.plainErrors || err != context.DeadlineExceeded { //nolint:errorlint // A DialError says enough.
		return err
	}
	return fmt.Errorf("etcdx: %s: %w, after: %w", doing, ctxErr, errclass.Sentinel(last))
}
