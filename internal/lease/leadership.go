package lease

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/stream"
)

// An acknowledgement shows only that a member that took itself for the leader
// renewed the lease, since renewals do not go through raft. A leader that was
// paused and replaced goes on acknowledging after it wakes, until it misses its
// quorum. Its successor restarted the lease's clock at the election, and hears
// nothing of those renewals. The times below hold for etcd's default election
// timeout of 1 s.
const (
	// electionTimeout is about the least time from one leader's election to the next.
	electionTimeout = time.Second
	// leaderGrace is how long after a quorum read a renewal in the same term counts
	// in full. No successor is elected for about an election timeout, and it then
	// extends all leases by another.
	leaderGrace = 1800 * time.Millisecond
	// stepDownAfter is how long a leader can run without a quorum: two election
	// timeouts, and a margin for late ticks.
	stepDownAfter = 3 * time.Second
	// termRetention is how long a term is remembered after it was last seen.
	termRetention = time.Minute

	// checkTimeout ends a quorum read that hangs.
	checkTimeout = 15 * time.Second
	// checkRetry follows a quorum read that failed, and checkPause one that was
	// refused, as by a gateway. Acknowledgements are trusted during that pause.
	checkRetry = 500 * time.Millisecond
	checkPause = 15 * time.Second
)

// leadership works out, from raft terms and times alone, the earliest time from
// which the server can be counting a lease's TTL. The zero value knows nothing.
type leadership struct {
	terms  map[uint64]*term
	newest uint64
	// trustUntil is until when renewals count in full, for want of a way to check.
	trustUntil time.Time
}

type term struct {
	// confirmed is a time at which no later term had a leader.
	confirmed time.Time
	lastAck   time.Time
	// gaps are the recent ones between acknowledgements, each shorter and later
	// than the one before it.
	gaps []gap
}

type gap struct {
	end    time.Time
	length time.Duration
}

func (t *term) lastSeen() time.Time { return latest(t.confirmed, t.lastAck) }

// term returns term n. If that is new, it also returns the one that it follows.
func (p *leadership) term(n uint64, now time.Time) (t, previous *term) {
	if t := p.terms[n]; t != nil {
		return t, nil
	}
	maps.DeleteFunc(p.terms, func(_ uint64, t *term) bool { return now.Sub(t.lastSeen()) > termRetention })
	if p.terms == nil {
		p.terms = make(map[uint64]*term)
	}
	if n > p.newest {
		previous, p.newest = p.terms[p.newest], n
	}
	p.terms[n] = new(term)
	return p.terms[n], previous
}

// confirm notes that a request that took a quorum was sent at sent, and was
// answered in term n.
func (p *leadership) confirm(n uint64, sent, now time.Time) {
	t, _ := p.term(n, now)
	t.confirmed = latest(t.confirmed, sent)
	p.newest = n // which is lower than before, after a restore
}

// confirmedStart returns when the TTL starts, going by quorum reads alone, for a
// renewal that was sent at sent and acknowledged in term n.
func (p *leadership) confirmedStart(n uint64, sent time.Time) time.Time {
	if n == 0 || sent.Before(p.trustUntil) {
		return sent
	}
	var confirmed time.Time
	if t := p.terms[n]; t != nil {
		confirmed = t.confirmed
	}
	return earliest(sent, confirmed.Add(leaderGrace))
}

// acknowledged notes an acknowledgement in term n, and returns when the TTL
// starts. That is sent at the latest.
func (p *leadership) acknowledged(n uint64, sent, now time.Time) time.Time {
	t, previous := p.term(n, now)
	if previous != nil {
		// This leader was elected since, so a successor takes another election.
		t.confirmed = earliest(sent, previous.lastSeen().Add(electionTimeout))
	}
	// A deposed leader overstates a lease by no more than it was paused, and it
	// acknowledges nothing while it is. This keeps leases while reads hang.
	pause := t.longestGap(sent.Add(-stepDownAfter), now)
	return latest(p.confirmedStart(n, sent), sent.Add(-pause))
}

// longestGap notes an acknowledgement, and returns the longest gap between two
// that ended after since.
func (t *term) longestGap(since, now time.Time) time.Duration {
	g := gap{end: now, length: min(now.Sub(t.lastSeen()), seconds(maxTTL))}
	t.lastAck = now
	t.gaps = append(slices.DeleteFunc(t.gaps, func(old gap) bool { return old.length <= g.length || old.end.Before(since) }), g)
	return t.gaps[0].length
}

// leaderChecks is the part of a renewer that makes quorum reads. They go out
// beside the renewals, so they delay nothing, and one serves all leases.
type leaderChecks struct {
	leadership  leadership
	nextCheck   time.Time // renewals sent before this need no new read
	unconfirmed []ack
	checkCtx    context.Context // nil until the first read
	stopChecks  context.CancelFunc
}

// checkLeader starts a quorum read, unless one covers a renewal sent at sent.
func (r *renewer) checkLeader(sent, now time.Time) {
	if r.once || r.halted || sent.Before(r.nextCheck) {
		return
	}
	if r.checkCtx == nil {
		r.checkCtx, r.stopChecks = context.WithCancel(context.Background())
	}
	covers := now.Add(leaderGrace)
	r.nextCheck = covers
	ctx, cancel := context.WithTimeout(r.checkCtx, checkTimeout)
	go func() {
		defer cancel()
		reading, err := r.Client.QuorumRead(ctx)
		r.update(func(done time.Time) {
			switch {
			case err == nil && reading.Term != 0:
				r.leadership.confirm(reading.Term, now, done)
			case err == nil || errors.Is(err, stream.ErrReadRefused):
				r.nextCheck = done.Add(checkPause)
				r.leadership.trustUntil = r.nextCheck
			case r.nextCheck.Equal(covers):
				r.nextCheck = earliest(covers, done.Add(checkRetry))
			}
			r.applyConfirmed(done)
		})
	}()
}

// granted takes a Grant, which needs a quorum, in place of a read.
func (r *renewer) granted(header *pb.ResponseHeader, sent time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.leadership.confirm(header.GetRaftTerm(), sent, time.Now())
	r.nextCheck = latest(r.nextCheck, sent.Add(leaderGrace))
}

// awaitConfirmation keeps a, which does not count in full yet, for the next read.
func (r *renewer) awaitConfirmation(a ack, now time.Time) {
	r.unconfirmed = append(r.unconfirmed, a)
	r.checkLeader(a.sent, now)
}

func (r *renewer) applyConfirmed(now time.Time) {
	var rest []ack
	for _, a := range r.unconfirmed {
		if len(a.lease.listeners) == 0 {
			continue
		}
		start := r.leadership.confirmedStart(a.resp.GetHeader().GetRaftTerm(), a.sent)
		r.extend(a, start, now)
		if start.Before(a.sent) && now.Sub(a.received) < checkTimeout {
			rest = append(rest, a)
		}
	}
	r.unconfirmed = rest
}

// cancelChecks ends the reads in flight, and forgets what earlier ones showed.
func (r *renewer) cancelChecks() {
	if r.stopChecks != nil {
		r.stopChecks()
	}
	r.leaderChecks = leaderChecks{}
}
