package lease

import (
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/stream"
)

// A follower forwards each renewal to the leader, and waits up to 7 s for one
// that is frozen, even after the election. A new stream then succeeds at once.
// So while the primary stream is late, hedged streams try one renewal each, and
// the first to be answered takes over. The primary stays open until then.
const (
	// hedgeAfter is how long renewals go without any answer before the first hedge.
	// No election ends sooner, and an 800 ms round trip stays below it.
	hedgeAfter = time.Second
	// Hedges follow each other at a tenth of the time that the most urgent lease
	// has left, within these limits.
	minHedgeGap = 250 * time.Millisecond
	maxHedgeGap = 2 * time.Second
	maxHedges   = 12
)

// answerTimeout is how long a stream may go without an answer before it is late.
// One slow answer does not make a slow link.
func (r *renewer) answerTimeout() time.Duration {
	return max(hedgeAfter, 2*min(r.latency[0], r.latency[1]))
}

// hedgeIfLate opens a hedge if it is time for one, and returns when to look
// again, or zero.
func (r *renewer) hedgeIfLate(now time.Time) time.Time {
	newest, prev := r.primary, r.prev
	if len(r.hedges) > 0 {
		newest = r.hedges[len(r.hedges)-1]
	}
	var lateAt time.Time
	if !r.standby {
		lateAt = r.waitingSince.Add(r.answerTimeout())
	}
	at := latest(lateAt, r.hedgeAt)
	if newest != nil {
		if prev = newest.attempt; !newest.opened {
			at = latest(at, newest.began.Add(r.answerTimeout())) // it may be logging in
		}
	}
	if now.Before(at) {
		// The stream may open, so look again no later than a hedge could be due.
		return earliest(at, latest(now.Add(minHedgeGap), lateAt))
	}

	r.hedgeAt = now.Add(minHedgeGap)
	switch {
	case r.late != nil:
		r.tellLate(lateStream{attempt: prev})
		return time.Time{}
	case newest != nil && newest.attempt.Waiting():
		// There is no connection, for this stream or any other.
	case r.Registry.allowHedge(r.Opener, r.once, now):
		r.openHedge(prev, now)
		if !r.once {
			r.hedgeAt = now.Add(min(max(r.mostUrgent().deadline.Sub(now)/10, minHedgeGap), maxHedgeGap))
		}
	}
	return r.hedgeAt
}

// move opens a replacement for from, whose member looks bad. It is outside the
// budget, since another member is known to be healthy.
func (r *renewer) move(from stream.Attempt, now time.Time) {
	recent := func(s *renewalStream) bool { return s.replacement && now.Sub(s.began) < r.answerTimeout() }
	switch {
	case r.late != nil:
		r.tellLate(lateStream{attempt: from, move: true})
	case len(r.leases) > 0 && !slices.ContainsFunc(r.hedges, recent):
		r.openHedge(from, now).replacement = true
	}
}

func (r *renewer) tellLate(late lateStream) {
	select {
	case r.late <- late:
	default:
	}
}

func (r *renewer) openHedge(prev stream.Attempt, now time.Time) *renewalStream {
	if len(r.hedges) == maxHedges {
		// The oldest are the best hope on a slow link, and the newest after an election.
		middle := r.hedges[maxHedges/2]
		r.removeHedge(middle)
		middle.drain()
	}
	s := r.openStream(prev, now, nil)
	s.picksLease = true
	r.hedges = append(r.hedges, s)
	return s
}

func (r *renewer) removeHedge(s *renewalStream) {
	r.hedges = slices.DeleteFunc(r.hedges, func(h *renewalStream) bool { return h == s })
}

// drainHedges ends the hedges, now that the primary has answered. A replacement
// still gets its time to take over.
func (r *renewer) drainHedges(now time.Time) {
	r.hedges = slices.DeleteFunc(r.hedges, func(s *renewalStream) bool {
		if s.replacement && now.Sub(s.began) < drainTimeout {
			return false
		}
		s.drain()
		return true
	})
}
