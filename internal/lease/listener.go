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

// A listener is one KeepAlive call.
type listener struct {
	ch          chan *clientv3.LeaseKeepAliveResponse
	slot        *stream.CauseSlot
	needsLeader bool
	stop        func() bool
}

// listen renews the lease now, and from then on until ctx ends.
func (k *renewer) listen(ctx context.Context, id clientv3.LeaseID, buffer int) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	ln := &listener{
		ch:          make(chan *clientv3.LeaseKeepAliveResponse, buffer),
		slot:        stream.ClaimCauseSlot(ctx),
		needsLeader: stream.RequiresLeader(ctx),
	}
	resolved, err := k.join(ctx, id, ln)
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
func (k *renewer) join(ctx context.Context, id clientv3.LeaseID, ln *listener) (<-chan struct{}, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.halted {
		close(ln.ch)
		return nil, errHalted
	}
	if ctx.Err() != nil {
		close(ln.ch)
		return nil, nil
	}

	now := time.Now()
	l := k.leases[id]
	if l == nil {
		l = k.addLease(id, now)
	}
	l.listeners = append(l.listeners, ln)
	if ctx.Done() != nil {
		ln.stop = context.AfterFunc(ctx, func() {
			k.mu.Lock()
			defer k.mu.Unlock()
			k.closeListeners(l, nil, func(other *listener) bool { return other == ln })
			k.advance(time.Now())
		})
	}
	k.renew(l, now)
	k.advance(now)
	return l.resolved, nil
}

func (k *renewer) addLease(id clientv3.LeaseID, now time.Time) *lease {
	l := &lease{id: id, deadline: now.Add(seconds(maxTTL))}
	if !k.once {
		k.Registry.add(k)
		l.deadline, l.validUntil = now.Add(k.firstTimeout()), k.Registry.deadline(id)
		switch {
		case l.validUntil.After(now.Add(timerStep)):
			l.deadline = earliest(l.deadline, l.validUntil)
		case !l.validUntil.IsZero():
			l.deadline, l.resolved = now.Add(expiredWait), make(chan struct{})
		}
	}
	k.leases[id] = l
	return l
}

// closeListeners closes the listeners that match, for the reason why, which is nil if
// they left. A lease with no listener is no longer renewed.
func (k *renewer) closeListeners(l *lease, why error, match func(*listener) bool) {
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
	if len(l.listeners) > 0 || k.leases[l.id] != l {
		return
	}
	l.resolve()
	k.clearDue(l)
	delete(k.leases, l.id)
	k.timers.remove(l)
}

func (k *renewer) drop(l *lease, why error) {
	k.closeListeners(l, why, func(*listener) bool { return true })
}

func (k *renewer) dropAll(why error) {
	for _, l := range k.leases {
		k.drop(l, why)
	}
}

// resolve ends the wait for a lease whose time had run out.
func (l *lease) resolve() {
	if l.resolved != nil {
		close(l.resolved)
		l.resolved = nil
	}
}

// deliver passes a renewal to the listeners that have room for it.
func (l *lease) deliver(resp *pb.LeaseKeepAliveResponse) {
	out := &clientv3.LeaseKeepAliveResponse{ResponseHeader: resp.Header, ID: l.id, TTL: resp.TTL}
	for _, ln := range l.listeners {
		select {
		case ln.ch <- out:
		default:
		}
	}
}
