package etcdx

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// lapsedWait is how long KeepAlive blocks for a lease whose time has run out by
// this client's count. It is likely gone, but another may have renewed it.
const lapsedWait = time.Second

// A listener is one KeepAlive call.
type listener struct {
	ch          chan *clientv3.LeaseKeepAliveResponse
	slot        *causeSlot
	needsLeader bool
	unhook      func() bool
}

// listen renews the lease now, and from then on until ctx ends.
func (k *keeper) listen(ctx context.Context, id clientv3.LeaseID, buffer int) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	ln := &listener{
		ch:          make(chan *clientv3.LeaseKeepAliveResponse, buffer),
		slot:        claimCauseSlot(ctx),
		needsLeader: requiresLeader(ctx),
	}
	verdict, err := k.join(ctx, id, ln)
	if verdict != nil {
		// An open channel would vouch for a lease that may have expired.
		select {
		case <-verdict:
		case <-ctx.Done():
		}
	}
	return ln.ch, err
}

// join adds ln to the lease, and returns the lease's verdict.
func (k *keeper) join(ctx context.Context, id clientv3.LeaseID, ln *listener) (<-chan struct{}, error) {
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
		l = k.admit(id, now)
	}
	l.listeners = append(l.listeners, ln)
	if ctx.Done() != nil {
		ln.unhook = context.AfterFunc(ctx, func() {
			k.mu.Lock()
			defer k.mu.Unlock()
			k.dismiss(l, nil, func(other *listener) bool { return other == ln })
			k.advance(time.Now())
		})
	}
	k.renew(l, now)
	k.advance(now)
	return l.verdict, nil
}

func (k *keeper) admit(id clientv3.LeaseID, now time.Time) *lease {
	l := &lease{id: id, deadline: now.Add(seconds(maxTTL))}
	if !k.once {
		k.book.enroll(k)
		l.deadline, l.proven = now.Add(k.firstWait), k.book.recall(id)
		switch {
		case l.proven.After(now.Add(calendarStep)):
			l.deadline = earliest(l.deadline, l.proven)
		case !l.proven.IsZero():
			l.deadline, l.verdict = now.Add(lapsedWait), make(chan struct{})
		}
	}
	k.leases[id] = l
	return l
}

// dismiss closes the listeners that match, for the reason why, which is nil if
// they left. A lease with no listener is no longer renewed.
func (k *keeper) dismiss(l *lease, why error, match func(*listener) bool) {
	l.listeners = slices.DeleteFunc(l.listeners, func(ln *listener) bool {
		if !match(ln) {
			return false
		}
		if ln.unhook != nil {
			ln.unhook()
		}
		ln.slot.set(why)
		close(ln.ch)
		return true
	})
	if len(l.listeners) > 0 || k.leases[l.id] != l {
		return
	}
	l.decide()
	k.settle(l)
	delete(k.leases, l.id)
	k.calendar.remove(l)
}

func (k *keeper) drop(l *lease, why error) {
	k.dismiss(l, why, func(*listener) bool { return true })
}

func (k *keeper) dropAll(why error) {
	for _, l := range k.leases {
		k.drop(l, why)
	}
}

// decide ends the wait for a lease that had lapsed.
func (l *lease) decide() {
	if l.verdict != nil {
		close(l.verdict)
		l.verdict = nil
	}
}

// tell passes a renewal to the listeners that have room for it.
func (l *lease) tell(resp *pb.LeaseKeepAliveResponse) {
	out := &clientv3.LeaseKeepAliveResponse{ResponseHeader: resp.Header, ID: l.id, TTL: resp.TTL}
	for _, ln := range l.listeners {
		select {
		case ln.ch <- out:
		default:
		}
	}
}
