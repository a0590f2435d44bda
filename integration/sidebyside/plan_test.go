package sidebyside

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// roundLength outlasts a lease, so that one which is not renewed is lost.
	roundLength = leaseTTL + time.Second
	leaseTTL    = 8 * time.Second
	// slowerBy is what a link that slows down adds to a round trip. It makes no call late.
	slowerBy = 80 * time.Millisecond
	// retransmission is how long a connection stalls on Linux for a packet that is lost.
	retransmission = 200 * time.Millisecond
)

// A plan is all that is random in one round.
type plan struct {
	leader          int // the member that leads when the plan is made
	watches, leases int
	roundTrips      []time.Duration // by link
	bytesPerSecond  int             // or zero for no limit
	largeValue      int             // the size of one event, and of one Put
	steps           []step
	mild            bool // nothing comes on top of the main impairment, which would drown it
}

// A step is something that happens to all sides at once.
type step struct {
	at     time.Duration
	action action
	target int // the link or the member, if the action has one
}

type action string

const (
	reset       action = "reset"
	staleTokens action = "stale tokens"

	pause    action = "pause link"
	resume   action = "resume link"
	slowDown action = "slow down link"
	speedUp  action = "speed up link"

	freeze  action = "freeze member"
	thaw    action = "thaw member"
	isolate action = "isolate member"
	rejoin  action = "rejoin member"
	kill    action = "kill member"
	restart action = "restart member"
)

var undo = map[action]action{pause: resume, slowDown: speedUp, freeze: thaw, isolate: rejoin, kill: restart}

// A kind adds the main impairment of a round to its plan.
type kind func(p *plan, random *rand.Rand, s setup)

var kinds = []kind{oneZone, pauses, thinLink, longRoundTrip, lostQuorum, allMembersPause, resets, oneBadLink, oneBadMember}

func newPlan(random *rand.Rand, main kind, s setup, leader int) plan {
	p := plan{
		leader:     leader,
		watches:    between(random, 200, 400),
		leases:     between(random, 20, 60),
		roundTrips: slices.Repeat([]time.Duration{millis(random, 20, 120)}, s.links()),
		largeValue: between(random, 1_000, 200_000),
	}
	if *duration == 0 {
		p.watches, p.leases = p.watches/4, p.leases/2 // or the setups would starve each other of CPU
	}
	if *grpcProxy {
		p.watches /= 4 // it opens them one by one, and each costs it a watch of its own
	}
	// In half of the rounds, the members are at different distances.
	if random.IntN(2) == 0 {
		for link := range p.roundTrips {
			p.roundTrips[link] = millis(random, 0, 300)
		}
		p.roundTrips[random.IntN(s.links())] = 0
	}
	main(&p, random, s)
	if !p.mild {
		p.addMore(random, s)
	}
	slices.SortStableFunc(p.steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	return p
}

func (p *plan) addMore(random *rand.Rand, s setup) {
	// In half of the rounds, a second impairment comes on top.
	switch at := millis(random, 0, 7000); random.IntN(4) {
	case 0:
		p.steps = append(p.steps, step{at: at, action: reset})
	case 1:
		length := millis(random, 100, 1500)
		for link := range s.links() {
			p.inflict(pause, link, at, length)
		}
	}
	if s.auth() && random.IntN(4) > 0 {
		p.steps = append(p.steps, step{at: millis(random, 0, 7000), action: staleTokens})
	}
}

// oneZone is a healthy cluster next door, where a small cost shows.
func oneZone(p *plan, _ *rand.Rand, _ setup) {
	clear(p.roundTrips)
	p.watches, p.leases, p.largeValue, p.mild = 10, 3, 1_000, true
}

// oneBadLink has the link to the leader slow down, and then lose packets.
func oneBadLink(p *plan, random *rand.Rand, s setup) {
	oneZone(p, random, s)
	link, turn := p.leader%s.links(), millis(random, 4000, 6000)
	p.inflict(slowDown, link, 0, turn)
	for at := turn; at < roundLength; at += retransmission + millis(random, 100, 900) {
		p.inflict(pause, link, at, retransmission)
	}
}

// oneBadMember takes one member away, once the tokens that it has not seen may have expired.
func oneBadMember(p *plan, random *rand.Rand, s setup) {
	oneZone(p, random, s)
	fault, member := []action{freeze, kill}[random.IntN(2)], []int{p.leader, random.IntN(s.members)}[random.IntN(2)]
	p.inflict(fault, member, shortTokenTTL+millis(random, 0, 500), millis(random, 2500, 3500))
}

func resets(p *plan, random *rand.Rand, _ setup) {
	for range between(random, 1, 3) {
		p.steps = append(p.steps, step{at: millis(random, 0, 8000), action: reset})
	}
}

// pauses stops one link after another, so that both clients are hit, whichever
// member they are on.
func pauses(p *plan, random *rand.Rand, s setup) {
	at := millis(random, 0, 500)
	for _, link := range random.Perm(s.links()) {
		length := millis(random, 2000, 2800)
		p.inflict(pause, link, at, length)
		at += length
	}
}

func thinLink(p *plan, random *rand.Rand, _ setup) {
	p.bytesPerSecond = between(random, 12_000, 60_000)
	p.largeValue = p.bytesPerSecond * between(random, 2, 5)
}

func longRoundTrip(p *plan, random *rand.Rand, _ setup) {
	more := millis(random, 500, 3200)
	for link := range p.roundTrips {
		p.roundTrips[link] += more
	}
	p.largeValue = 1_000 // or flow control would take many round trips
}

// lostQuorum takes a majority away, for less or for more than a lease can bear.
func lostQuorum(p *plan, random *rand.Rand, s setup) {
	faults := []action{freeze, kill}
	if s.members > 1 {
		faults = append(faults, isolate)
	}
	fault, at, length := faults[random.IntN(len(faults))], millis(random, 0, 2000), millis(random, 2000, 7000)
	for _, member := range random.Perm(s.members)[:s.members/2+1] {
		p.inflict(fault, member, at, length)
	}
}

// allMembersPause stops every member at once, as the hang of a shared disk or host does.
func allMembersPause(p *plan, random *rand.Rand, s setup) {
	for at := millis(random, 0, 2000); at < roundLength-2*time.Second; at += millis(random, 3000, 5000) {
		length := millis(random, 500, 2500)
		for member := range s.members {
			p.inflict(freeze, member, at, length)
		}
	}
}

func (p *plan) inflict(fault action, target int, at, length time.Duration) {
	p.steps = append(p.steps, step{at, fault, target}, step{at + length, undo[fault], target})
}

func (p plan) has(a action) bool {
	return slices.ContainsFunc(p.steps, func(s step) bool { return s.action == a })
}

// even reports whether the members are equally far, and all stay well.
func (p plan) even() bool {
	return slices.Min(p.roundTrips) == slices.Max(p.roundTrips) && p.bytesPerSecond == 0 && len(p.steps) == 0
}

// singlesOut reports whether a fault hits some members or links while it spares others.
func (p plan) singlesOut() bool {
	hit := make(map[step]int)
	for _, s := range p.steps {
		if undo[s.action] != "" {
			hit[step{at: s.at, action: s.action}]++
		}
	}
	return slices.ContainsFunc(slices.Collect(maps.Values(hit)), func(n int) bool { return n < len(p.roundTrips) })
}

func (p plan) String() string {
	s := fmt.Sprintf("%d watches, %d leases, a value of %d B, round trips of %v", p.watches, p.leases, p.largeValue, p.roundTrips)
	if p.bytesPerSecond > 0 {
		s += fmt.Sprintf(", %d B/s", p.bytesPerSecond)
	}
	for _, step := range p.steps {
		s += fmt.Sprintf("; %v %s", step.at, step.action)
		if step.action != reset && step.action != staleTokens {
			s += fmt.Sprint(" ", step.target)
		}
	}
	return s
}

func between(random *rand.Rand, low, high int) int { return low + random.IntN(high-low+1) }

func millis(random *rand.Rand, low, high int) time.Duration {
	return time.Duration(between(random, low, high)) * time.Millisecond
}
