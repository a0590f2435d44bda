package lease

import (
	"context"
	"errors"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// readTimeout ends a quorum read that hangs. Later ones have not waited for it.
	readTimeout = 30 * time.Second
	// maxRereadGap is the longest wait for a reading before the read is repeated.
	maxRereadGap = 2 * time.Second
)

// quorumReads is the state of a renewer's reads. They overlap, like its renewals, so
// that a slow link does not slow their rate.
type quorumReads struct {
	ctx    context.Context
	cancel context.CancelFunc

	latest reading   // the ledger's, as of the last Step
	sent   time.Time // when the latest read was, answered or not
	err    error     // of the latest read that returned
	// needed is the oldest that a reading may be, to serve all acknowledgements.
	needed   time.Time
	rereadAt time.Time
	backoff  retry.Backoff
}

func newQuorumReads() quorumReads {
	ctx, cancel := context.WithCancel(context.Background())
	return quorumReads{ctx: ctx, cancel: cancel, backoff: retry.Backoff{Min: 2 * minReadGap, Max: maxRereadGap}}
}

// lagging reports whether an acknowledgement waits for a reading.
func (q *quorumReads) lagging() bool { return q.latest.sent.Before(q.needed) }

// readBeside makes a read beside a renewal, unless a recent one serves that too.
func (r *renewer) readBeside(l *lease, now time.Time) {
	if now.Sub(latest(r.reads.sent, r.reads.latest.sent)) >= readGap(l.ttl) {
		r.read(now)
		r.reads.rereadAt = now.Add(minReadGap)
	}
}

// rereadIfDue repeats the read while an acknowledgement waits for one. It returns
// when to look again, or zero.
func (r *renewer) rereadIfDue(now time.Time) time.Time {
	if !r.reads.lagging() {
		r.reads.backoff.Reset()
		return time.Time{}
	}
	if !now.Before(r.reads.rereadAt) {
		r.read(now)
		r.reads.rereadAt = now.Add(r.reads.backoff.Next())
	}
	return r.reads.rereadAt
}

func (r *renewer) read(now time.Time) {
	r.reads.sent = now
	ctx, cancel := context.WithTimeout(r.reads.ctx, readTimeout)
	r.crew.Go(func() {
		defer cancel()
		got, err := r.cfg.Client.QuorumRead(ctx)
		// A refusal gives term 0, which confirms every acknowledgement.
		if err == nil || errors.Is(err, stream.ErrReadRefused) {
			r.ledger.read(reading{sent: now, cluster: got.ID, term: got.Term})
			err = nil
		}
		if ctx.Err() == nil {
			r.Update(func() { r.reads.err = err })
		}
	})
}

// takeReading acts on the ledger's latest reading, if that is new. It may also be from
// a Grant, or from another lease client.
func (r *renewer) takeReading(now time.Time) {
	previous := r.reads.latest
	r.reads.latest = r.ledger.latestReading()
	if r.reads.latest == previous {
		return
	}
	for l := range r.unconfirmed {
		r.startIfConfirmed(l, now)
	}
	if r.reads.latest.term == previous.term {
		return
	}
	if previous.term != 0 && !r.silentAt.IsZero() { // the carrier may be waiting for the old leader
		r.silentAt = earliest(r.silentAt, now.Add(minHedgeGap))
	}
	for _, l := range r.leases {
		if l.ttl > 0 && r.reads.latest.outdates(ack{cluster: l.cluster, term: l.term}) {
			r.renew(l, now)
		}
	}
}
