package pool

import (
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A picker is an immutable view of the connected members. Picking takes no
// lock and allocates nothing.
type picker struct {
	b       *members
	choices []choice
	err     error // why there are no choices
}

type choice struct {
	*Member
	condition  Condition
	recovering bool
}

// A rank says how much a member is preferred. Calls take turns among the
// members of the best rank there is, so if all are bad, all are used.
type rank int

const (
	rankProven     rank = iota // it worked a moment ago
	rankRecovering             // the same, but it was bad not long before
	rankUnchecked
	rankBad
)

var errMemberGone = status.Error(codes.Unavailable, "etcdx: the connection to this member is closed")

func (p *picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	call := CallOf(info.Ctx)
	var route Route
	if call != nil {
		route = call.Route
	}
	now := time.Now()

	m := route.Only
	switch {
	case m != nil && !m.ready.Load():
		return balancer.PickResult{}, errMemberGone
	case m != nil:
	case len(p.choices) == 0:
		if call != nil {
			call.blocked.Store(p.b)
		}
		return balancer.PickResult{}, p.err
	default:
		p.b.noteCall(now)
		m = p.choose(now, route.Avoid)
	}
	if call != nil {
		call.picked(m, now)
		if call.tethered.Load() {
			p.b.kick()
		}
	}
	return balancer.PickResult{SubConn: m.sc}, nil
}

func (p *picker) choose(now time.Time, avoid *Member) *Member {
	var turn uint32
	if avoid == nil {
		turn = p.b.turn.Add(1)
	} else {
		// Taking turns could fall in step with a login, and miss a member.
		turn = rand.Uint32()
		if !slices.ContainsFunc(p.choices, func(c choice) bool {
			return c.Member != avoid && c.condition != Silent && c.condition != Learner
		}) {
			avoid = nil
		}
	}

	best := make([]*Member, 0, 8) // on the stack for any sane cluster
	bestRank := rankBad
	for _, c := range p.choices {
		r := p.rank(c, now)
		if c.Member == avoid || r > bestRank {
			continue
		}
		if r < bestRank {
			best, bestRank = best[:0], r
		}
		best = append(best, c.Member)
	}
	return best[turn%uint32(len(best))]
}

func (p *picker) rank(c choice, now time.Time) rank {
	switch {
	case c.condition.bad():
		return rankBad
	case p.b.interval <= 0 || now.Sub(c.worked.load()) > p.b.interval+minPatience:
		return rankUnchecked
	case c.recovering:
		return rankRecovering
	default:
		return rankProven
	}
}

// hasProof reports whether some member has worked a moment ago.
func (p *picker) hasProof(now time.Time) bool {
	return slices.ContainsFunc(p.choices, func(c choice) bool { return p.rank(c, now) <= rankRecovering })
}
