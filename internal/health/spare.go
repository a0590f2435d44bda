package health

import "time"

const (
	// A second connection is tried once the first has been bad for spareAfter, or
	// for urgentSpareAfter if it is silent and calls have nowhere else to go.
	spareAfter       = 3 * time.Second
	urgentSpareAfter = 300 * time.Millisecond
	// Each try has twice as long as the one before, within these limits.
	minSpareDelay = 2 * time.Second
	maxSpareDelay = 30 * time.Second
)

// SpareAction is what to do about a second connection to an endpoint.
type SpareAction int

// The actions.
const (
	NoChange SpareAction = iota
	// OpenSpare asks for one. The caller sets Spare once it is open.
	OpenSpare
	// CloseSpare gives it up.
	CloseSpare
	// PromoteSpare has made it the endpoint's Conn. The old one drains.
	PromoteSpare
)

// spare is the part of an Endpoint that tracks its second connection.
type spare struct {
	trying bool
	until  time.Time // when the current try ends, and the next may begin
	delay  time.Duration
}

// replace tries a new connection beside a bad one. That gets past a connection
// that is half-open, and past a bad member behind a name or a TCP balancer. A
// member that is only paused or slow answers on the old one first, and keeps it.
func (s *step) replace(e *Endpoint) SpareAction {
	c := e.Conn
	wanted := c != nil && !e.Removed && s.needsSpare(c)
	switch {
	case !e.trying:
		if !wanted || !s.active || !s.reached(e.until) {
			return NoChange
		}
		if s.now.Sub(e.until) > maxSpareDelay {
			e.delay = 0
		}
		e.delay = min(max(2*e.delay, minSpareDelay+4*c.latency()), maxSpareDelay)
		e.trying, e.until = true, s.now.Add(e.delay)
		s.reached(e.until)
		return OpenSpare
	case wanted && e.Spare != nil && s.betterThan(e.Spare, c):
		if !s.reached(e.Spare.checked.Add(minTimeout)) {
			return NoChange // the old one's answer may be about to arrive
		}
		e.Drain(s.now)
		e.Conn, e.Spare, e.trying = e.Spare, nil, false
		return PromoteSpare
	case wanted && (e.Spare == nil || e.Spare.failing.IsZero()) && !s.reached(e.until):
		return NoChange
	default:
		e.Spare, e.trying = nil, false
		s.reached(s.now.Add(minTimeout))
		return CloseSpare
	}
}

func (s *step) needsSpare(c *Conn) bool {
	since, bad := s.badSince(c)
	if !bad || c.outcome == NotVoter || c.Standing == Stray || s.receiving(c) {
		return false
	}
	alone := s.healthySince(c, time.Time{}) == nil
	switch {
	case !s.silent(c):
		return alone && s.reached(since.Add(spareAfter))
	case alone && (s.Held || !c.OldestCall.IsZero()):
		return s.reached(later(since, c.asked).Add(urgentSpareAfter))
	default:
		return s.reached(later(since, c.asked).Add(spareAfter))
	}
}

func (s *step) betterThan(spare, old *Conn) bool {
	if spare.cluster != 0 && old.cluster != 0 && spare.cluster != old.cluster {
		// Following it would end every watch and lease, so the old one must be dead.
		return s.silent(old) && s.now.Sub(later(old.asked, old.LastByte)) >= deadAfter
	}
	return spare.outcome == Quorum || s.silent(old) && !spare.checked.IsZero() && spare.outcome != Answered
}
