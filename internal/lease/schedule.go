package lease

import (
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	// expiryMargin is how early a channel closes at least, to allow for a late
	// timer and for the holder's own scheduling. Rounding adds up to a timerStep.
	expiryMargin = 50 * time.Millisecond
	// firstInterval is the time between renewals until one has told the TTL.
	firstInterval = time.Second
	// minInterval is the least time between renewals, however little is left.
	minInterval = 250 * time.Millisecond
	// Renewals go out in batches, and larger ones take less CPU for each. Among at
	// least batchLeases, one with a TTL of batchTTL waits up to batchStep for one.
	batchLeases = 100
	batchTTL    = 10 * time.Second
	batchStep   = 500 * time.Millisecond
	// maxTTL keeps sums of times from overflowing. etcd allows 285 years.
	maxTTL = 100 * 365 * 24 * 60 * 60
)

// expiry returns until when a lease can be relied on, if the server started to
// count its TTL no earlier than start.
func expiry(start time.Time, ttl int64) time.Time {
	return start.Add(seconds(ttl) - expiryMargin)
}

func seconds(ttl int64) time.Duration { return time.Duration(min(ttl, maxTTL)) * time.Second }

// An ack is the server's answer to a renewal.
type ack struct {
	sentRenewal
	received time.Time
	resp     *pb.LeaseKeepAliveResponse
}

// renew sends a renewal of l, and schedules another in case it goes unanswered.
func (r *renewer) renew(l *lease, now time.Time) {
	repeat := l.due && !r.once
	if !l.due {
		l.due = true
		if r.outstanding++; r.outstanding == 1 {
			r.waitingSince = now
		}
	}
	if !repeat || r.primary != nil && r.primary.hasRoom(r.outstanding, l.interval) {
		l.round++
		if r.primary != nil {
			r.primary.enqueue(l)
		}
	}
	r.schedule(l, r.timers.after(now.Add(l.interval), timerStep))
}

// schedule has l looked at again at the given time, or else at its deadline.
func (r *renewer) schedule(l *lease, at time.Duration) {
	r.timers.set(l, min(at, r.timers.before(l.deadline)))
}

func (r *renewer) clearDue(l *lease) {
	if l.due {
		l.due = false
		r.outstanding--
	}
}

// acknowledged applies a to its lease, which may have ended meanwhile.
func (r *renewer) acknowledged(a ack, now time.Time) {
	l, ttl := a.lease, a.resp.TTL
	if a.round == l.round {
		r.clearDue(l)
	}
	if ttl <= 0 {
		r.Registry.forget(l.id)
	}
	switch {
	case r.once:
		if ttl > 0 {
			r.Registry.record(l.id, l.cluster, a.sent, ttl, now)
		}
		r.answerOnce(a)
	case ttl <= 0:
		r.lose(l, rpctypes.ErrLeaseNotFound)
	default:
		start := r.leadership.acknowledged(a.resp.GetHeader().GetRaftTerm(), a.sent, now)
		if start.Before(a.sent) {
			r.awaitConfirmation(a, now)
		}
		if l.resolved == nil && expiry(a.sent, ttl).After(now) {
			l.deliver(a.resp)
		}
		r.extend(a, start, now)
	}
}

// extend moves the deadline of a's lease, given that the server counts its TTL
// from start or later.
func (r *renewer) extend(a ack, start, now time.Time) {
	l, ttl := a.lease, a.resp.TTL
	known := r.Registry.record(l.id, l.cluster, start, ttl, now)
	if len(l.listeners) == 0 {
		return
	}
	validUntil, claimed := expiry(start, ttl), expiry(a.sent, ttl)
	switch {
	case !l.acknowledged:
		// So far the deadline was only a limit on the wait for this answer.
		l.acknowledged = true
		l.deadline = latest(earliest(l.deadline, claimed), known)
	case l.deadline.After(expiry(now, ttl)):
		l.deadline = claimed // the ID has been granted again, with a shorter TTL
	default:
		l.deadline = latest(l.deadline, validUntil)
	}
	if l.resolved != nil && validUntil.After(now) {
		l.deadline = known // and no longer the limit on KeepAlive's wait
		l.deliver(a.resp)
		l.resolve()
	}

	// The next renewal is likely to take as long as this one, and must be answered
	// by the deadline. The time that this leaves is enough for three.
	l.interval = min(max(l.deadline.Sub(a.received)/3, minInterval), seconds(ttl)/3)
	limit := min(2*l.interval, seconds(ttl)/2)
	if start.Before(a.sent) {
		limit = l.interval // the leader is in doubt
	}
	if l.due || a.round != l.round {
		r.schedule(l, l.at)
		return
	}
	// grpc-proxy answers only when its own next renewal is, which it sends at least
	// a third of the TTL after its last answer. Counting from the answer keeps in
	// step with that. Waiting for a large batch would miss it, so slow answers,
	// which are all that shows a proxy, rule that out.
	step := timerStep
	if len(r.leases) >= batchLeases && seconds(ttl) >= batchTTL && now.Sub(r.slowAnswerAt) > time.Minute {
		step = batchStep
	}
	r.schedule(l, min(r.timers.after(a.received.Add(seconds(ttl)/3), step), r.timers.before(a.sent.Add(limit))))
}
