package etcdx

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
)

// ErrLeaseUncertain means that a lease was not renewed in time, so that the
// server may free it at any moment. The error that matches it also wraps the
// last failure, and has that failure's [Class].
var ErrLeaseUncertain = errors.New("etcdx: lease can no longer be relied on")

type uncertainError struct{ cause error }

func (e *uncertainError) Error() string        { return ErrLeaseUncertain.Error() + ": " + e.cause.Error() }
func (e *uncertainError) Unwrap() error        { return e.cause }
func (e *uncertainError) Is(target error) bool { return target == ErrLeaseUncertain }

// LeaseContext keeps a lease alive, and returns a context that ends when the
// lease can no longer be relied on. Work that the lease guards should run under
// that context. Calling cancel stops the renewals, and does not revoke the lease.
//
// It returns after a first renewal, or with an error if there is none within
// DialTimeout, or 5 s if that is unset. Afterwards context.Cause gives one of:
//
//   - rpctypes.ErrLeaseNotFound: the lease expired or was revoked.
//   - rpctypes.ErrPermissionDenied: this user may not renew it.
//   - [ErrLeaseUncertain], wrapping the last failure.
//   - clientv3.ErrKeepAliveHalted: the client was closed.
//   - The cause of ctx, or context.Canceled after cancel.
//
// It goes through c.Lease. If that is clientv3's own, the TTL is counted from
// each reply, and so the context may end a round trip too late.
func LeaseContext(ctx context.Context, c *clientv3.Client, id clientv3.LeaseID) (context.Context, context.CancelFunc, error) {
	held, end := context.WithCancelCause(ctx)
	slotted, slot := withCauseSlot(held)
	h := &holder{c: clientOf(c), ctx: held, slot: slot}
	var err error
	if h.renewals, err = c.KeepAlive(slotted, id); err == nil {
		err = h.awaitFirst()
	}
	if err != nil {
		end(err)
		return nil, nil, err
	}
	go func() { end(h.awaitLoss()) }()
	return held, func() { end(nil) }, nil
}

// A holder follows the renewals of one LeaseContext.
type holder struct {
	c        *client
	ctx      context.Context
	slot     *causeSlot
	renewals <-chan *clientv3.LeaseKeepAliveResponse
	ttl      int64
}

func (h *holder) awaitFirst() error {
	select {
	case resp, ok := <-h.renewals:
		if ok {
			h.ttl = resp.TTL
			return nil
		}
		if err := h.ctx.Err(); err != nil {
			return h.c.withDialCauses(err)
		}
		return h.whyClosed()
	case <-time.After(h.c.openTimeout()):
		return h.uncertain(context.DeadlineExceeded)
	}
}

func (h *holder) awaitLoss() error {
	if h.slot.claimed.Load() {
		for range h.renewals {
		}
		return h.whyClosed()
	}
	// clientv3's channel can close a second late.
	late := time.NewTimer(seconds(h.ttl) - expiryMargin)
	defer late.Stop()
	for {
		select {
		case resp, ok := <-h.renewals:
			if !ok {
				return h.whyClosed()
			}
			late.Reset(seconds(resp.TTL) - expiryMargin)
		case <-late.C:
			return h.uncertain(errclass.ErrNotAcknowledged)
		}
	}
}

func (h *holder) whyClosed() error {
	why := h.slot.get()
	if lapsed, ok := errors.AsType[*uncertainError](why); ok {
		return h.uncertain(lapsed.cause)
	}
	switch {
	case why != nil:
		return h.c.present(why)
	case h.ctx.Err() != nil:
		return context.Cause(h.ctx)
	// clientv3's channel does not say, but closes this early for few reasons.
	case h.c.isClosing():
		return errHalted
	case requiresLeader(h.ctx) || h.c.dialCauses(nil) != nil:
		return h.uncertain(errclass.ErrNotAcknowledged)
	default:
		return h.c.present(rpctypes.ErrLeaseNotFound)
	}
}

// uncertain prefers the dial causes to last, if there is no connection.
func (h *holder) uncertain(last error) error {
	var stopped error
	if errors.Is(last, context.DeadlineExceeded) {
		stopped = last
	}
	if dialErr := h.c.dialCauses(stopped); dialErr != nil {
		last = dialErr
	}
	return &uncertainError{h.c.present(last)}
}
