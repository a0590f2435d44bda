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
	// spreadTimeout is how long the first streams wait for the remaining members,
	// so that they do not all land on the nearest.
	spreadTimeout = 100 * time.Millisecond
	// blindAfter is how long a client that has never had a probe answered waits,
	// before it takes it that something on the way swallows them.
	blindAfter = 2 * time.Second
	// withheldAfter is the same for a probe that an interceptor does not let out,
	// as one does that limits the calls in flight.
	withheldAfter = 250 * time.Millisecond
	// confirmations is how many probes in a row must show a new ID on a connection
	// that had another. A gateway may have one stray behind it.
	confirmations = 8
)

// Standing says whether a connection leads to the client's cluster.
type Standing int

// The standings.
const (
	// Unidentified has not said which cluster it is in.
	Unidentified Standing = iota
	// Undecided has, but the client has yet to choose its cluster.
	Undecided
	// Own is in the client's cluster, or cannot be asked.
	Own
	// Stray is in another cluster.
	Stray
)

// identity is the part of a Conn that knows who is at the other end.
type identity struct {
	identified bool
	cluster    uint64 // zero if it cannot be known
	member     uint64
	// gateway is set once different members have answered on the connection.
	gateway bool

	newCluster uint64
	newCount   int
}

func (id *identity) identify(kind ProbeKind, r Result) {
	if kind == Identify && (r.Outcome == Answered || r.Outcome == NotVoter || r.Outcome == Unsupported) {
		id.identified = true
	}
	if r.Member != 0 {
		id.gateway = id.gateway || id.member != 0 && id.member != r.Member
		id.member = r.Member
	}
	switch {
	case r.Cluster == 0:
	case id.cluster == 0, id.cluster == r.Cluster:
		id.cluster, id.newCount = r.Cluster, 0
	case id.newCluster != r.Cluster:
		id.newCluster, id.newCount = r.Cluster, 1
	default:
		if id.newCount++; id.newCount == confirmations {
			id.cluster, id.newCount = r.Cluster, 0
		}
	}
}

// Cluster returns the ID of c's cluster, or zero.
func (c *Conn) Cluster() uint64 { return c.cluster }

// Gateway reports whether different members have answered on c.
func (c *Conn) Gateway() bool { return c.gateway }

// chooseCluster settles which cluster the client uses. Each endpoint votes with
// the ID that it last showed, also while it is down, so a stray never wins just
// because the real members are away.
func (s *step) chooseCluster() {
	votes := make(map[uint64]int)
	var best uint64
	voters, open := 0, 0
	for _, e := range s.Endpoints {
		if e.Conn != nil && e.Conn.cluster != 0 {
			e.Cluster = e.Conn.cluster
		}
		if e.Removed {
			continue
		}
		voters++
		switch {
		case e.Cluster != 0:
			if votes[e.Cluster]++; votes[e.Cluster] > votes[best] {
				best = e.Cluster
			}
		case e.Conn == nil && e.DialErr == nil, e.Conn != nil && !e.Conn.identified && e.Conn.outcome != Failed:
			open++
		}
	}
	s.voters = voters
	s.unknowable = open == 0 && !slices.ContainsFunc(s.conns, func(c *Conn) bool { return c.cluster != 0 })

	switch {
	case best == 0:
		s.choosing = time.Time{}
	case votes[s.Cluster] > 0:
		if s.choosing = (time.Time{}); 2*votes[best] > voters {
			s.Cluster = best
		}
	default:
		rival := 0
		for id, n := range votes {
			if id != best {
				rival = max(rival, n)
			}
		}
		lead, timeout := votes[best]-rival, firstChoiceTimeout
		if s.Cluster != 0 {
			lead, timeout = lead-1, changeTimeout // the open endpoints may all be in the current cluster, which wins a tie
		}
		if s.choosing.IsZero() {
			s.choosing = s.now
		}
		if open == 0 || lead >= open || s.reached(s.choosing.Add(timeout)) {
			if s.Cluster == 0 {
				s.chosen = s.now
			}
			s.Cluster, s.choosing = best, time.Time{}
		}
	}
	s.Spreading = open > 0 && !s.chosen.IsZero() && !s.reached(s.chosen.Add(spreadTimeout))
}

func (s *step) standing(c *Conn) Standing {
	switch {
	case c.cluster != 0 && c.cluster == s.Cluster:
		return Own
	case c.cluster != 0 && s.Cluster == 0:
		return Undecided
	case c.cluster != 0:
		return Stray
	case c.identified, c.outcome == Failed && s.unknowable, s.Cluster == 0 && s.voters == 1, s.blind(c):
		return Own
	case s.withheld(c) && !slices.ContainsFunc(s.conns, func(other *Conn) bool { return other.cluster != 0 && other.cluster == s.Cluster }):
		return Own // the calls that wait for the probe may be what keeps it back
	default:
		return Unidentified
	}
}

// withheld reports whether c's first probe has not left the client for long.
func (s *step) withheld(c *Conn) bool {
	return c.starved() && c.asked.IsZero() && s.reached(c.launched.Add(withheldAfter))
}

// blind reports whether probes seem never to get through.
func (s *step) blind(c *Conn) bool {
	return !s.everAnswered && s.reached(c.opened.Add(blindAfter+4*c.latency()))
}
