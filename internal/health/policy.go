// Package health is the failover policy. Observations and a time go in, and
// advice comes out: it has no network, clock or lock of its own.
//
// It follows these rules:
//
//   - Real work is the first sensor. A late call sets off a probe.
//   - A member is judged by progress, and by comparison. It is bad when another
//     has completed a quorum read that began later, and its own is not done. If
//     all are alike, nothing moves.
//   - A connection that is carrying data is slow, not dead.
//   - Advice only ever opens something beside what may still work.
//   - What does not help is tried less and less often.
package health

import (
	"slices"
	"time"
)

// pauseSlack is how late a Step may come before the silence of others is put
// down to this process.
const pauseSlack = 250 * time.Millisecond

// A Policy is the health state of one client.
type Policy struct {
	// Endpoints has each distinct endpoint once, and Draining the connections
	// that take no new calls but are still open. The caller keeps both up to date.
	Endpoints []*Endpoint
	Draining  []*Conn
	// Cluster is the ID of the client's cluster, or zero.
	Cluster uint64
	// Spreading is set while new streams should wait for more members.
	Spreading bool

	interval     time.Duration
	next         time.Time // when the next Step is due
	resumed      time.Time // when this process last woke from a pause
	lastActive   time.Time
	everAnswered bool
	choosing     time.Time // since when the cluster is open to choice
	chosen       time.Time // when the first was chosen
	leaderless   time.Time // since when no member has had a leader
}

// An Endpoint is one address, with the connection to it.
type Endpoint struct {
	// Conn is nil while there is no connection, which has been so since Down.
	// DialErr is then the cause, if an attempt has failed.
	Conn    *Conn
	Down    time.Time
	DialErr error
	Spare   *Conn
	// Removed is set for one that is no longer listed, but still carries calls or streams.
	Removed bool
	// Cluster is the ID that it last showed, or zero.
	Cluster uint64

	// Status and Action are the output of the latest Step.
	Status Status
	Action SpareAction

	spare
}

// Demand is what the client's callers want.
type Demand struct {
	// Calls is set if a call has begun since the last Step, or is in flight.
	Calls bool
	// Held is set if a call is waiting for a member that it may use.
	Held bool
	// WantProof is set if a write found members whose last success is old.
	WantProof bool
}

// A Plan is the part of a Step's output that concerns the whole client.
type Plan struct {
	// Next is when to step again even if nothing happens, or zero.
	Next time.Time
	// Leaderless asks that streams which require a leader be told there is none.
	Leaderless bool
	// NoQuorum is set if every member is known to be bad, or is overdue.
	NoQuorum bool
}

// New returns a Policy that probes at this interval. With zero it sends no
// probes, and only tracks which endpoints are unreachable.
func New(interval time.Duration) *Policy { return &Policy{interval: interval} }

// Drain notes that e's connection takes no more calls.
func (e *Endpoint) Drain(now time.Time) {
	e.Conn.closed, e.Conn.endpoint = now, e
	e.Conn = nil
}

// Lost notes that e's connection has closed, or that the server is closing it.
func (p *Policy) Lost(e *Endpoint, now time.Time) {
	e.Drain(now)
	e.Down = now
	if now.Sub(p.lastActive) > p.interval {
		return
	}
	for _, other := range p.Endpoints {
		if other.Conn != nil {
			other.Conn.doubt(now) // it may have been the leader's
		}
	}
}

// A step is one look at all members.
type step struct {
	*Policy
	Demand
	now    time.Time
	due    time.Time // when to look again
	active bool
	conns  []*Conn // of the listed endpoints
	voters int
	// unknowable is set if no connection has said which cluster it is in, or will.
	unknowable bool
	// To judge a member that is in trouble, the others need a success that began
	// after proofAfter.
	proofAfter time.Time
}

// Step updates the advice for each connection and endpoint.
func (p *Policy) Step(now time.Time, d Demand) Plan {
	s := &step{Policy: p, Demand: d, now: now}
	var plan Plan
	if p.interval > 0 {
		plan = s.run()
	}
	for _, e := range p.Endpoints {
		s.updateStatus(e)
	}
	p.next, plan.Next = s.due, s.due
	return plan
}

func (s *step) run() Plan {
	if !s.next.IsZero() && s.now.Sub(s.next) > pauseSlack {
		s.resumed = s.now
	}
	var open []*Conn
	for _, e := range s.Endpoints {
		for _, c := range []*Conn{e.Conn, e.Spare} {
			if c != nil {
				open = append(open, c)
			}
		}
		if e.Conn != nil && !e.Removed {
			s.conns = append(s.conns, e.Conn)
		}
	}
	streams := slices.ContainsFunc(slices.Concat(open, s.Draining), func(c *Conn) bool { return c.Streams })
	if s.Calls || streams {
		s.lastActive = s.now
	}
	s.active = s.now.Sub(s.lastActive) < s.interval

	for _, c := range open {
		s.observe(c)
	}
	s.chooseCluster()
	for _, c := range open {
		c.Advice = Advice{Rating: Rating{Standing: s.standing(c)}}
	}
	for _, c := range open {
		s.compare(c)
	}
	for _, c := range open {
		s.rate(c)
		s.advise(c)
	}
	for _, c := range s.Draining {
		s.adviseDraining(c)
	}
	for _, c := range open {
		s.schedule(c)
		c.Cancel, c.cancel = c.cancel, nil
	}
	for _, e := range s.Endpoints {
		e.Action = s.replace(e)
	}
	plan := Plan{NoQuorum: !slices.ContainsFunc(s.conns, s.hopeful)}
	plan.Leaderless = s.endLeaderless(plan.NoQuorum && streams)
	return plan
}

// reached reports whether t has come, and otherwise asks for a Step at t.
func (s *step) reached(t time.Time) bool {
	if !t.After(s.now) {
		return true
	}
	if s.due.IsZero() || t.Before(s.due) {
		s.due = t
	}
	return false
}

func (s *step) intervals(n float64) time.Duration { return time.Duration(n * float64(s.interval)) }
