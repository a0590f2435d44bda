package lease

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

// expiredWait is how long KeepAlive blocks for a lease whose time has run out by
// this client's count. It is likely gone, but another may have renewed it.
const expiredWait = time.Second

// A listener is one KeepAlive or KeepAliveOnce call.
type listener struct {
	ch          chan *clientv3.LeaseKeepAliveResponse
	slot        *stream.CauseSlot
	stop        func() bool // undoes the context.AfterFunc, if there is one
	round       uint32      // the lease's, once the call had joined it
	needsLeader bool
}

// listen renews the lease now, and from then on until ctx ends.
func (r *renewer) listen(ctx context.Context, id clientv3.LeaseID, buffer int) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	ln := &listener{
		ch:          make(chan *clientv3.LeaseKeepAliveResponse, buffer),
		slot:        stream.ClaimCauseSlot(ctx),
		needsLeader: stream.RequiresLeader(ctx),
	}
	resolved, err := r.join(ctx, id, ln)
	if resolved != nil {
		// An open channel would report as alive a lease that may have expired.
		select {
		case <-resolved:
		case <-ctx.Done():
		}
	}
	return ln.ch, err
}

// join adds ln to the lease, and returns the lease's resolved channel.
func (r *renewer) join(ctx context.Context, id clientv3.LeaseID, ln *listener) (<-chan struct{}, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.halted {
		close(ln.ch)
		return nil, errHalted
	}
	if ctx.Err() != nil {
		close(ln.ch)
		return nil, nil
	}

	now := time.Now()
	l := r.leases[id]
	if l == nil {
		l = r.addLease(id, now)
	}
	l.listeners = append(l.listeners, ln)
	if ctx.Done() != nil {
		ln.stop = context.AfterFunc(ctx, func() {
			r.update(func(time.Time) { r.closeListeners(l, nil, func(other *listener) bool { return other == ln }) })
		})
	}
	if !l.due || r.once {
		r.renew(l, now)
	}
	ln.round = l.round
	r.slowRetryAt = time.Time{} // this caller may have less time than the others
	r.advance(now)
	return l.resolved, nil
}

func (r *renewer) addLease(id clientv3.LeaseID, now time.Time) *lease {
	validUntil, known := r.Registry.lookup(id)
	l := &lease{id: id, cluster: known.cluster}
	r.leases[id] = l
	if r.once {
		l.interval = seconds(maxTTL)
		l.deadline = now.Add(l.interval)
		return l
	}
	r.Registry.add(r)
	l.interval, l.deadline = firstInterval, now.Add(r.firstTimeout())
	switch {
	case validUntil.After(now.Add(timerStep + known.grantTook*5/4)):
		l.deadline = earliest(l.deadline, validUntil)
	case !validUntil.IsZero():
		// If a renewal takes about as long as the Grant did, its answer comes too late
		// for an open channel. It may still reach the server in time.
		l.deadline = earliest(l.deadline, now.Add(max(expiredWait, 2*known.grantTook)))
		l.interval, l.resolved = minInterval, make(chan struct{})
	}
	return l
}

// closeListeners closes the listeners that match, for the reason why, which is
// nil if they left. A lease with no listener is no longer renewed.
func (r *renewer) closeListeners(l *lease, why error, match func(*listener) bool) {
	l.listeners = slices.DeleteFunc(l.listeners, func(ln *listener) bool {
		if !match(ln) {
			return false
		}
		if ln.stop != nil {
			ln.stop()
		}
		ln.slot.Set(why)
		close(ln.ch)
		return true
	})
	if len(l.listeners) > 0 || r.leases[l.id] != l {
		return
	}
	l.resolve()
	r.clearDue(l)
	delete(r.leases, l.id)
	r.timers.remove(l)
}

func (r *renewer) drop(l *lease, why error) {
	r.closeListeners(l, why, func(*listener) bool { return true })
}

func (r *renewer) dropAll(why error) {
	for _, l := range r.leases {
		r.drop(l, why)
	}
}

// resolve lets the KeepAlive calls that block on l return.
func (l *lease) resolve() {
	if l.resolved != nil {
		close(l.resolved)
		l.resolved = nil
	}
}

// deliver passes a renewal to the listeners that have room for it.
func (l *lease) deliver(resp *pb.LeaseKeepAliveResponse) {
	out := toClientv3(resp)
	for _, ln := range l.listeners {
		select {
		case ln.ch <- out:
		default:
		}
	}
}

func toClientv3(resp *pb.LeaseKeepAliveResponse) *clientv3.LeaseKeepAliveResponse {
	return &clientv3.LeaseKeepAliveResponse{ResponseHeader: resp.Header, ID: clientv3.LeaseID(resp.ID), TTL: resp.TTL}
}
