package lease

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

// A model is a cluster with one lease, and the network to one client. A leader may be cut
// off, and then pause, wake and acknowledge until it has run for two election timeouts.
// Any message may be held up for any time.
//
// With old servers it allows more: a deposed leader acknowledges for ever, and its
// successor may come at once and add nothing to a TTL. No time is earned there.
type model struct {
	rng           *rand.Rand
	now           time.Time
	ttl, election time.Duration
	oldServers    bool
	leaders       []*modelLeader // the last is in office
	inFlight      []func()       // messages, each of which runs when it arrives
	freedAt       time.Time
	cutOff        bool // the client reaches only deposed leaders
	overloaded    bool // no read is answered

	client rule
	ledger ledger

	deposedAnswered bool
	earned          time.Duration // the most that was ever proven beyond a reading
}

type modelLeader struct {
	term     uint64
	expiry   time.Time
	begins   time.Time     // when it is elected
	paused   bool          // it neither answers nor runs
	wakesAt  time.Time     // at the earliest
	deposed  bool          // it is cut off, and has not heard of its successor
	ranAlone time.Duration // since then
}

// A rule tells the ledger of the answers that arrive at now. A nil field is the real rule.
type rule struct {
	read func(g *ledger, r reading, now time.Time)
	earn func(g *ledger, a ack, now time.Time)
	// earnsAnywhere lets old servers earn too.
	earnsAnywhere bool
}

func newModel(seed uint64, client rule) *model {
	if client.read == nil {
		client.read = func(g *ledger, r reading, _ time.Time) { g.read(r) }
	}
	if client.earn == nil {
		client.earn = (*ledger).earn
	}
	rng := rand.New(rand.NewPCG(seed, 0))
	m := &model{rng: rng, client: client, now: time.Unix(1e9, 0), ttl: seconds(2 + rng.Int64N(15)), oldServers: seed%2 == 0}
	m.election = m.upTo(5 * time.Second)
	m.leaders = []*modelLeader{{term: 2, expiry: m.now.Add(m.ttl)}}
	m.ledger.granted(1, ack{sent: m.now, term: 2, ttl: m.ttl})
	return m
}

func (m *model) upTo(d time.Duration) time.Duration { return time.Duration(1 + m.rng.Int64N(int64(d))) }

func (m *model) inOffice() *modelLeader  { return m.leaders[len(m.leaders)-1] }
func (m *model) anyLeader() *modelLeader { return m.leaders[m.rng.IntN(len(m.leaders))] }
func (m *model) send(arrive func())      { m.inFlight = append(m.inFlight, arrive) }

func (m *model) answers(leader *modelLeader) bool {
	switch {
	case leader.paused || m.now.Before(leader.begins):
		return false
	case leader.deposed:
		return m.oldServers || leader.ranAlone < 2*m.election
	default:
		return !m.cutOff
	}
}

func (m *model) step() {
	switch n := m.rng.IntN(200); {
	case n < 1:
		m.depose()
	case n < 3:
		m.overloaded = !m.overloaded
	case n < 5:
		m.pauseOrWake(m.anyLeader())
	case n < 10:
		if leader := m.anyLeader(); leader.paused {
			m.pauseOrWake(leader)
		}
	case n < 45:
		m.renew()
	case n < 55:
		m.read()
	case n < 90:
		m.pass(m.upTo(400 * time.Millisecond))
	case len(m.inFlight) > 0:
		i := m.rng.IntN(len(m.inFlight))
		arrive := m.inFlight[i]
		m.inFlight = slices.Delete(m.inFlight, i, i+1)
		arrive()
	}
}

// pauseOrWake makes no pause shorter than maxEarningGap, since the rule is known to miss those.
func (m *model) pauseOrWake(leader *modelLeader) {
	if !m.now.Before(leader.wakesAt) {
		leader.paused = !leader.paused
		leader.wakesAt = m.now.Add(maxEarningGap)
	}
}

// depose cuts the leader off. Its successor takes an election timeout, and adds one to the TTL.
func (m *model) depose() {
	old := m.inOffice()
	if m.now.Before(old.begins) {
		return
	}
	old.deposed = true
	if m.rng.IntN(2) == 0 {
		m.pauseOrWake(old)
	}
	election := m.election
	if m.oldServers {
		election *= time.Duration(m.rng.IntN(2))
	}
	next := &modelLeader{term: old.term + 1 + m.rng.Uint64N(2), begins: m.now.Add(election)}
	if m.freedAt.IsZero() {
		next.expiry = next.begins.Add(m.ttl + election)
	}
	m.leaders, m.cutOff = append(m.leaders, next), m.rng.IntN(2) == 0
}

func (m *model) pass(d time.Duration) {
	for _, leader := range m.leaders {
		if leader.deposed && !leader.paused {
			leader.ranAlone += d
		}
	}
	leader, then := m.inOffice(), m.now
	m.now = m.now.Add(d)
	if m.freedAt.IsZero() && !leader.paused && !leader.expiry.After(m.now) {
		m.freedAt = retry.Latest(leader.expiry, then)
	}
}

func (m *model) renew() {
	a, leader := ack{sent: m.now, ttl: m.ttl}, m.inOffice()
	if m.rng.IntN(8) == 0 {
		leader = m.anyLeader()
	} else if m.cutOff {
		leader = m.leaders[len(m.leaders)-2]
	}
	var arrive func()
	arrive = func() {
		if leader.paused && m.rng.IntN(8) > 0 {
			m.send(arrive) // it waits in the socket
			return
		}
		if !m.answers(leader) || !leader.expiry.After(m.now) {
			return
		}
		m.deposedAnswered = m.deposedAnswered || leader.deposed
		leader.expiry = m.now.Add(m.ttl)
		a.term = min(leader.term, m.anyLeader().term+m.rng.Uint64N(8)) // a follower that forwards it may lag
		m.send(func() {
			if !m.oldServers || m.client.earnsAnywhere {
				m.client.earn(&m.ledger, a, m.now)
			}
			m.ledger.acknowledged(1, a)
			m.earned = max(m.earned, m.ledger.tenure.proven.Sub(m.ledger.tenure.sent))
		})
	}
	m.send(arrive)
}

func (m *model) read() {
	r := reading{sent: m.now}
	m.send(func() {
		if m.answers(m.inOffice()) && !m.overloaded {
			r.term = m.inOffice().term
			m.send(func() { m.client.read(&m.ledger, r, m.now) })
		}
	})
}

// run reports whether the lease's deadline was ever later than the moment it was freed.
func (m *model) run() (late bool) {
	for range 1500 {
		m.step()
		if !m.freedAt.IsZero() && m.ledger.lookup(1).deadline.After(m.freedAt) {
			return true
		}
	}
	return false
}

const modelRuns = 1000

func TestNoDeadlineIsLaterThanTheModelFreesItsLease(t *testing.T) {
	var freed, extended, earned int
	for seed := range uint64(modelRuns) {
		m := newModel(seed, rule{})
		granted := m.ledger.lookup(1).deadline
		if m.run() {
			t.Fatalf("seed %d: the lease was freed %v before its deadline", seed, m.ledger.lookup(1).deadline.Sub(m.freedAt))
		}
		if m.deposedAnswered && !m.freedAt.IsZero() {
			freed++
		}
		if m.ledger.lookup(1).deadline.Sub(granted) > m.ttl {
			extended++
		}
		if m.earned > time.Second {
			earned++
		}
	}
	if min(freed, extended, earned) < modelRuns/5 {
		t.Errorf("the runs show little: %d freed a lease that a deposed leader renewed, %d kept one for two TTLs, and %d earned a second",
			freed, extended, earned)
	}
}

func TestTheModelCatchesNaiveRules(t *testing.T) {
	for name, naive := range map[string]rule{
		"acknowledgements count alone": {read: func(g *ledger, _ reading, now time.Time) { g.read(reading{sent: now.Add(time.Hour)}) }},
		"a read in any term confirms":  {read: func(g *ledger, r reading, _ time.Time) { g.read(reading{sent: r.sent}) }},
		"a read counts from its reply": {read: func(g *ledger, r reading, now time.Time) { g.read(reading{sent: now, term: r.term}) }},
		"a read is good for 1.8 s": {read: func(g *ledger, r reading, _ time.Time) {
			g.read(reading{sent: r.sent.Add(1800 * time.Millisecond), term: r.term})
		}},
		"an old server earns time":  {earnsAnywhere: true},
		"a gap of any length earns": {earn: func(g *ledger, a ack, _ time.Time) { g.earn(a, g.lastAck.sent) }},
		"a gap earns twice its length": {earn: func(g *ledger, a ack, now time.Time) {
			before := g.tenure.proven
			g.earn(a, now)
			g.tenure.proven = g.tenure.proven.Add(g.tenure.proven.Sub(before))
		}},
		"renewals that queued up in a pause earn": {earn: func(g *ledger, a ack, _ time.Time) { g.earn(a, a.sent) }},
	} {
		caught := false
		for seed := uint64(0); seed < modelRuns && !caught; seed++ {
			caught = newModel(seed, naive).run()
		}
		if !caught {
			t.Errorf("%s: the model did not catch it", name)
		}
	}
}
