package lease

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// ErrUncertain is the root package's ErrLeaseUncertain.
var ErrUncertain = errclass.ErrLeaseUncertain

type uncertainError struct{ cause error }

func (e *uncertainError) Error() string        { return ErrUncertain.Error() + ": " + e.cause.Error() }
func (e *uncertainError) Unwrap() error        { return e.cause }
func (e *uncertainError) Is(target error) bool { return target == ErrUncertain }

// Context is the root package's LeaseContext. lease may be any implementation.
func Context(ctx context.Context, c Client, lease clientv3.Lease, id clientv3.LeaseID) (context.Context, context.CancelFunc, error) {
	held, end := context.WithCancelCause(ctx)
	slotted, slot := stream.WithCauseSlot(held)
	renewals, err := lease.KeepAlive(slotted, id)
	h := &holder{c: c, ctx: held, slot: slot, renewals: renewals}
	if err == nil {
		err = h.awaitFirst()
	}
	if err != nil {
		end(err)
		return nil, nil, err
	}
	go func() { end(h.awaitLoss()) }()
	return held, func() { end(nil) }, nil
}

// A holder follows the renewals of one Context call.
type holder struct {
	c        Client
	ctx      context.Context
	slot     *stream.CauseSlot
	renewals <-chan *clientv3.LeaseKeepAliveResponse
	// late fires when the latest response runs out. It is for clientv3's channel, which
	// can close a second later, and is nil for this package's.
	late <-chan time.Time
}

func (h *holder) renewed(resp *clientv3.LeaseKeepAliveResponse) {
	if !h.slot.Claimed() {
		h.late = time.After(seconds(resp.TTL) - expiryMargin)
	}
}

func (h *holder) awaitFirst() error {
	select {
	case resp, ok := <-h.renewals:
		if ok {
			h.renewed(resp)
			return nil
		}
		if err := h.ctx.Err(); err != nil {
			return h.c.ToUserError(err)
		}
		return h.whyClosed()
	case <-time.After(h.c.OpenTimeout()):
		if h.slot.Get() != nil {
			return h.whyClosed()
		}
		return h.uncertain(context.DeadlineExceeded)
	}
}

func (h *holder) awaitLoss() error {
	for {
		select {
		case resp, ok := <-h.renewals:
			if !ok {
				return h.whyClosed()
			}
			h.renewed(resp)
		case <-h.late:
			return h.uncertain(errclass.ErrNotAcknowledged)
		}
	}
}

func (h *holder) whyClosed() error {
	why := h.slot.Get()
	if uncertain, ok := errors.AsType[*uncertainError](why); ok {
		return h.uncertain(uncertain.cause)
	}
	switch {
	case why != nil:
		return h.c.ToUserError(why)
	case h.ctx.Err() != nil:
		return context.Cause(h.ctx)
	// clientv3's channel does not say, but closes this early for few reasons.
	case h.c.Closing():
		return errHalted
	case stream.RequiresLeader(h.ctx) || h.c.DialCauses(nil) != nil:
		return h.uncertain(errclass.ErrNotAcknowledged)
	default:
		return h.c.ToUserError(rpctypes.ErrLeaseNotFound)
	}
}

// uncertain prefers the dial causes to last, if there is no connection.
func (h *holder) uncertain(last error) error {
	var stopped error
	if errors.Is(last, context.DeadlineExceeded) {
		stopped = last
	}
	if dialErr := h.c.DialCauses(stopped); dialErr != nil {
		last = dialErr
	}
	return &uncertainError{h.c.ToUserError(last)}
}
