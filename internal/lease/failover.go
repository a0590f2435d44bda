package lease

import (
	"cmp"
	"errors"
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
	// idleAfter keeps a stream open between one short session and the next.
	idleAfter = time.Second
	// maxBackoff leaves a 5 s lease several attempts. Leases with time to spare
	// wait up to slowBackoff once an outage has gone on.
	maxBackoff  = 500 * time.Millisecond
	slowBackoff = 2 * time.Second
	// maxStaleRefusals is how many logins in a row KeepAliveOnce may call for.
	maxStaleRefusals = 8
	// maxBisections limits the streams that are looking for denied leases.
	maxBisections = 32
)

// streams is the part of a renewer that gets renewals through. They all go over
// the primary stream, until a hedge takes its place.
type streams struct {
	primary *renewalStream
	hedges  []*renewalStream
	prev    stream.Attempt // what the next primary follows
	// standby is set while there is to be no primary until a hedge is answered.
	standby bool

	outstanding  int       // leases that are due
	waitingSince time.Time // for the next answer
	latency      [2]time.Duration
	slowAnswerAt time.Time
	idleSince    time.Time

	retryAt, slowRetryAt time.Time // no primary is opened before either
	hedgeAt              time.Time // nor a hedge before this
	staleRefusals        int       // in a row

	backoff      stream.Backoff
	lastErr      error // nil while all is well
	failingSince time.Time
	leaderWait   stream.LeaderWait
}

// byUrgency puts the leases that are due first, and then goes by deadline.
func byUrgency(a, b *lease) int {
	switch {
	case a.due == b.due:
		return cmp.Or(a.deadline.Compare(b.deadline), cmp.Compare(a.id, b.id))
	case a.due:
		return -1
	default:
		return 1
	}
}

// mostUrgent needs there to be a lease.
func (r *renewer) mostUrgent() *lease { return slices.MinFunc(r.timers.heap, byUrgency) }

// dueLeases returns the leases that are due, the most urgent first.
func (r *renewer) dueLeases() []*lease {
	due := make([]*lease, 0, r.outstanding)
	for _, l := range r.timers.heap {
		if l.due {
			due = append(due, l)
		}
	}
	slices.SortFunc(due, byUrgency)
	return due
}

// manageStreams opens and ends streams as needed, and returns when to look
// again, or zero.
func (r *renewer) manageStreams(now time.Time) time.Time {
	if len(r.leases) == 0 {
		return r.idle(now)
	}
	r.idleSince = time.Time{}

	if r.primary == nil && !r.standby {
		if at := latest(r.retryAt, r.slowRetryAt); now.Before(at) {
			return at
		}
		r.openPrimary(now, r.dueLeases())
	}
	if r.outstanding == 0 {
		if r.lastErr == nil {
			return time.Time{}
		}
		r.renew(r.mostUrgent(), now) // only an answer shows that a stream works
	}
	return r.hedgeIfLate(now)
}

func (r *renewer) openPrimary(now time.Time, leases []*lease) {
	r.primary = r.openStream(r.prev, now, leases)
	r.hedgeAt = latest(r.hedgeAt, now.Add(minHedgeGap))
}

func (r *renewer) idle(now time.Time) time.Time {
	if r.idleSince.IsZero() {
		r.idleSince = now
	}
	// Only a stream that works is worth keeping.
	if end := r.idleSince.Add(idleAfter); r.primary != nil && r.lastErr == nil && len(r.primary.sent) == 0 && now.Before(end) {
		return end
	}
	r.drainAll()
	r.streams = streams{standby: r.standby}
	r.Registry.remove(r)
	return time.Time{}
}

func (r *renewer) drainAll() {
	for _, s := range r.hedges {
		s.drain()
	}
	if r.primary != nil {
		r.primary.drain()
	}
	r.primary, r.hedges = nil, nil
}

// answered takes a response on s. Even on a draining stream it proves a renewal.
func (r *renewer) answered(s *renewalStream, resp *pb.LeaseKeepAliveResponse, now time.Time) {
	request, ok := s.takeSent(clientv3.LeaseID(resp.ID))
	if !ok {
		return
	}
	took := s.measure(request.sent, now)
	switch l := request.lease; {
	case l.cluster == 0:
		l.cluster = r.clusterOf(resp.Header)
	case differ(l.cluster, resp.GetHeader().GetClusterId()):
		r.wrongCluster(s, l)
		return
	}
	if !s.draining {
		if took > timerStep {
			r.slowAnswerAt = now
		}
		r.latency = [2]time.Duration{took, r.latency[0]}
	}
	r.acknowledged(ack{request, now, resp}, now)
	if !s.draining {
		r.working(s, now)
	}
}

// working makes s, which has just answered, the primary.
func (r *renewer) working(s *renewalStream, now time.Time) {
	switch {
	case r.lastErr != nil:
		r.report(s, event.Event{Kind: event.StreamResumed})
	case s != r.primary:
		r.report(s, event.Event{Kind: event.StreamMoved})
	}
	if s != r.primary {
		r.removeHedge(s)
		r.drainAll()
		r.primary, r.standby = s, false
		for _, l := range r.dueLeases() {
			s.enqueue(l)
		}
	}
	r.drainHedges(now)
	r.waitingSince, r.hedgeAt, r.lastErr, r.staleRefusals = now, time.Time{}, nil, 0
	r.leaderWait.Reset()
}

// notified takes trouble that does not end s, or nil for a login that succeeded.
func (r *renewer) notified(s *renewalStream, err error, now time.Time) {
	switch {
	case s.draining || s.ctx.Err() != nil:
	case err == nil:
		r.leaderWait.Reset()
	case !errors.Is(err, stream.ErrMove):
		r.failed(s, err, latest(s.lastAnswer, s.began), now)
	case s == r.primary:
		r.move(s.attempt, now)
	}
}

// ended takes the end of s.
func (r *renewer) ended(s *renewalStream, err error, now time.Time) {
	// The server answers in order, and ends the stream at the first refusal.
	denied := len(s.sent) > 0 && errclass.Is(err, rpctypes.ErrPermissionDenied)
	if denied && (!s.draining || s.bisecting) {
		r.lose(s.sent[0].lease, rpctypes.ErrPermissionDenied)
	}
	if s.draining {
		r.Registry.drained(s)
		if s.bisecting {
			r.bisectionEnded(s, denied, now)
		}
		return
	}
	wasPrimary := s == r.primary
	if wasPrimary {
		r.primary = nil
	}
	r.removeHedge(s)
	r.prev = s.attempt

	action := stream.ActionFor(err, s.attempt.NeedsLogin(err))
	s.attempt.Failed(action)
	var workedFor time.Duration
	if !s.lastAnswer.IsZero() {
		workedFor = now.Sub(s.began)
	}
	backoff := r.backoff.Next(err, workedFor, maxBackoff)
	switch {
	case denied:
		if wasPrimary && len(r.leases) > 0 {
			r.bisect(s, now)
			r.openPrimary(now, nil)
		}
		return
	case errors.Is(err, errclass.ErrClusterChanged):
		r.leaveCluster()
		r.retryAt, r.slowRetryAt = now.Add(stream.FirstBackoff), time.Time{}
		return
	case action == stream.Login:
		if r.staleRefusals++; r.once && r.staleRefusals == maxStaleRefusals {
			r.dropAll(err)
		}
	case action == stream.Closed && !r.once:
		r.dropAll(errHalted)
	case !action.Retries() && r.once:
		r.dropAll(err)
	}
	r.failed(s, err, s.lastAnswer, now)
	if wasPrimary {
		r.retryAt, r.slowRetryAt = now.Add(backoff), now.Add(r.affordableWait(now))
	}
}

// failed notes a failure that will be retried. worked is when s last worked, or
// zero.
func (r *renewer) failed(s *renewalStream, err error, worked, now time.Time) {
	if s.replacement && r.primary != nil && s != r.primary {
		return // the primary may be working
	}
	if r.lastErr == nil && len(r.leases) > 0 {
		r.failingSince = now
		r.report(s, event.Event{Kind: event.StreamInterrupted, Err: err})
	}
	r.lastErr = err
	if errclass.Is(err, rpctypes.ErrNoLeader) {
		r.leaderWait.Refused(worked, now)
	}
}

// affordableWait returns how long the next attempt can wait, so that a long
// outage costs the cluster few streams. It is half of the outage so far, and at
// most an eighth of the time until a caller would be told.
func (r *renewer) affordableWait(now time.Time) time.Duration {
	wait := min(now.Sub(r.failingSince)/2, slowBackoff)
	if r.once {
		wait /= 2 // its caller is blocked
	}
	for _, l := range r.timers.heap {
		deadline := l.deadline
		if slices.ContainsFunc(l.listeners, func(ln *listener) bool { return ln.needsLeader }) {
			deadline = earliest(deadline, r.leaderWait.Deadline())
		}
		wait = min(wait, deadline.Sub(now)/8)
	}
	return wait
}

// lastFailure returns why renewals are not getting through.
func (r *renewer) lastFailure() error {
	if r.lastErr == nil {
		return errclass.ErrNotAcknowledged
	}
	return errclass.Sentinel(r.lastErr)
}

// bisect sends the renewals that were behind a denied one on two streams, half
// on each. Every denial ends a stream, so taking them in turn would cost the
// permitted leases a round trip for each.
func (r *renewer) bisect(denied *renewalStream, now time.Time) {
	rest := denied.unanswered()
	size := len(rest)
	if r.bisections < maxBisections {
		size = (size + 1) / 2
	}
	for part := range slices.Chunk(rest, max(size, 1)) {
		s := r.openStream(denied.attempt, now, part)
		s.bisecting = true
		s.closeAfterQueue()
		r.bisections++
	}
}

func (r *renewer) bisectionEnded(s *renewalStream, denied bool, now time.Time) {
	r.bisections--
	switch {
	case denied:
		r.bisect(s, now)
	case r.primary != nil:
		for _, l := range s.unanswered() {
			r.primary.enqueue(l)
		}
	}
}
