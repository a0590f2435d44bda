package lease

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

// A model is a cluster with one lease, and the network to one client. It allows all that
// etcd does and more: any leader, deposed or not, may pause, wake and acknowledge, and
// any message may be held up for any time.
type model struct {
	rng             *rand.Rand
	now             time.Time
	ttl, election   time.Duration
	leaders         []*modelLeader // the last is in office
	inFlight        []func()       // messages, each of which runs when it arrives
	freedAt         time.Time
	client          rule
	ledger          ledger
	deposedAnswered bool
	cutOff          bool // the client reaches only deposed leaders
}

type modelLeader struct {
	term   uint64
	expiry time.Time
	paused bool
}

// A rule tells the ledger of a reading, which has been answered at now.
type rule func(g *ledger, r reading, now time.Time)

func newModel(seed uint64, client rule) *model {
	rng := rand.New(rand.NewPCG(seed, 0))
	m := &model{rng: rng, client: client, now: time.Unix(1e9, 0), ttl: seconds(2 + rng.Int64N(30))}
	m.election = time.Duration(1 + rng.Int64N(int64(10*time.Second)))
	m.leaders = []*modelLeader{{term: 2, expiry: m.now.Add(m.ttl)}}
	m.ledger.granted(1, ack{sent: m.now, term: 2, ttl: m.ttl})
	return m
}

func (m *model) inOffice() *modelLeader  { return m.leaders[len(m.leaders)-1] }
func (m *model) anyLeader() *modelLeader { return m.leaders[m.rng.IntN(len(m.leaders))] }
func (m *model) send(arrive func())      { m.inFlight = append(m.inFlight, arrive) }

func (m *model) reaches(leader *modelLeader) bool {
	return !leader.paused && (!m.cutOff || leader != m.inOffice())
}

func (m *model) step() {
	switch n := m.rng.IntN(100); {
	case n < 2:
		m.elect()
	case n < 6:
		leader := m.anyLeader()
		leader.paused = !leader.paused
	case n < 16:
		m.renew()
	case n < 26:
		m.read()
	case n < 50:
		m.pass(time.Duration(m.rng.Int64N(int64(m.ttl / 8))))
	case len(m.inFlight) > 0:
		i := m.rng.IntN(len(m.inFlight))
		arrive := m.inFlight[i]
		m.inFlight = slices.Delete(m.inFlight, i, i+1)
		arrive()
	}
}

// elect deposes the leader, which does not hear of it. A leadership transfer takes no time.
func (m *model) elect() {
	m.inOffice().paused = true
	m.pass(time.Duration(m.rng.IntN(3)) * m.election)
	next := &modelLeader{term: m.inOffice().term + 1 + m.rng.Uint64N(2)}
	if m.freedAt.IsZero() {
		next.expiry = m.now.Add(m.ttl + time.Duration(m.rng.IntN(2))*m.election) // the rule needs no such gift
	}
	m.leaders, m.cutOff = append(m.leaders, next), m.rng.IntN(3) == 0
}

func (m *model) pass(d time.Duration) {
	leader, then := m.inOffice(), m.now
	m.now = m.now.Add(d)
	if m.freedAt.IsZero() && !leader.paused && !leader.expiry.After(m.now) {
		m.freedAt = retry.Latest(leader.expiry, then)
	}
}

func (m *model) renew() {
	a := ack{sent: m.now, ttl: m.ttl}
	m.send(func() {
		leader := m.anyLeader()
		if !m.reaches(leader) || !leader.expiry.After(m.now) {
			return
		}
		m.deposedAnswered = m.deposedAnswered || leader != m.inOffice()
		leader.expiry = m.now.Add(m.ttl)
		a.term = min(leader.term, m.anyLeader().term+m.rng.Uint64N(8)) // a follower that forwards it may lag
		m.send(func() { m.ledger.acknowledged(1, a) })
	})
}

func (m *model) read() {
	r := reading{sent: m.now}
	m.send(func() {
		if m.reaches(m.inOffice()) {
			r.term = m.inOffice().term
			m.send(func() { m.client(&m.ledger, r, m.now) })
		}
	})
}

// run reports whether the lease's deadline was ever later than the moment it was freed.
func (m *model) run() (late bool) {
	for range 600 {
		m.step()
		if !m.freedAt.IsZero() && m.ledger.lookup(1).deadline.After(m.freedAt) {
			return true
		}
	}
	return false
}

const modelRuns = 2000

func TestNoDeadlineIsLaterThanTheModelFreesItsLease(t *testing.T) {
	var freed, extended int
	for seed := range uint64(modelRuns) {
		m := newModel(seed, func(g *ledger, r reading, _ time.Time) { g.read(r) })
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
	}
	if min(freed, extended) < modelRuns/4 {
		t.Errorf("the runs show little: %d freed a lease that a deposed leader renewed, and %d kept one for two TTLs", freed, extended)
	}
}

func TestTheModelCatchesNaiveRules(t *testing.T) {
	for name, naive := range map[string]rule{
		"acknowledgements count alone": func(g *ledger, _ reading, now time.Time) { g.read(reading{sent: now.Add(time.Hour)}) },
		"a read in any term confirms":  func(g *ledger, r reading, _ time.Time) { g.read(reading{sent: r.sent}) },
		"a read counts from its reply": func(g *ledger, r reading, now time.Time) { g.read(reading{sent: now, term: r.term}) },
		"a read is good for 1.8 s": func(g *ledger, r reading, _ time.Time) {
			g.read(reading{sent: r.sent.Add(1800 * time.Millisecond), term: r.term})
		},
	} {
		late := 0
		for seed := range uint64(modelRuns) {
			if newModel(seed, naive).run() {
				late++
			}
		}
		t.Logf("%s: late in %d of %d runs", name, late, modelRuns)
		if late == 0 {
			t.Errorf("%s: the model did not catch it", name)
		}
	}
}
