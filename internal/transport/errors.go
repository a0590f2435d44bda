package transport

import (
	"context"
	"errors"
	"fmt"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
)

// Finish gives the error of a call the form in which its caller gets it.
func (c *Client) Finish(call *balancer.Call, err error) error {
	if hidden, ok := errors.AsType[*finalError](err); ok {
		err = hidden.err
	}
	err = c.withoutSecrets(err)
	if c.opts.PlainErrors {
		return err
	}
	if errors.Is(err, balancer.ErrNoQuorum) {
		return c.quorumError(errclass.Heading{Sent: call.Picks() > 0}, nil)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		// No picks prove something only if the picker saw the latest attempt: it
		// held it, or the member refused it unread.
		seen := call.Blocked() || call.Conn() != nil
		h := errclass.Heading{Stopped: context.DeadlineExceeded, Sent: call.Picks() > 0 || !seen}
		if dialErr := c.whatBlocked(call, h); dialErr != nil {
			return dialErr
		}
		if call.Endpoint == "" && c.lacksQuorum() {
			return c.quorumError(h, nil)
		}
	}
	if call.MaybeApplied {
		return errclass.WrapRepeated(err)
	}
	return errclass.Wrap(err)
}

func (c *Client) lacksQuorum() bool {
	if !c.opts.DeadlineCauses || !c.pool.NoQuorum() {
		return false
	}
	eps, _ := c.pool.Endpoints()
	return anyUsable(eps)
}

// whatBlocked explains why call had no connection when its deadline passed. It
// returns nil if it had one, or if nothing is known.
func (c *Client) whatBlocked(call *balancer.Call, h errclass.Heading) error {
	switch {
	case call.Blocked() && call.Endpoint != "":
		return c.dialErrorIfKnown([]string{call.Endpoint}, call.BlockedBy(), h)
	case call.Blocked():
		return c.dialErrorIfKnown(c.endpoints(), call.BlockedBy(), h)
	case call.Picks() == 0 && call.Endpoint == "":
		return c.dialCauses(h) // another balancer is in use, which keeps no record of calls
	default:
		return nil
	}
}

// ToUserError is Finish for an error that may be in any form, and has no record.
func (c *Client) ToUserError(err error) error {
	err = c.withoutSecrets(err)
	if c.opts.PlainErrors {
		return errclass.Sentinel(err)
	}
	return errclass.Wrap(err)
}

// WithDialCauses explains a context's error, if it is a deadline that passed with
// no connection or, on request, with no quorum.
func (c *Client) WithDialCauses(ctxErr error) error {
	if c.opts.PlainErrors || !errors.Is(ctxErr, context.DeadlineExceeded) {
		return ctxErr
	}
	if dialErr := c.DialCauses(ctxErr); dialErr != nil {
		return dialErr
	}
	if c.lacksQuorum() {
		return c.quorumError(errclass.Heading{Stopped: ctxErr, Sent: true}, nil)
	}
	return ctxErr
}

// TimedOut returns the error for something that was retried until its context
// ended with ctxErr. last is the latest failure, or nil.
func (c *Client) TimedOut(ctxErr error, doing string, last error) error {
	err := c.WithDialCauses(ctxErr)
	if last == nil || c.opts.PlainErrors || err != context.DeadlineExceeded { //nolint:errorlint // The causes say enough.
		return err
	}
	return fmt.Errorf("etcdx: %s: %w, after: %w", doing, ctxErr, c.sanitize(errclass.Sentinel(last)))
}
