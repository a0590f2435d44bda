package sidebyside

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

const (
	// roundLength outlasts a lease, so that one which is not renewed is lost.
	roundLength = leaseTTL + time.Second
	leaseTTL    = 8 * time.Second
)

// A plan is all that is random in one round.
type plan struct {
	watches, leases int
	roundTrip       time.Duration
	bytesPerSecond  int // or zero for no limit
	largeValue      int // the size of one event, and of one Put
	steps           []step
}

// A step is something that happens to both sides at once.
type step struct {
	at     time.Duration
	action action
	link   int // for pause and resume
}

type action string

const (
	pause       action = "pause"
	resume      action = "resume"
	reset       action = "reset"
	staleTokens action = "stale tokens"
)

// A kind adds the main impairment of a round to its plan.
type kind func(p *plan, random *rand.Rand, links int)

var kinds = []kind{resets, pauses, thinLink, longRoundTrip}

func newPlan(random *rand.Rand, main kind, setup cluster.Config) plan {
	p := plan{
		watches:    between(random, 200, 400),
		leases:     between(random, 20, 60),
		roundTrip:  millis(random, 20, 120),
		largeValue: between(random, 1_000, 200_000),
	}
	main(&p, random, setup.Size)
	// In half of the rounds, a second impairment comes on top.
	switch at := millis(random, 0, 7000); random.IntN(4) {
	case 0:
		p.steps = append(p.steps, step{at: at, action: reset})
	case 1:
		length := millis(random, 100, 1500)
		for link := range setup.Size {
			p.pause(link, at, length)
		}
	}
	if setup.Auth && random.IntN(4) > 0 {
		p.steps = append(p.steps, step{at: millis(random, 0, 7000), action: staleTokens})
	}
	slices.SortStableFunc(p.steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	return p
}

func resets(p *plan, random *rand.Rand, _ int) {
	for range between(random, 1, 3) {
		p.steps = append(p.steps, step{at: millis(random, 0, 8000), action: reset})
	}
}

// pauses stops one link after another, so that both clients are hit, whichever
// member they are on.
func pauses(p *plan, random *rand.Rand, links int) {
	at := millis(random, 0, 500)
	for _, link := range random.Perm(links) {
		length := millis(random, 2000, 2800)
		p.pause(link, at, length)
		at += length
	}
}

func thinLink(p *plan, random *rand.Rand, _ int) {
	p.bytesPerSecond = between(random, 12_000, 60_000)
	p.largeValue = p.bytesPerSecond * between(random, 2, 5)
}

func longRoundTrip(p *plan, random *rand.Rand, _ int) {
	p.roundTrip = millis(random, 500, 3500)
	p.largeValue = 1_000 // or flow control would take many round trips
}

func (p *plan) pause(link int, at, length time.Duration) {
	p.steps = append(p.steps, step{at, pause, link}, step{at + length, resume, link})
}

// transferTime returns how long the large value can hold up a connection. A reset
// starts it over, at once for the client that resumes its watch first.
func (p plan) transferTime() time.Duration {
	if p.bytesPerSecond == 0 {
		return 0
	}
	size := p.largeValue
	for _, step := range p.steps {
		if step.action == reset {
			size += p.largeValue
		}
	}
	return time.Duration(size) * time.Second / time.Duration(p.bytesPerSecond)
}

func (p plan) String() string {
	s := fmt.Sprintf("%d watches, %d leases, a value of %d B, a round trip of %v", p.watches, p.leases, p.largeValue, p.roundTrip)
	if p.bytesPerSecond > 0 {
		s += fmt.Sprintf(", %d B/s", p.bytesPerSecond)
	}
	for _, step := range p.steps {
		s += fmt.Sprintf("; %v %s", step.at, step.action)
		if step.action == pause || step.action == resume {
			s += fmt.Sprintf(" link %d", step.link)
		}
	}
	return s
}

func between(random *rand.Rand, low, high int) int { return low + random.IntN(high-low+1) }

func millis(random *rand.Rand, low, high int) time.Duration {
	return time.Duration(between(random, low, high)) * time.Millisecond
}
