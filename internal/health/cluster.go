package health

import (
	"slices"
	"time"
)

const (
	// firstChoiceTimeout is how long a new client waits for endpoints that could
	// outvote the ones that have answered. changeTimeout is the same for a client
	// that has a cluster to lose.
	firstChoiceTimeout = time.Second
	changeTimeout      = 3 * time.Second
	// voteLife is how long an endpoint that cannot be reached counts for the cluster
	// that it last showed. A stray must not win because the real members restart.
	voteLife = 30*time.Second - changeTimeout
	// blindAfter is how long a client that has never had a probe answered waits,
	// before it takes it that something on the way swallows them.
	blindAfter = 2 * time.Second
	// withheldAfter is the same for a probe that an interceptor does not let out, as
	// one does that limits the calls in flight.
	withheldAfter = 250 * time.Millisecond
)

// A Ballot is one endpoint's say in which cluster the client uses.
type Ballot struct {
	// Cluster is the ID that it last showed, or zero.
	Cluster uint64
	// Away is for how long it has been disconnected or silent.
	Away time.Duration
	// Open is set if it has shown no ID, but may soon.
	Open bool
	// Quorum is set if its member has just shown a quorum.
	Quorum bool
}

// AwayFor returns for how long m has been silent, or has had a proxy fail in its place.
// A failure says nothing of the time after it, in which an idle client does not ask.
func (m *Member) AwayFor(now time.Time) time.Duration {
	if m.Outcome == Failed {
		return max(m.Checked.Sub(m.Refusing), m.SilentFor(now))
	}
	return m.SilentFor(now)
}

// Choose returns the cluster that a client should use. current is the one that it has,
// or zero, and waited is for how long the choice has been open. If the choice should
// wait for more ballots, it returns current and false.
//
// A tie goes to home, if that works: a client that has followed a stray for want of anything
// else goes back as soon as it can.
func Choose(current, home uint64, ballots []Ballot, waited time.Duration) (cluster uint64, settled bool) {
	votes, best, open := count(ballots)
	switch {
	case best == 0:
		return current, true
	case 2*votes[best] > len(ballots):
		return best, true
	case votes[home] == votes[best] && slices.ContainsFunc(ballots, func(b Ballot) bool { return b.Cluster == home && b.Quorum }):
		return home, true
	case votes[current] > 0:
		return current, true
	}
	lead := votes[best]
	for id, n := range votes {
		if id != best {
			lead = min(lead, votes[best]-n)
		}
	}
	timeout := firstChoiceTimeout
	if current != 0 {
		lead, timeout = 0, changeTimeout // one vote would keep the current cluster
	}
	if open > lead && waited < timeout {
		return current, false
	}
	return best, true
}

// HasMajority reports whether most of the ballots are for cluster.
func HasMajority(cluster uint64, ballots []Ballot) bool {
	votes, _, _ := count(ballots)
	return 2*votes[cluster] > len(ballots)
}

func count(ballots []Ballot) (votes map[uint64]int, best uint64, open int) {
	votes = make(map[uint64]int)
	for _, b := range ballots {
		switch {
		case b.Open, b.Cluster != 0 && b.Away >= voteLife:
			open++ // after an outage of all endpoints, a stray may just be the first back
		case b.Cluster != 0:
			votes[b.Cluster]++
			if votes[b.Cluster] > votes[best] {
				best = b.Cluster
			}
		}
	}
	return votes, best, open
}

// Standing says whether a connection leads to the client's cluster.
type Standing int

// The standings.
const (
	// Pending may turn out to.
	Pending Standing = iota
	// Admitted does, or cannot be asked.
	Admitted
	// Stray is in another cluster.
	Stray
)

// A Census is what a client knows of its cluster.
type Census struct {
	// Cluster is its ID, or zero.
	Cluster uint64
	// Reached is set if a connection has shown that ID, and takes calls.
	Reached bool
	// Named is set once any probe has named a cluster, and Open while an endpoint may yet.
	Named, Open bool
}

// Admit returns m's standing.
func (m *Member) Admit(c Census, now time.Time) Standing {
	switch {
	case m.Cluster != 0 && m.Cluster == c.Cluster:
		return Admitted
	case m.Cluster != 0 && c.Cluster != 0:
		return Stray
	case m.Cluster != 0:
		return Pending
	case m.Identified:
		return Admitted
	case m.Withheld && now.Sub(m.Probed) >= withheldAfter && !c.Reached:
		return Admitted // the calls that wait for the probe may be what keeps it back
	case c.Named:
		return Pending
	case m.Outcome == Failed && !c.Open, now.Sub(m.Opened) >= blindAfter+4*m.RoundTrip():
		return Admitted // probes do not get through
	default:
		return Pending
	}
}
