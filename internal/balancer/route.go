package balancer

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/etcdx/etcdx/internal/health"
)

// route returns the connection whose turn it is.
func (k *pick) route() choice {
	route := &k.call.route
	if traitsOf[route.Kind].toLeader {
		if leader, ok := k.leader(); ok {
			return leader
		}
	}
	if route.Avoid != nil {
		return k.avoiding(route.Avoid)
	}
	if route.Serializable && k.best[0].State == health.Silent { // a learner can serve this read, and a silent member cannot
		return k.oneOf(orAll(k.all, func(c choice) bool { return c.State == health.Learner }))
	}
	return k.oneOf(k.best)
}

// leader returns the leader, unless that is unknown or another member is better for the call.
func (k *pick) leader() (leader choice, ok bool) {
	route := &k.call.route
	leader, known := k.find(func(c choice) bool { return c.Leads && c.Conn != route.Avoid })
	switch {
	case !known:
		return choice{}, false
	case route.Kind.staysOn(leader.Rating):
		return leader, true
	case route.Kind == MoveLeader: // no other member can serve it
		return leader, leader.State.Untroubled()
	default:
		return leader, leader.State.Untroubled() && leader.State == k.best[0].State
	}
}

// avoiding returns the best connection other than avoid. If none of the others answers, it picks
// as usual, and may return avoid.
func (k *pick) avoiding(avoid *Conn) choice {
	others := bestOf(orAll(k.all, func(c choice) bool { return c.Conn != avoid }))
	if state := others[0].State; state.Admitted() && !state.Answers() {
		return k.oneOf(k.best)
	}
	return k.oneOf(others)
}

// oneOf gives the choices turns, and passes over any that is clearly slower than another.
func (k *pick) oneOf(choices []choice) choice {
	route, n := &k.call.route, uint64(len(choices))
	switch {
	case n == 1:
		return choices[0]
	case route.Kind == Watch, route.Kind == KeepAlive:
		return choices[rand.N(n)]
	}
	calls := k.b.turns[route.Kind].Add(1)
	turn := k.b.firstTurn + calls
	passesOverNobody := turn/n%openRound == 0 || calls <= k.b.firstTurn%maxOpenCalls
	if sort := route.sort(); sort != untimed && !passesOverNobody {
		var room [8]choice // so that a pick allocates nothing
		choices = k.notClearlySlower(room[:0], choices, sort)
	}
	return choices[turn%uint64(len(choices))]
}

// notClearlySlower appends to kept those of choices that are not clearly slower than the
// quickest. That one is always among them.
func (k *pick) notClearlySlower(kept, choices []choice, sort sort) []choice {
	quickest, lowest := -1, time.Duration(math.MaxInt64)
	for i, c := range choices {
		if average := c.paces[sort].averageTime(); average > 0 && average < lowest {
			quickest, lowest = i, average
		}
	}
	if quickest < 0 {
		return append(kept, choices...) // no call has ended yet
	}
	for i, c := range choices {
		if i == quickest || !c.paces[sort].clearlySlower(lowest, k.now) {
			kept = append(kept, c)
		}
	}
	return kept
}
