package health

import (
	"slices"
	"time"
)

const (
	// firstChoiceTimeout is how long a new client waits for endpoints that could outvote
	// the ones that have answered. changeTimeout is the same for a client that has a
	// cluster to lose.
	firstChoiceTimeout = time.Second
	changeTimeout      = 3 * time.Second
	// voteLife is how long an endpoint that cannot be reached counts for the cluster that
	// it last showed. A stray must not win because the real members restart.
	voteLife = 30*time.Second - changeTimeout
	// blindAfter is how long a client waits for a member to name its cluster, if no probe has
	// ever named one. After that it assumes that something on the way drops probes, and uses the
	// member anyway.
	blindAfter = 2 * time.Second
	// withheldAfter is how long the client waits for a probe that has not left it, before it
	// uses the member anyway. An interceptor that limits the calls in flight can hold a probe
	// back.
	withheldAfter = 250 * time.Millisecond
)

// A Ballot is one endpoint's say in which cluster the client uses.
type Ballot struct {
	// Cluster is the ID that it last showed, or zero.
	Cluster uint64
	// Away is how long the endpoint has been disconnected, silent or failing its probes.
	Away time.Duration
	// Open is set if it has shown no ID, but may soon.
	Open bool

	quorum bool // its member has just proved a quorum
	named  bool // a probe has shown its cluster
}

// Ballot returns the say of m's endpoint. before is the cluster that the endpoint last
// showed, on any connection, or zero.
func (m *Member) Ballot(before uint64, now time.Time) Ballot {
	b := Ballot{Cluster: before, Away: m.silentFor(now), named: m.id.named}
	if m.id.Cluster != 0 {
		b.Cluster = m.id.Cluster
	}
	b.quorum = m.outcome == Quorum && now.Sub(m.provedAt) < answerLife
	if m.outcome == Failed {
		// Count only up to the latest failed probe. An idle client stops probing, so the member
		// may have recovered since.
		b.Away = max(b.Away, m.answeredAt.Sub(m.refusingSince))
	} else {
		b.Open = b.Cluster == 0 && !m.id.asked
	}
	return b
}

// A Vote is a client's choice of a cluster. The zero value has made none.
type Vote struct {
	cluster   uint64    // zero until one has been chosen
	home      uint64    // the latest cluster that most endpoints were in, or else the first
	named     bool      // some probe has shown a cluster, so probes do get through
	open      bool      // some endpoint has shown no cluster yet, but may soon
	openSince time.Time // zero unless the choice is waiting for more ballots
}

// Cluster returns the ID of the chosen cluster, or zero.
func (v Vote) Cluster() uint64 { return v.cluster }

// Settled reports whether the choice is waiting for nothing.
func (v Vote) Settled() bool { return v.openSince.IsZero() }

// Count returns the choice after these ballots, one for each endpoint. If urgent is set, a
// call cannot wait any longer for a first choice.
func (v Vote) Count(ballots []Ballot, urgent bool, now time.Time) Vote {
	if v.Settled() {
		v.openSince = now
	}
	t := tallyOf(ballots)
	cluster, settled := v.choose(t, urgent, now)
	if settled {
		v.openSince = time.Time{}
	}
	if v.home == 0 || t.majority(cluster) {
		v.home = cluster
	}
	v.cluster = cluster
	v.named = v.named || slices.ContainsFunc(ballots, func(b Ballot) bool { return b.named })
	v.open = slices.ContainsFunc(ballots, func(b Ballot) bool { return b.Open })
	return v
}

func (v Vote) choose(t tally, urgent bool, now time.Time) (cluster uint64, settled bool) {
	switch {
	case t.best == 0:
		return v.cluster, true
	case t.majority(t.best):
		return t.best, true
	case t.votes[v.home] == t.votes[t.best] && t.quorum[v.home]:
		return v.home, true // on a tie, go back: the client left home only because home had no votes
	case t.votes[v.cluster] > 0:
		return v.cluster, true
	}
	waited := now.Sub(v.openSince)
	mayWait := !urgent && t.undecided > t.lead() && waited < firstChoiceTimeout
	if v.cluster != 0 {
		mayWait = t.undecided > 0 && waited < changeTimeout // one vote would keep the current cluster
	}
	if mayWait {
		return v.cluster, false
	}
	return t.best, true
}

type tally struct {
	votes     map[uint64]int
	quorum    map[uint64]bool // the clusters in which a member has just proved a quorum
	best      uint64          // has the most votes; zero if there are none
	ballots   int
	undecided int // the ballots that may yet be cast
}

func tallyOf(ballots []Ballot) tally {
	t := tally{votes: make(map[uint64]int), quorum: make(map[uint64]bool), ballots: len(ballots)}
	for _, b := range ballots {
		switch {
		case b.Open, b.Cluster != 0 && b.Away >= voteLife:
			t.undecided++ // after an outage of all endpoints, a stray may just be the first back
		case b.Cluster != 0:
			t.votes[b.Cluster]++
			t.quorum[b.Cluster] = t.quorum[b.Cluster] || b.quorum
			if t.votes[b.Cluster] > t.votes[t.best] {
				t.best = b.Cluster
			}
		}
	}
	return t
}

func (t tally) majority(cluster uint64) bool { return 2*t.votes[cluster] > t.ballots }

// lead returns by how many votes the best cluster is ahead.
func (t tally) lead() int {
	second := 0
	for id, n := range t.votes {
		if id != t.best {
			second = max(second, n)
		}
	}
	return t.votes[t.best] - second
}

// admit gives each member a first state: Sound if it is taken to be in the client's cluster,
// and otherwise the reason why not.
func (r *comparison) admit(members []*Member) {
	ours := r.Vote.cluster
	reached := ours != 0 && slices.ContainsFunc(members, func(m *Member) bool { return m.activity.Serving && m.id.Cluster == ours })
	for _, m := range members {
		switch theirs := m.id.Cluster; {
		case ours == 0 && r.Endpoints == 1: // there is nothing to choose
			m.verdict.State = Sound
		case theirs == 0 && !r.cannotAsk(m, reached):
			m.verdict.State = Unidentified
		case theirs == 0, theirs == ours:
			m.verdict.State = Sound
		case ours == 0:
			m.verdict.State = Undecided
		default:
			m.verdict.State = Stray
		}
	}
}

// cannotAsk reports whether there is no use in waiting for m to name its cluster. reached is set
// if some connection that takes calls is known to lead to the client's cluster.
func (r *comparison) cannotAsk(m *Member, reached bool) bool {
	switch {
	case m.id.asked:
		return true
	case !reached && m.withheld() && r.now.Sub(m.probedAt) >= withheldAfter:
		return true // the calls that wait for the probe may be what keeps it back
	case r.Vote.named:
		return false
	case m.outcome == Failed && !r.Vote.open:
		return true
	default:
		return r.now.Sub(m.openedAt) >= blindAfter+4*m.timing.roundTrip()
	}
}
