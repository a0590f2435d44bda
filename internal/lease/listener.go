package lease

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

// A listener is one KeepAlive call.
type listener struct {
	lease *lease
	ch    chan *clientv3.LeaseKeepAliveResponse
	slot  *stream.CauseSlot
	stop  func() bool // undoes the context.AfterFunc, if there is one
}

// A start is a lease's state until its listeners have had a first response.
type start struct {
	// grace is how long that response is awaited, if the deadline is sooner or unknown.
	grace time.Time
	// settled, if not nil, is closed with the first response or with the channels.
	// KeepAlive waits for it, since a channel must not be open past the deadline.
	settled chan struct{}
	// resp is the latest acknowledgement, or nil. It waits for a reading sent at needed.
	resp   *response
	needed time.Time
}

// join adds ln to a lease until ctx ends, and renews the lease now. If it returns a
// channel, KeepAlive is to wait for that.
func (r *renewer) join(ctx context.Context, id clientv3.LeaseID, ln *listener) <-chan struct{} {
	if ctx.Err() != nil {
		close(ln.ch)
		return nil
	}
	now := time.Now()
	l := r.leases[id]
	if l == nil {
		l = r.addLease(id, now)
	}
	ln.lease, l.listeners = l, append(l.listeners, ln)
	if stream.RequiresLeader(ctx) {
		r.strict[ln] = struct{}{}
	}
	if ctx.Done() != nil {
		ln.stop = context.AfterFunc(ctx, func() { r.Update(func() { r.leave(ln, nil) }) })
	}
	if !l.waiting() {
		r.renew(l, now)
	}
	if l.start == nil {
		return nil
	}
	return l.start.settled
}

func (r *renewer) addLease(id clientv3.LeaseID, now time.Time) *lease {
	known := r.ledger.lookup(id)
	l := &lease{id: id, cluster: known.cluster, term: known.term, ttl: known.ttl, deadline: known.deadline, start: new(start)}
	switch wait := r.cfg.firstTimeout(); {
	case known.ttl == 0:
		l.start.grace = now.Add(wait)
	case known.deadline.Sub(now) < min(known.ttl/2, wait):
		// An answer may come too late for an open channel, as after a slow Grant, and the
		// lease still be alive: the renewal arrives sooner, or another client has made one.
		l.start.grace, l.start.settled = now.Add(wait), make(chan struct{})
	}
	r.leases[id] = l
	r.schedule.add(l)
	return l
}

func (s *start) answered(a ack, resp *response) {
	s.resp, s.needed = resp, a.sent.Add(-readGap(a.ttl))
	if s.settled == nil && !s.grace.IsZero() { // an open channel waits no longer than the TTL
		s.grace = earliest(s.grace, a.expiry(a.sent))
	}
}

// startIfConfirmed gives the listeners their first response, once it can be relied on.
func (r *renewer) startIfConfirmed(l *lease, now time.Time) {
	if r.reads.latest.sent.Before(l.start.needed) {
		return
	}
	l.deadline = r.ledger.lookup(l.id).deadline
	if l.deadline.After(now) {
		l.deliver(l.start.resp)
		r.settle(l)
		r.schedule.update(l)
	}
}

// settle ends a lease's start.
func (r *renewer) settle(l *lease) {
	if l.start != nil && l.start.settled != nil {
		close(l.start.settled)
	}
	l.start = nil
	delete(r.unconfirmed, l)
}

// leave closes ln's channel, for the reason why, which is nil if its context has ended.
// A lease with no listener is no longer renewed.
func (r *renewer) leave(ln *listener, why error) {
	l := ln.lease
	i := slices.Index(l.listeners, ln)
	if i < 0 {
		return
	}
	l.listeners = slices.Delete(l.listeners, i, i+1)
	delete(r.strict, ln)
	if ln.stop != nil {
		ln.stop()
	}
	ln.slot.Set(why)
	close(ln.ch)
	if l.ended() {
		r.settle(l)
		r.schedule.remove(l)
		delete(r.leases, l.id)
	}
}

func (l *lease) ended() bool { return len(l.listeners) == 0 }

func (r *renewer) drop(l *lease, why error) {
	for !l.ended() {
		r.leave(l.listeners[0], why)
	}
}

// endStrict closes the listeners that require a leader.
func (r *renewer) endStrict() {
	why := &uncertainError{rpctypes.ErrNoLeader}
	for ln := range r.strict {
		r.leave(ln, why)
		if ln.lease.ended() {
			r.addLoss(ln.lease, why)
		}
	}
}

// deliver passes a renewal to the listeners that have room for it.
func (l *lease) deliver(resp *response) {
	out := toClientv3(resp)
	for _, ln := range l.listeners {
		select {
		case ln.ch <- out:
		default:
		}
	}
}

func toClientv3(resp *response) *clientv3.LeaseKeepAliveResponse {
	return &clientv3.LeaseKeepAliveResponse{ResponseHeader: resp.Header, ID: clientv3.LeaseID(resp.ID), TTL: resp.TTL}
}
