package lease

import (
	"cmp"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// stuckAfter is how long renewals go without any answer before a hedge is
	// sent. No election ends sooner, and an 800 ms round trip stays below it.
	stuckAfter = time.Second
	// Hedges follow each other at a tenth of the time that the most urgent lease
	// has left, within these limits.
	minHedgeGap = 250 * time.Millisecond
	maxHedgeGap = time.Second
	maxHedges   = 6
	// idleAfter keeps a stream open between one short session and the next.
	idleAfter = time.Second
	// maxBackoff leaves a 5 s lease several attempts.
	maxBackoff = 500 * time.Millisecond
	// maxStaleRefusals is how many logins in a row KeepAliveOnce may call for.
	maxStaleRefusals = 8
)

// renewals is the part of a renewer that gets renewals through.
//
// They all go over the primary stream. A follower forwards each to the leader,
// and waits up to 7 s for one that is frozen, even after the election; a new
// stream then succeeds at once. So while the primary is stuck, hedges try one
// renewal each on streams of their own, and the first to be answered takes
// over. The primary stays open meanwhile, since it may only be slow.
type renewals struct {
	primary *renewalStream
	hedges  []*renewalStream

	outstanding int       // leases that are due
	since       time.Time // when the wait for the next answer began
	latency     [2]time.Duration
	idleSince   time.Time

	retryAt time.Time      // no primary is opened before this
	hedgeAt time.Time      // nor a hedge before this
	prev    stream.Attempt // what the next stream follows
	stale   int            // refusals in a row that called for a login

	lastErr error // nil while all is well
	leader  stream.LeaderWait
}

// renew makes l due.
func (k *renewer) renew(l *lease, now time.Time) {
	if l.due {
		return
	}
	l.due = true
	l.round++
	k.timers.before(l, l.deadline)
	if k.outstanding++; k.outstanding == 1 {
		k.since = now
	}
	if k.primary != nil {
		k.primary.enqueue(l)
	}
}

// clearDue makes l no longer due. The caller reschedules it.
func (k *renewer) clearDue(l *lease) {
	if l.due {
		l.due = false
		k.outstanding--
	}
}

// dueLeases returns the leases that are due, the most urgent first.
func (k *renewer) dueLeases() []*lease {
	due := make([]*lease, 0, k.outstanding)
	for l := range slices.Values(k.timers.heap) {
		if l.due {
			due = append(due, l)
		}
	}
	slices.SortFunc(due, func(a, b *lease) int { return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.id, b.id)) })
	return due
}

// manageStreams opens and ends streams as needed, and returns when to look
// again, or zero.
func (k *renewer) manageStreams(now time.Time) time.Time {
	if len(k.leases) == 0 {
		return k.idle(now)
	}
	k.idleSince = time.Time{}

	if k.primary == nil {
		if now.Before(k.retryAt) {
			return k.retryAt
		}
		k.primary = k.openStream(now, k.dueLeases())
		k.hedgeAt = now.Add(minHedgeGap)
	}
	if k.outstanding == 0 {
		if k.lastErr == nil {
			return time.Time{}
		}
		l, _ := k.timers.first()
		k.renew(l, now) // only an answer shows that a stream works
	}

	// One slow answer does not make a slow link.
	timeout := max(stuckAfter, 2*min(k.latency[0], k.latency[1]))
	newest := k.primary
	if len(k.hedges) > 0 {
		newest = k.hedges[len(k.hedges)-1]
	}
	at := latest(k.since.Add(timeout), k.hedgeAt)
	if newest.opened.IsZero() {
		at = latest(at, newest.began.Add(timeout)) // it may be logging in
	}
	if now.Before(at) {
		// The stream may open, so look again no later than a hedge could be due.
		return earliest(at, latest(now.Add(minHedgeGap), k.since.Add(timeout)))
	}
	k.openHedge(now, newest)
	return k.hedgeAt
}

func (k *renewer) openHedge(now time.Time, newest *renewalStream) {
	if len(k.hedges) == maxHedges {
		k.hedges[0].drain()
		k.hedges = slices.Delete(k.hedges, 0, 1)
	}
	urgent := k.dueLeases()[:1]
	k.prev = newest.attempt
	k.hedges = append(k.hedges, k.openStream(now, urgent))
	k.hedgeAt = now.Add(min(max(urgent[0].deadline.Sub(now)/10, minHedgeGap), maxHedgeGap))
}

func (k *renewer) idle(now time.Time) time.Time {
	if k.idleSince.IsZero() {
		k.idleSince = now
	}
	// Only a stream that works is worth keeping.
	if end := k.idleSince.Add(idleAfter); k.primary != nil && k.lastErr == nil && len(k.primary.sent) == 0 && now.Before(end) {
		return end
	}
	k.drainAll()
	k.renewals = renewals{}
	k.Registry.remove(k)
	return time.Time{}
}

func (k *renewer) drainHedges() {
	for _, s := range k.hedges {
		s.drain()
	}
	k.hedges = nil
}

func (k *renewer) drainAll() {
	k.drainHedges()
	if k.primary != nil {
		k.primary.drain()
		k.primary = nil
	}
}

// answered takes a response on s. Even on a draining stream it proves a renewal.
func (k *renewer) answered(s *renewalStream, resp *pb.LeaseKeepAliveResponse) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	request, ok := s.takeSent(clientv3.LeaseID(resp.ID))
	if !ok {
		return
	}
	took := now.Sub(latest(request.at, s.worked)) // not counting its turn in a burst
	s.worked = now

	deadline := expiry(request.at, resp.TTL)
	if resp.TTL > 0 {
		k.Registry.record(request.lease.id, deadline)
	} else {
		k.Registry.forget(request.lease.id)
	}
	if len(request.lease.listeners) > 0 {
		k.acknowledged(request, resp, deadline, now)
	}
	if !s.draining {
		k.latency = [2]time.Duration{took, k.latency[0]}
		k.working(s, now)
	}
	k.advance(now)
}

// working makes s, which has just answered, the only stream.
func (k *renewer) working(s *renewalStream, now time.Time) {
	if s != k.primary {
		k.hedges = slices.DeleteFunc(k.hedges, func(hedge *renewalStream) bool { return hedge == s })
		k.drainAll()
		k.primary = s
		for _, l := range k.dueLeases() {
			s.enqueue(l)
		}
		if k.lastErr == nil {
			k.lastErr = errclass.ErrNotAcknowledged
		}
	}
	k.drainHedges()
	if k.lastErr != nil {
		k.report(s, event.Event{Kind: event.StreamResumed})
	}
	k.since, k.lastErr, k.stale = now, nil, 0
	k.leader.Reset()
}

// ended takes the end of s.
func (k *renewer) ended(s *renewalStream, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if s.draining {
		k.Registry.drained(s)
		return
	}
	now := time.Now()
	defer k.advance(now)
	k.hedges = slices.DeleteFunc(k.hedges, func(hedge *renewalStream) bool { return hedge == s })
	wasPrimary := s == k.primary
	if wasPrimary {
		k.primary = nil
	}

	k.prev = s.attempt
	action, backoff := s.attempt.Decide(err)
	switch {
	case len(s.sent) > 0 && errclass.Is(err, rpctypes.ErrPermissionDenied):
		// The server answers in order, and ends the stream at the first refusal.
		k.drop(s.sent[0].lease, rpctypes.ErrPermissionDenied)
		return
	case action == stream.Login:
		if k.stale++; k.once && k.stale == maxStaleRefusals {
			k.dropAll(err)
		}
	case action == stream.Closed && !k.once:
		k.dropAll(errHalted)
	case !action.Retries() && k.once:
		k.dropAll(err)
	}
	k.failed(s, err, s.worked, now)
	if wasPrimary {
		k.retryAt = now.Add(backoff)
	}
}

// failed notes a failure that will be retried. worked is when the stream that
// failed last answered, or zero.
func (k *renewer) failed(s *renewalStream, err error, worked, now time.Time) {
	if k.lastErr == nil && len(k.leases) > 0 {
		k.report(s, event.Event{Kind: event.StreamInterrupted, Err: err})
	}
	k.lastErr = err
	if errclass.Is(err, rpctypes.ErrNoLeader) {
		k.leader.Refused(worked, now)
	}
}

// lastFailure returns why renewals are not getting through.
func (k *renewer) lastFailure() error {
	if k.lastErr == nil {
		return errclass.ErrNotAcknowledged
	}
	return errclass.Sentinel(k.lastErr)
}

// report publishes e once the lock is released. s may be nil. The caller of
// KeepAliveOnce gets an error instead.
func (k *renewer) report(s *renewalStream, e event.Event) {
	if k.once {
		return
	}
	var attempt stream.Attempt
	if s != nil {
		attempt = s.attempt
	}
	k.mu.Defer(func() { k.Opener.Report(attempt, e) })
}
