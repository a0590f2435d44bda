package balancer

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// bestLife is how long a connection's quickest call is remembered.
	bestLife = 30 * time.Second
	// minCalls is how many calls a best time must rest on. One or two may have met a stall,
	// and a member that is passed over gets few calls with which to correct that.
	minCalls = 3
	// failureTime is the shortest time recorded for a call that its member has failed, so that a
	// member which fails quickly does not look fast.
	failureTime = time.Second
	// A connection is passed over only if its best time exceeds another's average by both of
	// these. The margins are wider than the differences between members in one zone.
	clearMargin  = 5 * time.Millisecond
	clearPercent = 14
	// Every openRound-th round of turns passes over nobody, which keeps all times fresh.
	openRound = 16
	// Nor do a client's first calls, whose number is random, up to maxOpenCalls. Otherwise a fleet
	// that starts together would all turn to its near member before any could see that fill up.
	maxOpenCalls = 32
)

// A pace is how long one sort of call has taken on one connection.
//
// A connection's best time is compared with the others' averages. So a member that is far away
// is passed over, but only while a nearer one stays quick under the extra load. Comparing best
// with best, or average with average, would have all clients crowd onto the same member.
//
// Calls take no lock. If two end at once, the time of one may be lost.
type pace struct {
	best    atomic.Int64
	bestAt  stamp
	calls   atomic.Int32 // since a best time was last forgotten, up to about minCalls
	average atomic.Int64 // zero until a call has ended
}

func (p *pace) add(took time.Duration, now time.Time) {
	best, known := p.bestTime(now)
	if !known {
		p.calls.Store(1)
	} else if p.calls.Load() < minCalls {
		p.calls.Add(1)
	}
	if !known || took <= best {
		p.best.Store(int64(took))
		p.bestAt.store(now)
	}
	// The average rises faster than it falls, so that a preferred member that slows down loses
	// its place within a few calls.
	switch average := p.averageTime(); {
	case average == 0:
		p.average.Store(int64(max(took, 1)))
	case took > average:
		p.average.Add(int64(took-average) / 4)
	default:
		p.average.Store(int64(average - (average-took)/16))
	}
}

func (p *pace) bestTime(now time.Time) (best time.Duration, known bool) {
	return time.Duration(p.best.Load()), now.Sub(p.bestAt.load()) < bestLife
}

func (p *pace) averageTime() time.Duration { return time.Duration(p.average.Load()) }

// clearlySlower reports whether even p's best call was clearly slower than average, which is
// another connection's average time.
func (p *pace) clearlySlower(average time.Duration, now time.Time) bool {
	best, known := p.bestTime(now)
	margin := max(clearMargin, average*clearPercent/100)
	return known && p.calls.Load() >= minCalls && best-average > margin
}

// usualResolution is what usualTime is rounded down to. Quick calls round to zero, and so do not
// write to memory that all calls share.
const usualResolution = 10 * time.Millisecond

// usualTime is how long the slower calls of one kind have lately taken, on any connection.
// A call is late only when it takes much longer, so slowness that has proved harmless sets
// off no probes.
//
// It loses an eighth with each quicker call, and halves each second. So one slow call does
// not put off failover for long, whether calls are many or few.
type usualTime struct {
	nanos atomic.Int64
	setAt stamp
}

func (u *usualTime) add(took time.Duration, now time.Time) {
	next := max(took, u.at(now)*7/8).Truncate(usualResolution)
	if next > 0 || u.nanos.Load() > 0 {
		u.nanos.Store(int64(next))
		u.setAt.store(now)
	}
}

func (u *usualTime) at(t time.Time) time.Duration {
	nanos := u.nanos.Load()
	if nanos == 0 {
		return 0
	}
	age := max(t.Sub(u.setAt.load()), 0)
	return time.Duration(float64(nanos) * math.Exp2(-age.Seconds()))
}
