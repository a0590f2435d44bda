package lease

import (
	"errors"
	"time"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// readTimeout ends a quorum read that hangs. Later ones have not waited for it.
	readTimeout = 30 * time.Second
	// A refusal lasts, as a gateway's does and a limiter's need not, once so many reads
	// in a row have met it, over so long. A lease of 2 s can wait no longer.
	lastingRefusals = 3
	lastingRefusal  = time.Second
)

// A refusalRun is quorum reads that were sent one after another, and all refused.
type refusalRun struct {
	first, last time.Time // when they were sent; zero if there has been none
	count       int
}

// add takes a refused read, which followed one that was sent at previous. It reports
// whether the refusal lasts.
func (run *refusalRun) add(sent, previous time.Time) bool {
	if run.count == 0 || !previous.Equal(run.last) {
		*run = refusalRun{first: sent}
	}
	run.last = sent
	run.count++
	return run.count >= lastingRefusals && sent.Sub(run.first) >= lastingRefusal
}

// read starts a quorum read. Reads overlap, like renewals, so that a slow link does not
// slow their rate.
func (r *renewer) read(now time.Time) {
	previous := r.readSent
	r.readSent = now
	go func() {
		ctx, cancel := retry.CancelAfter(r.ctx, readTimeout)
		defer cancel()
		got, err := r.client.QuorumRead(ctx)
		if err == nil {
			r.ledger.read(reading{sent: now, cluster: got.ID, term: got.Term})
		}
		if ctx.Err() == nil {
			r.Update(func() { r.readReturned(now, previous, err) })
		}
	}()
}

func (r *renewer) readReturned(sent, previous time.Time, err error) {
	r.readErr = errclass.Sentinel(err)
	switch {
	case errors.Is(err, stream.ErrReadRefused):
		lasts := r.refusals.add(sent, previous)
		refusedBefore := !r.tenure.sent.IsZero() && r.tenure.term == 0
		if lasts || refusedBefore {
			r.ledger.read(reading{sent: sent})
		}
	case err != nil && !errclass.RefusedForAuth(err): // a stale token says nothing of the leader
		r.ledger.readFailed(sent)
	}
}

// takeTenure acts on the ledger's tenure, if that has changed. Its reading may also be from
// a probe, a Grant or another lease client.
func (r *renewer) takeTenure(now time.Time) {
	if shared := r.client.Cluster(); shared.ProvesTerm && shared.ReadAt.After(r.tenure.sent) {
		r.ledger.read(reading{sent: shared.ReadAt, cluster: shared.ID, term: shared.Term})
	}
	previous := r.tenure
	r.tenure = r.ledger.latestTenure()
	if r.tenure == previous {
		return
	}
	r.readSent = retry.Latest(r.readSent, r.tenure.sent)
	for l := range r.starting {
		r.startIfConfirmed(l, now)
	}
	if r.tenure.term == previous.term {
		return
	}
	if previous.term != 0 && !r.lateAt.IsZero() { // the carrier may be waiting for the old leader
		r.lateAt = retry.Earliest(r.lateAt, now.Add(minHedgeGap))
	}
	for _, l := range r.leases {
		if l.ttl > 0 && r.tenure.outdates(l.ack) {
			r.renew(l, now)
		}
	}
}

// confirm does what is due for a lease whose acknowledgement awaits a quorum read: it
// repeats the read, and earns time meanwhile. It returns when to look again.
func (r *renewer) confirm(l *lease, now time.Time) time.Time {
	if !l.nextRead(r.tenure.reading, r.readSent).After(now) {
		r.read(now)
	}
	next := l.nextRead(r.tenure.reading, r.readSent)
	if !r.canEarn(l) {
		return next
	}
	earnAt := retry.Latest(l.deadline.Add(-l.ttl/2), r.renewed.Add(earningInterval))
	if !earnAt.After(now) {
		r.renew(l, now)
		earnAt = now.Add(earningInterval)
	}
	return retry.Earliest(next, earnAt)
}

// canEarn reports whether further renewals could move l's deadline with no reading.
func (r *renewer) canEarn(l *lease) bool {
	each := pendingEach
	if l.roundTrip < maxEarningGap {
		each++ // on a slow link, it takes that many for two in a row to be close enough
	}
	return r.hasRoom(each) && r.carrier.checksItsDisk() && r.tenure.canEarn(l.ack)
}
