package transport

import (
	"cmp"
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
	switch {
	case c.opts.PlainErrors:
		return err
	case errors.Is(err, balancer.ErrNoQuorum):
		return c.quorumError(errclass.Heading{Sent: mayHaveBeenSent(call)}, nil)
	case errors.Is(err, context.DeadlineExceeded):
		if why := c.whyLate(call); why != nil {
			return why
		}
	}
	if call.MaybeApplied {
		return errclass.WrapMaybeApplied(err)
	}
	return errclass.Wrap(err)
}

// mayHaveBeenSent reports whether the error of a call that timed out must warn that it may have
// been sent. It must if the record is incomplete, as it always is on a plain clientv3 client.
func mayHaveBeenSent(call *balancer.Call) bool { return call.MaybeApplied || !call.Seen() }

// whyLate explains a deadline that passed with no connection or, on request, with no
// quorum. It returns nil for any other, and if nothing is known.
func (c *Client) whyLate(call *balancer.Call) error {
	h := errclass.Heading{Stopped: context.DeadlineExceeded, Sent: mayHaveBeenSent(call)}
	switch {
	case call.Endpoint != "":
		return c.dialErrorIfKnown(h, withNames(call.BlockedBy(), []string{call.Endpoint}))
	case call.Blocked():
		return cmp.Or(c.dialErrorIfKnown(h, withNames(call.BlockedBy(), c.endpoints())), c.quorumErrorIfWanted(h))
	case call.Conn() == nil: // no record was kept, as under another balancer
		return cmp.Or(c.dialCauses(h), c.quorumErrorIfWanted(h))
	default:
		return c.quorumErrorIfWanted(h)
	}
}

// quorumErrorIfWanted is for a client that is connected, but to no member with a quorum.
func (c *Client) quorumErrorIfWanted(h errclass.Heading) error {
	if c.opts.DeadlineCauses && c.pool.NoQuorum() && anyUsable(c.EndpointStates()) {
		return c.quorumError(h, nil)
	}
	return nil
}

// ToUserError is Finish for an error that has no record, and may be in any form.
func (c *Client) ToUserError(err error) error {
	switch {
	case c.opts.PlainErrors:
		return errclass.Sentinel(c.withoutSecrets(err))
	case err == context.DeadlineExceeded: //nolint:errorlint // One that is wrapped has its explanation.
		return cmp.Or(c.DialCauses(err), c.quorumErrorIfWanted(errclass.Heading{Stopped: err, Sent: true}), err)
	default:
		return errclass.Wrap(c.withoutSecrets(err))
	}
}

// TimedOut returns the error for something that was retried until its context
// ended with ctxErr. last is the latest failure, or nil.
func (c *Client) TimedOut(ctxErr error, doing string, last error) error {
	err := c.ToUserError(ctxErr)
	if last == nil || c.opts.PlainErrors || err != context.DeadlineExceeded { //nolint:errorlint // The causes say enough.
		return err
	}
	return fmt.Errorf("etcdx: %s: %w, after: %w", doing, ctxErr, c.Sanitize(errclass.Sentinel(last)))
}
