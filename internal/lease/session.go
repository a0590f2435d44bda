package lease

import (
	"cmp"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// backlog is how many unanswered renewals a stream may have before any is held back.
const backlog = 64

// A session is the renewals on one stream.
type session struct {
	r      *renewer
	stream *stream.Stream

	queue      []*lease                       // to be sent
	unanswered map[clientv3.LeaseID][]renewal // oldest first
	// These count renewals. An etcd member answers them in order, and grpc-proxy not.
	sent, answered int
	outOfOrder     bool
}

type renewal struct {
	lease  *lease
	sent   time.Time
	number int // how many the stream had sent before it
}

// NewSession implements stream.Engine. Only an answer shows that a stream works, so
// each starts with a renewal.
func (r *renewer) NewSession(st *stream.Stream) stream.Session[request, response] {
	s := &session{r: r, stream: st, unanswered: make(map[clientv3.LeaseID][]renewal)}
	r.sessions = append(r.sessions, s)
	if l := r.mostUrgent(); l != nil {
		s.offer(l)
		r.silentAt = earliest(r.silentAt, time.Now().Add(patience(l.ttl)))
	}
	return s
}

// offer queues a renewal of l, unless that would only delay the others.
func (s *session) offer(l *lease) {
	l.heldBack = s.behindOn(l)
	if !l.heldBack && l.queuedOn != s {
		l.queuedOn = s
		s.queue = append(s.queue, l)
		s.stream.Flush()
	}
}

// behindOn reports whether a renewal of l is waiting its turn in a busy server. On a
// link that is only slow, a quorum read takes as long as a renewal.
func (s *session) behindOn(l *lease) bool {
	if s.outOfOrder || s.owed() < backlog {
		return false
	}
	earlier := s.unanswered[l.id]
	return len(earlier) > 0 && !s.r.reads.latest.sent.Before(earlier[0].sent)
}

// owed returns how many renewals are queued or unanswered.
func (s *session) owed() int { return len(s.queue) + s.sent - s.answered }

// Requests implements stream.Session.
func (s *session) Requests() []*request {
	r, now, cluster := s.r, time.Now(), s.r.cfg.Opener.Cluster().ID
	requests := make([]*request, 0, len(s.queue))
	for _, l := range s.queue {
		if l.queuedOn == s {
			l.queuedOn = nil
		}
		switch {
		case l.ended():
		case differ(l.cluster, cluster):
			r.lose(l, errClusterGone)
		default:
			s.unanswered[l.id] = append(s.unanswered[l.id], renewal{lease: l, sent: now, number: s.sent})
			s.sent++
			requests = append(requests, &request{ID: int64(l.id)})
			r.readBeside(l, now)
		}
	}
	s.queue = nil
	return requests
}

// Receive implements stream.Session. An answer on a retired stream still counts.
func (s *session) Receive(resp *response) bool {
	sent, ok := s.takeOldest(clientv3.LeaseID(resp.ID))
	if !ok {
		return false
	}
	r, l, now := s.r, sent.lease, time.Now()
	a := ack{sent: sent.sent, cluster: resp.GetHeader().GetClusterId(), term: resp.GetHeader().GetRaftTerm(), ttl: seconds(resp.TTL)}
	if differ(l.cluster, a.cluster) {
		s.strayed(l)
		return true
	}
	works := !s.stream.Retired() && !r.reads.latest.outdates(a)
	a.cluster = cmp.Or(l.cluster, r.cfg.clusterOf(resp.Header))
	switch {
	case l.ended():
	case resp.TTL <= 0:
		r.ledger.forget(l.id)
		r.lose(l, rpctypes.ErrLeaseNotFound)
	default:
		r.acknowledged(l, a, resp, now)
		if l.heldBack && s == r.carrier {
			r.renew(l, now)
		}
	}
	if works {
		s.promote(now.Add(patience(l.ttl)))
	}
	return true
}

// takeOldest removes and returns the oldest unanswered renewal of a lease.
func (s *session) takeOldest(id clientv3.LeaseID) (renewal, bool) {
	renewals := s.unanswered[id]
	if len(renewals) == 0 {
		return renewal{}, false
	}
	if len(renewals) == 1 {
		delete(s.unanswered, id)
	} else {
		s.unanswered[id] = renewals[1:]
	}
	s.outOfOrder = s.outOfOrder || renewals[0].number != s.answered
	s.answered++
	return renewals[0], true
}

// promote takes s for a stream that works. Its next answer, if one is owed, is due by
// silentAt.
func (s *session) promote(silentAt time.Time) {
	s.stream.Promote()
	s.r.silentAt = time.Time{}
	if s.owed() > 0 {
		s.r.silentAt = silentAt
	}
}

// strayed takes an answer about l from another cluster than its own. With member health
// off, nothing keeps a hedge away from such a member.
func (s *session) strayed(l *lease) {
	if s != s.r.carrier {
		s.stream.Drain()
	} else if !l.ended() {
		s.r.lose(l, errClusterGone)
	}
}

// Retired implements stream.Session.
func (s *session) Retired() {
	s.leave()
	s.stream.Drain()
}

// Ended implements stream.Session. A server ends the stream at the first lease that the
// user may not renew, so dropping that lease mends it.
func (s *session) Ended(err error) (mended bool) {
	s.leave()
	if !errclass.Is(err, rpctypes.ErrPermissionDenied) {
		return false
	}
	for _, renewals := range s.unanswered {
		if oldest := renewals[0]; oldest.number == s.answered {
			if !oldest.lease.ended() {
				s.r.lose(oldest.lease, rpctypes.ErrPermissionDenied)
			}
			return true
		}
	}
	return false
}

func (s *session) leave() {
	s.queue = nil
	s.r.sessions = slices.DeleteFunc(s.r.sessions, func(other *session) bool { return other == s })
	if s.r.carrier == s {
		s.r.carrier = nil
	}
}
