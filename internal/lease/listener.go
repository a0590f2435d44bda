package lease

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

// reportGap is the least time between two reports of losses. They come in bursts,
// and the log gets a line for each report.
const reportGap = 100 * time.Millisecond

// A listener is one KeepAlive call.
type listener struct {
	ch          chan *clientv3.LeaseKeepAliveResponse
	slot        *stream.CauseSlot
	needsLeader bool
	stop        func() bool // undoes the context.AfterFunc
	// settled is set while KeepAlive waits for a first response, or for ch to be closed.
	settled chan struct{}
}

func newListener(ctx context.Context) *listener {
	return &listener{
		ch:          make(chan *clientv3.LeaseKeepAliveResponse, clientv3.LeaseResponseChSize),
		slot:        stream.ClaimCauseSlot(ctx),
		needsLeader: stream.RequiresLeader(ctx),
	}
}

// settle lets KeepAlive return.
func (ln *listener) settle() {
	if ln.settled != nil {
		close(ln.settled)
		ln.settled = nil
	}
}

// join adds ln to a lease until ctx ends, and renews the lease now.
func (r *renewer) join(ctx context.Context, id clientv3.LeaseID, ln *listener) {
	if ctx.Err() != nil {
		close(ln.ch)
		return
	}
	now := time.Now()
	r.takeTenure(now) // the lease's Grant may be a reading
	l := r.leases[id]
	if l == nil {
		l = r.ledger.newLease(id, now, firstTimeout(r.client.DialTimeout()))
		r.leases[id] = l
	}
	l.listeners = append(l.listeners, ln)
	l.offerGrant(ctx, ln)
	ln.stop = context.AfterFunc(ctx, func() { r.Update(func() { r.leave(l, ln, nil) }) })
	if l.firstWait != nil && l.firstWait.blocks {
		ln.settled = make(chan struct{})
	}
	if !l.waiting() {
		r.renew(l, now)
	}
	r.attend(l, now)
}

// leave closes ln's channel, for the reason why, which is nil if its context has ended.
// A lease with no listener is no longer renewed.
func (r *renewer) leave(l *lease, ln *listener, why error) {
	i := slices.Index(l.listeners, ln)
	if i < 0 {
		return
	}
	l.listeners = slices.Delete(l.listeners, i, i+1)
	ln.stop()
	ln.slot.Set(why)
	close(ln.ch)
	ln.settle()
	if l.ended() {
		delete(r.leases, l.id)
		delete(r.starting, l)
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
		ln.settle()
	}
}

// explain tells the listeners why no renewal is coming, or nil once that has passed.
func (l *lease) explain(why error) {
	for _, ln := range l.listeners {
		ln.slot.Set(why)
	}
}

func toClientv3(resp *response) *clientv3.LeaseKeepAliveResponse {
	return &clientv3.LeaseKeepAliveResponse{ResponseHeader: resp.Header, ID: clientv3.LeaseID(resp.ID), TTL: resp.TTL}
}

func (r *renewer) drop(l *lease, why error) {
	for !l.ended() {
		r.leave(l, l.listeners[0], why)
	}
}

// revoked ends a lease that this client has revoked.
func (r *renewer) revoked(id clientv3.LeaseID) {
	if l := r.leases[id]; l != nil {
		r.drop(l, rpctypes.ErrLeaseNotFound)
	}
}

// lostLeader closes the listeners that require a leader.
func (r *renewer) lostLeader(l *lease) {
	for _, ln := range slices.Clone(l.listeners) {
		switch {
		case !ln.needsLeader:
		case len(l.listeners) == 1:
			r.lose(l, errNoLeader)
		default:
			r.leave(l, ln, errNoLeader)
		}
	}
}

// A loss is of the leases that had one cause.
type loss struct {
	why error
	ids []clientv3.LeaseID
}

// lose ends a lease against its holder's will.
func (r *renewer) lose(l *lease, why error) {
	if l.ended() {
		return
	}
	r.drop(l, why)
	text := why.Error()
	r.losses[text] = loss{why, append(r.losses[text].ids, l.id)}
}

// reportIfDue returns when to look again, or zero.
func (r *renewer) reportIfDue(now time.Time) time.Time {
	if len(r.losses) == 0 {
		return time.Time{}
	}
	if now.Before(r.reportAt) {
		return r.reportAt
	}
	r.reportLosses()
	r.reportAt = now.Add(reportGap)
	return time.Time{}
}

func (r *renewer) reportLosses() {
	var about stream.Attempt
	if r.carrier != nil {
		about = r.carrier.stream.Attempt()
	}
	for _, lost := range r.losses {
		r.client.ReportLoss(about, lost.why, lost.ids)
	}
	clear(r.losses)
}
