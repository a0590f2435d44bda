package etcdx

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/pool"
)

const (
	// stuckAfter is how long renewals go without any answer before a scout is
	// sent. No election ends sooner, and an 800 ms round trip stays below it.
	stuckAfter = time.Second
	// Scouts follow each other at a tenth of the time that the most urgent lease
	// has left, within these limits.
	minScoutGap = 250 * time.Millisecond
	maxScoutGap = time.Second
	maxScouts   = 6
	// idleAfter keeps a stream open between one short session and the next.
	idleAfter = time.Second
)

// renewals is the part of a keeper that gets renewals through.
//
// They all go over the primary stream. A follower forwards each to the leader,
// and waits up to 7 s for one that is frozen, even after the election; a new
// stream then succeeds at once. So while the primary is stuck, scouts try one
// renewal each on streams of their own, and the first to be answered takes
// over. The primary stays open meanwhile, since it may only be slow.
type renewals struct {
	primary *renewalStream
	scouts  []*renewalStream

	outstanding int       // leases that are due
	since       time.Time // when the wait for the next answer began
	latency     [2]time.Duration
	idleSince   time.Time

	retryAt time.Time // no primary is opened before this
	scoutAt time.Time // nor a scout before this
	pause   backoff
	avoid   *pool.Member
	stale   int // refusals in a row that called for a login

	lastErr error // nil while all is well
	leader  leaderWait
}

// renew makes l due.
func (k *keeper) renew(l *lease, now time.Time) {
	if l.due {
		return
	}
	l.due = true
	l.round++
	k.calendar.before(l, l.deadline)
	if k.outstanding++; k.outstanding == 1 {
		k.since = now
	}
	if k.primary != nil {
		k.primary.enqueue(l)
	}
}

// settle makes l no longer due. The caller mends its place in the calendar.
func (k *keeper) settle(l *lease) {
	if l.due {
		l.due = false
		k.outstanding--
	}
}

// dueLeases returns the leases that are due, the most urgent first.
func (k *keeper) dueLeases() []*lease {
	due := make([]*lease, 0, k.outstanding)
	for l := range k.calendar.all {
		if l.due {
			due = append(due, l)
		}
	}
	return due
}

// manageStreams opens and ends streams as needed, and returns when to look
// again, or zero.
func (k *keeper) manageStreams(now time.Time) time.Time {
	if len(k.leases) == 0 {
		return k.idle(now)
	}
	k.idleSince = time.Time{}

	if k.primary == nil {
		if now.Before(k.retryAt) {
			return k.retryAt
		}
		k.primary = k.openStream(now, k.dueLeases())
		k.scoutAt = now.Add(minScoutGap)
	}
	if k.outstanding == 0 {
		if k.lastErr == nil {
			return time.Time{}
		}
		l, _ := k.calendar.first()
		k.renew(l, now) // only an answer shows that a stream works
	}

	// One slow answer does not make a slow link.
	patience := max(stuckAfter, 2*min(k.latency[0], k.latency[1]))
	newest := k.primary
	if len(k.scouts) > 0 {
		newest = k.scouts[len(k.scouts)-1]
	}
	at := latest(k.since.Add(patience), k.scoutAt)
	if newest.opened.IsZero() {
		at = latest(at, newest.began.Add(patience)) // it may be logging in
	}
	if now.Before(at) {
		// The stream may open, so look again no later than a scout could be due.
		return earliest(at, latest(now.Add(minScoutGap), k.since.Add(patience)))
	}
	k.sendScout(now, newest)
	return k.scoutAt
}

func (k *keeper) sendScout(now time.Time, newest *renewalStream) {
	if len(k.scouts) == maxScouts {
		k.scouts[0].retire()
		k.scouts = slices.Delete(k.scouts, 0, 1)
	}
	urgent := k.dueLeases()[:1]
	k.avoid = newest.call.Member()
	k.scouts = append(k.scouts, k.openStream(now, urgent))
	k.scoutAt = now.Add(min(max(urgent[0].deadline.Sub(now)/10, minScoutGap), maxScoutGap))
}

func (k *keeper) idle(now time.Time) time.Time {
	if k.idleSince.IsZero() {
		k.idleSince = now
	}
	// Only a stream that works is worth keeping.
	if end := k.idleSince.Add(idleAfter); k.primary != nil && k.lastErr == nil && len(k.primary.sent) == 0 && now.Before(end) {
		return end
	}
	k.retireAll()
	k.renewals = renewals{}
	k.book.dismiss(k)
	return time.Time{}
}

func (k *keeper) retireScouts() {
	for _, s := range k.scouts {
		s.retire()
	}
	k.scouts = nil
}

func (k *keeper) retireAll() {
	k.retireScouts()
	if k.primary != nil {
		k.primary.retire()
		k.primary = nil
	}
}

// answered takes a response on s. Even on a retired stream it proves a renewal.
func (k *keeper) answered(s *renewalStream, resp *pb.LeaseKeepAliveResponse) {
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
		k.book.note(request.lease.id, deadline)
	} else {
		k.book.forget(request.lease.id)
	}
	if len(request.lease.listeners) > 0 {
		k.acknowledged(request, resp, deadline, now)
	}
	if !s.retired {
		k.latency = [2]time.Duration{took, k.latency[0]}
		k.working(s, now)
	}
	k.advance(now)
}

// working makes s, which has just answered, the only stream.
func (k *keeper) working(s *renewalStream, now time.Time) {
	if s != k.primary {
		k.scouts = slices.DeleteFunc(k.scouts, func(scout *renewalStream) bool { return scout == s })
		k.retireAll()
		k.primary = s
		for _, l := range k.dueLeases() {
			s.enqueue(l)
		}
		if k.lastErr == nil {
			k.lastErr = errclass.ErrNotAcknowledged
		}
	}
	k.retireScouts()
	if k.lastErr != nil && !k.once {
		k.mu.Defer(func() { k.logger().Info("etcdx: lease renewals resumed on a new stream") })
	}
	k.since, k.lastErr, k.stale, k.avoid = now, nil, 0, nil
	k.leader.reset()
}

// ended takes the end of s.
func (k *keeper) ended(s *renewalStream, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if s.retired {
		k.book.left(s)
		return
	}
	now := time.Now()
	defer k.advance(now)
	k.scouts = slices.DeleteFunc(k.scouts, func(scout *renewalStream) bool { return scout == s })
	wasPrimary := s == k.primary
	if wasPrimary {
		k.primary = nil
	}

	k.avoid = nil
	switch {
	case len(s.sent) > 0 && errclass.Is(err, rpctypes.ErrPermissionDenied):
		// The server answers in order, and ends the stream at the first refusal.
		k.drop(s.sent[0].lease, rpctypes.ErrPermissionDenied)
		return
	case k.needsLogin(err):
		k.forgetToken(s.opened)
		if k.stale++; k.once && k.stale == maxStaleRefusals {
			k.dropAll(err)
		}
	case Classify(err) == ClassClosed && !k.once:
		k.dropAll(errHalted)
	case !worthReopening(err) && k.once:
		k.dropAll(err)
	default:
		k.avoid = s.call.Member()
	}
	k.failed(err, s.worked, now)
	if wasPrimary {
		if !s.worked.IsZero() && now.Sub(s.began) > steadyAfter {
			k.pause = backoff{}
		}
		k.retryAt = now.Add(k.pause.after(err, leasePause))
	}
}

// failed notes a failure that will be retried. worked is when the stream that
// failed last answered, or zero.
func (k *keeper) failed(err error, worked, now time.Time) {
	if k.lastErr == nil && len(k.leases) > 0 && !k.once {
		k.mu.Defer(func() { k.logger().Info("etcdx: lease renewals interrupted, retrying", zap.Error(err)) })
	}
	k.lastErr = err
	if errclass.Is(err, rpctypes.ErrNoLeader) {
		k.leader.refused(worked, now)
	}
}

// lastFailure returns why renewals are not getting through.
func (k *keeper) lastFailure() error {
	if k.lastErr == nil {
		return errclass.ErrNotAcknowledged
	}
	return errclass.Sentinel(k.lastErr)
}
