package health

import (
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// echoGrace is the extra time for which a member counts as being checked, so that a review
	// can act on the result of its health check.
	echoGrace = 50 * time.Millisecond
	// goneAfter is how long a member must be silent before work leaves it even for a peer that
	// has no leader.
	goneAfter = 3 * time.Second
	// An upload of more than largeUpload bytes puts off DeadAfter, as if the link carried
	// only slowestLink bytes a second.
	largeUpload, slowestLink = 16 << 10, 1 << 10
	// laggingSamples is how many probes a member must have had to be called lagging. The first
	// probes compete with the client's start-up, and so are often slow.
	laggingSamples = 4
)

// A Client is what a review needs to know besides the members.
type Client struct {
	// Interval is the health interval.
	Interval time.Duration
	// Calling is set while the program makes calls.
	Calling bool
	// Endpoints is how many it has, connected or not.
	Endpoints int
	// Vote is its choice of a cluster.
	Vote Vote
}

// A comparison is one look at all of a client's members.
type comparison struct {
	Client
	now   time.Time
	peers []*Member // those that take calls
	term  uint64    // the highest that they have shown
	// stranded is set if work waits on a troubled member that is not yet behind.
	stranded bool
}

// Review gives each of members a new verdict.
func Review(members []*Member, c Client, now time.Time) {
	r := &comparison{Client: c, now: now}
	r.admit(members)
	for _, m := range members {
		if m.isPeer() {
			r.peers, r.term = append(r.peers, m), max(r.term, m.id.Term)
		}
	}
	for _, m := range members {
		r.judge(m)
	}
	r.stranded = slices.ContainsFunc(members, func(m *Member) bool {
		return m.activity.Occupied && m.troubled(now) && !m.verdict.behind
	})
	for _, m := range members {
		r.askPeers(m)
	}
	for _, m := range members {
		r.plan(m)
	}
}

func (m *Member) isPeer() bool { return m.activity.Serving && m.verdict.State.Admitted() }

// judge compares m with its peers.
func (r *comparison) judge(m *Member) {
	now := r.now
	v := Verdict{RoundTrip: m.timing.roundTrip(), at: now, term: r.term}
	slow, troubled := false, m.troubled(now)
	for _, peer := range r.peers {
		if peer == m {
			continue
		}
		if troubled && !v.behind {
			v.behind = m.overtakenBy(peer, now)
		}
		if peer.fit(now) {
			v.noise = max(v.noise, min(peer.timing.latest, maxNoise))
			slow = slow || m.slowerThan(peer)
			// The peer's figures must be the newer, or all may have become slow since.
			peerIsCurrent := !peer.answeredAt.Before(m.answeredAt)
			v.lagging = v.lagging || peerIsCurrent && m.lags(peer, now)
		}
	}

	v.State = m.verdict.State
	if v.State.Admitted() {
		v.State = m.stateInCluster(slow, now)
	}
	v.Checking = !v.State.Healthy() && m.beingChecked(now)
	stillSlow := m.timing.latest > minTimeout && (!troubled || v.Checking)
	v.Backlogged = m.stuck(now) || m.verdict.Backlogged && stillSlow
	v.Leads = m.leadsIn != 0 && m.leadsIn >= r.term && !m.id.Gateway
	v.dead = m.silentFor(now) >= DeadAfter+m.uploadTime()
	mayWaitOnAnother := m.id.Gateway || !m.id.NewTermAt.IsZero()
	v.AdviseCalls = v.behind || v.dead || mayWaitOnAnother
	if v.behind || v.lagging || v.State == Stray {
		v.badSince = retry.Earliest(m.verdict.badSince, now)
		v.BadFor = now.Sub(v.badSince)
	}
	m.verdict = v
}

// fit reports whether other members may be compared with m: it has a measured round trip, and is
// not troubled.
func (m *Member) fit(now time.Time) bool { return m.timing.measured() && !m.troubled(now) }

// overtakenBy reports whether peer has proved a quorum since m's trouble began, or at least
// answers while m has long been silent.
func (m *Member) overtakenBy(peer *Member, now time.Time) bool {
	gone := m.silentFor(now) >= goneAfter && !m.receiving(now)
	if gone && peer.saysNoLeader(now) {
		return true
	}
	if !peer.fit(now) || m.awaitsProofFrom(peer, now) {
		return false
	}
	if m.outcome == Failed && peer.probation == probationProbes {
		return false // the peer's probes fail too, and it has only been luckier with calls
	}
	// If the whole cluster is slow, some peer still answers first. So count m as behind
	// only once it has waited twice as long as that peer did.
	return m.outcome.refuses() || 2*peer.timing.latest < now.Sub(m.askedAt)
}

// awaitsProofFrom reports whether peer's latest proof is too old to show that peer is better
// than m. The proof must date from after m's trouble began. If a large transfer from m has
// stalled, it must also date from after the stall, because the client's whole link may have
// paused.
func (m *Member) awaitsProofFrom(peer *Member, now time.Time) bool {
	since, _ := m.trouble(now)
	return peer.provedAt.Before(retry.Latest(since, m.bulkUntil))
}

// slowerThan reports whether m's usual round trip is so long that it would count as late on
// peer.
func (m *Member) slowerThan(peer *Member) bool {
	return m.timing.roundTrip() > Timeout(peer.timing.latest)
}

func (m *Member) lags(peer *Member, now time.Time) bool {
	return m.timing.samples >= laggingSamples && m.slowerThan(peer) && !m.receiving(now)
}

// beingChecked reports whether it is too early to tell if m is reachable. A health check is sent
// one timeout after an unanswered probe, and gets another timeout for its answer.
func (m *Member) beingChecked(now time.Time) bool {
	var began time.Time
	switch {
	case m.outcome.refuses():
		return false
	case !m.askedAt.IsZero() && !m.withheld():
		began = m.askedAt
	case m.inDoubt():
		began = m.wantedAt
	}
	return now.Before(began.Add(2*m.timeout() + echoGrace))
}

// uploadTime returns how long the requests that m has not answered may still be on their
// way. Buffers can swallow megabytes, so the client cannot see them move.
func (m *Member) uploadTime() time.Duration {
	unanswered := m.activity.Written - m.writtenAtLate
	if m.writtenAtLate == noLateCall || unanswered <= largeUpload {
		return 0
	}
	return time.Duration(unanswered/slowestLink) * time.Second
}

// askPeers puts in doubt each peer that must be probed before m can be judged. That is worth
// a probe only if the client has work that could leave m.
func (r *comparison) askPeers(m *Member) {
	hasWork := m.activity.Occupied || r.calls(m)
	if !hasWork || m.verdict.behind || m.verdict.lagging {
		return
	}
	for _, peer := range r.peers {
		if peer != m && m.needsProofFrom(peer, r.now) {
			peer.doubt(r.now)
		}
	}
}

func (m *Member) needsProofFrom(peer *Member, now time.Time) bool {
	if m.troubled(now) {
		return !m.receiving(now) && m.awaitsProofFrom(peer, now)
	}
	return m.activity.Occupied && m.lags(peer, now) && peer.answeredAt.Before(m.answeredAt)
}

// calls reports whether the program is making calls that m could get.
func (r *comparison) calls(m *Member) bool { return r.Calling && m.activity.Serving }
