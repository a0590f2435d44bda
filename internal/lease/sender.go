package lease

import (
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// backlog is how many unanswered renewals a stream may have before any is held back.
	backlog = 64
	// pendingEach is how many it may have for each lease before none is sent early. A member may
	// take long over each, and a lease that queued behind more of its own would run out.
	pendingEach = 2
	// proxyGrace is how long grpc-proxy has to answer on a stream that has been replaced.
	proxyGrace = time.Second
)

// A sender has the renewals of one stream. It is a stream.Handler.
type sender struct {
	r      *renewer
	stream *stream.Stream

	queue      []*lease  // to be sent
	unanswered []renewal // oldest first
	// outOfOrder is set once an answer has overtaken another. That shows grpc-proxy, which
	// answers when it renews for itself. A member answers in order.
	outOfOrder bool

	version string // the member's, as of the last look; parsing it is slow
	recent  bool   // what checksItsDisk says of that version
}

type renewal struct {
	lease *lease
	sent  time.Time
}

// NewHandler implements stream.Engine. Only an answer shows that a stream works, so
// each starts with a renewal.
func (r *renewer) NewHandler(st *stream.Stream) stream.Handler[request, response] {
	s := &sender{r: r, stream: st}
	r.senders = append(r.senders, s)
	if l := r.mostUrgent(); l != nil {
		r.expectAnswer(l, time.Now())
		s.enqueue(l)
	}
	return s
}

func (s *sender) enqueue(l *lease) {
	if l.queuedOn != s {
		l.queuedOn = s
		s.queue = append(s.queue, l)
		s.stream.Flush()
	}
}

// backlogged reports whether s leads to a member that has many renewals still to answer.
func (s *sender) backlogged() bool {
	return !s.outOfOrder && s.pending() >= backlog
}

func (s *sender) pending() int { return len(s.queue) + len(s.unanswered) }

// behindOn reports whether a renewal of l is waiting its turn in a busy server, so that
// another would only delay the rest. On a link that is merely slow, a quorum read takes
// as long as a renewal.
func (s *sender) behindOn(l *lease) bool {
	return s.backlogged() && l.waiting() && !s.r.tenure.sent.Before(l.waitingSince)
}

// checksItsDisk reports whether s's member is known to acknowledge nothing while its raft
// loop is stuck. An older leader whose disk hangs never steps down, and so may earn no time.
func (s *sender) checksItsDisk() bool {
	if version := s.stream.Attempt().Version(); version != s.version {
		s.version, s.recent = version, compat.AtLeast(version, 3, 5, 13)
	}
	return s.recent
}

// Requests implements stream.Handler.
func (s *sender) Requests() []*request {
	r, now, cluster := s.r, time.Now(), s.r.client.Cluster().ID
	batch, requests := make([]request, len(s.queue)), make([]*request, 0, len(s.queue))
	s.unanswered = slices.Grow(s.unanswered, len(s.queue))
	for i, l := range s.queue {
		if l.queuedOn == s {
			l.queuedOn = nil
		}
		switch {
		case l.ended(), l.denied:
		case l.foreignTo(cluster):
			r.lose(l, errClusterGone)
		default:
			batch[i].ID = int64(l.id)
			requests = append(requests, &batch[i])
			s.unanswered = append(s.unanswered, renewal{lease: l, sent: now})
			recentReadServes := now.Sub(r.readSent) < l.readGap()
			if !recentReadServes && !now.Before(l.waitsForProbeUntil(r.tenure.reading)) {
				r.read(now)
			}
		}
	}
	s.queue = nil
	return requests
}

// Receive implements stream.Handler. An answer on a retired stream still counts.
func (s *sender) Receive(resp *response) bool {
	renewal, ok := s.takeOldest(clientv3.LeaseID(resp.ID))
	if !ok {
		return false
	}
	r, l, now := s.r, renewal.lease, time.Now()
	a := newAck(renewal.sent, resp.Header, resp.TTL)
	outdated := r.tenure.outdates(a)
	if a.ttl > 0 && s.checksItsDisk() {
		r.ledger.earn(a, now)
	}
	switch {
	case l.ended():
	case l.foreignTo(a.cluster): // with member health off, only the lease knows its cluster
		r.lose(l, errClusterGone)
	case resp.TTL > 0:
		r.acknowledged(l, a, resp, now)
	case !outdated: // a deposed leader may never have known the lease
		r.ledger.forget(l.id)
		r.lose(l, rpctypes.ErrLeaseNotFound)
	}
	if !outdated && !s.stream.Retired() {
		s.promote(now)
	}
	return true
}

// takeOldest removes and returns the oldest unanswered renewal of a lease.
func (s *sender) takeOldest(id clientv3.LeaseID) (renewal, bool) {
	i := slices.IndexFunc(s.unanswered, func(r renewal) bool { return r.lease.id == id })
	if i < 0 {
		return renewal{}, false
	}
	found := s.unanswered[i]
	copy(s.unanswered[1:], s.unanswered[:i]) // from the front, which as a rule moves nothing
	s.unanswered[0], s.unanswered = renewal{}, s.unanswered[1:]
	s.outOfOrder = s.outOfOrder || i > 0
	return found, true
}

// promote takes s for a stream that works.
func (s *sender) promote(now time.Time) {
	s.stream.Promote()
	s.r.LoginHelped()
	s.r.lateAt = time.Time{}
	if len(s.unanswered) > 0 {
		s.r.expectAnswer(s.unanswered[0].lease, now)
	}
	if len(s.queue) > 0 {
		s.r.expectAnswer(s.queue[0], now)
	}
}

// Retired implements stream.Handler. Workaround: unlike a member, grpc-proxy drops the
// renewals that it holds when a stream is drained, and answers the next up to TTL/3 later.
func (s *sender) Retired() {
	s.leave()
	if s.outOfOrder && len(s.unanswered) > 0 {
		time.AfterFunc(proxyGrace, func() { s.stream.Update(s.stream.Drain) })
	} else {
		s.stream.Drain()
	}
}

// Ended implements stream.Handler. A server ends the stream at the first lease that the
// user may not renew, so the next stream works without that lease.
func (s *sender) Ended(err error) (mended bool) {
	denied := len(s.unanswered) > 0 && errclass.Is(err, rpctypes.ErrPermissionDenied)
	if denied {
		s.r.deny(s.unanswered[0].lease)
		if s.r.carrier == s {
			s.r.lateAt = time.Time{} // a refusal is an answer
		}
	}
	s.leave()
	return denied
}

func (s *sender) leave() {
	s.queue = nil
	s.r.senders = slices.DeleteFunc(s.r.senders, func(other *sender) bool { return other == s })
	if s.r.carrier == s {
		s.r.carrier = nil
	}
}
