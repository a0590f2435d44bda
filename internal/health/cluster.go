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
	voteLife = 30 * time.Second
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
}

func (b Ballot) counts() bool { return b.Open || b.Cluster != 0 }

// AwayFor returns for how long m has been silent, or has had a proxy fail in its place.
func (m *Member) AwayFor(now time.Time) time.Duration {
	if m.Outcome == Failed {
		return now.Sub(m.Refusing)
	}
	return m.SilentFor(now)
}

// Choose returns the cluster that a client should use. current is the one that it has,
// or zero, and waited is for how long the choice has been open. If the choice should
// wait for more ballots, it returns current and false.
func Choose(current uint64, ballots []Ballot, waited time.Duration) (cluster uint64, settled bool) {
	votes, best, open := count(ballots)
	switch {
	case best == 0:
		return current, true
	case 2*votes[best] > len(ballots):
		return best, true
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
		lead, timeout = lead-1, changeTimeout // the open ones may all be in the current cluster, which wins a tie
	}
	if open > max(lead, 0) && waited < timeout {
		return current, false
	}
	return best, true
}

func count(ballots []Ballot) (votes map[uint64]int, best uint64, open int) {
	votes = make(map[uint64]int)
	for _, b := range ballots {
		switch {
		case b.Open:
			open++
		case b.Cluster != 0 && b.Away < voteLife:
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

// Admit returns m's standing with a client of this cluster, which may be zero. alone
// is set if no other connection has been admitted by its cluster's ID.
func (m *Member) Admit(cluster uint64, ballots []Ballot, alone bool, now time.Time) Standing {
	age := now.Sub(m.Opened)
	switch {
	case m.Cluster != 0 && m.Cluster == cluster:
		return Admitted
	case m.Cluster != 0 && cluster != 0:
		return Stray
	case m.Cluster != 0:
		return Pending
	case m.Identified:
		return Admitted
	case alone && m.Withheld && age >= withheldAfter:
		return Admitted // the calls that wait for the probe may be what keeps it back
	case m.Outcome == Failed && !slices.ContainsFunc(ballots, Ballot.counts):
		return Admitted // no member will ever name a cluster
	case cluster == 0 && age >= blindAfter+4*m.RoundTrip():
		return Admitted
	default:
		return Pending
	}
}
