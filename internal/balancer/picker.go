package balancer

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/health"
)

// proofSlack is how far past the health interval a success still counts.
const proofSlack = 250 * time.Millisecond

var (
	errNoEndpoints = errors.New("etcdx: the client has no endpoints")
	errConnGone    = status.Error(codes.Unavailable, "etcdx: the connection to this member is closed")

	requireLeader = metadata.Pairs(rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	// Probes carry a header, by which a gateway can keep them out of its metrics.
	probeHeader       = metadata.Pairs("etcdx-probe", "1")
	leaderProbeHeader = metadata.Join(probeHeader, requireLeader)
)

// A picker is an immutable view of the connections. A pick that holds no call takes no
// shared lock, and allocates nothing.
type picker struct {
	g         *group
	state     connectivity.State
	err       error // why there is no connection
	cluster   uint64
	endpoints int
	// all has the connections to the client's cluster. If there are none, pending is set,
	// and it has those that may turn out to be.
	all     []choice
	pending bool

	// These follow from all. best has those of the best rank.
	best    []choice
	leader  *choice
	telling choice // whose prospect says most
}

type choice struct {
	*Conn
	health.Rating
}

func (g *group) newPicker() *picker {
	p := &picker{g: g, endpoints: len(g.endpoints), state: connectivity.TransientFailure, err: errNoEndpoints}
	if g.pool != nil {
		p.cluster = g.pool.Cluster()
	}
	var undecided, unidentified []choice
	connecting := g.deferred != nil
	for _, e := range g.endpoints {
		switch c := e.main.conn; {
		case c == nil && e.Err != nil:
			p.err = connectError{e.Err}
		case c != nil && c.standing == health.Stray && e.Status.State == health.OtherCluster:
			p.err = connectError{e.Status.Err}
		case c == nil, c.standing == health.Stray: // the client may be about to follow it
			connecting = true
		case c.standing == health.Admitted:
			p.all = append(p.all, choice{c, c.verdict.Rating})
		case c.health.Cluster != 0:
			undecided = append(undecided, choice{c, c.verdict.Rating})
		default:
			unidentified = append(unidentified, choice{c, c.verdict.Rating})
		}
	}
	for _, pending := range [][]choice{undecided, unidentified} {
		if len(p.all) == 0 {
			p.all, p.pending = pending, true
		}
	}

	switch {
	case len(p.all) > 0:
		p.state, p.err = connectivity.Ready, nil
		p.sort()
	case g.deferred != nil:
		p.state, p.err = connectivity.Ready, gbalancer.ErrNoSubConnAvailable
	case connecting:
		p.state, p.err = connectivity.Connecting, gbalancer.ErrNoSubConnAvailable
	}
	return p
}

func (p *picker) sort() {
	p.best = bestOf(p.all)
	p.telling = slices.MaxFunc(p.all, func(a, b choice) int { return int(a.Prospect - b.Prospect) })
	for i, c := range p.all {
		if c.Leads && c.Rank <= health.Doubted {
			p.leader = &p.all[i]
		}
	}
}

func bestOf(choices []choice) []choice {
	best := slices.MinFunc(choices, func(a, b choice) int { return int(a.Rank - b.Rank) }).Rank
	return orAll(choices, func(c choice) bool { return c.Rank == best })
}

// orAll returns the choices that ok accepts, or all if it accepts none.
func orAll(choices []choice, ok func(choice) bool) []choice {
	accepted := slices.DeleteFunc(slices.Clone(choices), func(c choice) bool { return !ok(c) })
	if len(accepted) == 0 {
		return choices
	}
	return accepted
}

func (p *picker) equal(other *picker) bool {
	sameConns := slices.Equal(p.all, other.all) && p.pending == other.pending
	return sameConns && p.cluster == other.cluster && (p.err == nil || fmt.Sprint(p.err) == fmt.Sprint(other.err))
}

func (p *picker) Pick(info gbalancer.PickInfo) (gbalancer.PickResult, error) {
	now, call := time.Now(), CallOf(info.Ctx)
	if call == nil {
		call = NewCall(info.Ctx) // an interceptor has replaced the context
		call.began.store(now.Add(-maxHold))
	}
	if call.route.Only != nil {
		return pickOnly(call, now)
	}
	p.g.noteCall(now)
	k := pick{picker: p, ctx: info.Ctx, call: call, now: now}
	c, err := k.choose()
	if err != nil {
		call.blocked.Store(p.g)
		return gbalancer.PickResult{}, err
	}

	result := gbalancer.PickResult{SubConn: c.sc}
	// A write to a member that may have no leader requires one. It is then refused
	// unread, and does not time out with its outcome unknown.
	unproved := p.g.interval > 0 && traitsOf[call.route.Kind].needsQuorum && (c.Rank > health.Degraded || !p.g.fresh(c.Conn, now))
	if unproved || call.route.RequireLeader {
		call.addedLeader.Store(unproved)
		result.Metadata = requireLeader
	}
	call.picked(c.Conn, now)
	if f := call.flight.Load(); f != nil {
		f.arm(call, c.Conn, now)
		result.Done = f.done
	} else if call.route.Stream != nil && p.g.interval > 0 {
		result.Done = c.attach(call.route.Stream)
	}
	return result, nil
}

func pickOnly(call *Call, now time.Time) (gbalancer.PickResult, error) {
	conn := call.route.Only
	if conn.ctx.Err() != nil {
		return gbalancer.PickResult{}, errConnGone
	}
	conn.probePicked.CompareAndSwap(0, conn.meter.flushed.Load()+1)
	call.picked(conn, now)
	if call.route.RequireLeader {
		return gbalancer.PickResult{SubConn: conn.sc, Metadata: leaderProbeHeader}, nil
	}
	return gbalancer.PickResult{SubConn: conn.sc, Metadata: probeHeader}, nil
}

// fresh reports whether c has shown a quorum within the health interval.
func (g *group) fresh(c *Conn, now time.Time) bool {
	return now.Sub(c.proved.load()) < g.interval+proofSlack
}

// route returns the connection whose turn it is.
func (k *pick) route() choice {
	switch route := &k.call.route; {
	case route.Avoid != nil:
		return k.avoiding(route.Avoid)
	case traitsOf[route.Kind].toLeader && k.leaderWillDo():
		return *k.leader
	case route.Serializable && k.best[0].Rank == health.Silent:
		return k.oneOf(orAll(k.all, func(c choice) bool { return c.Rank == health.NonVoter }))
	default:
		return k.oneOf(k.best)
	}
}

// leaderWillDo reports whether the leader is known, and either nobody else can serve the
// call or nobody is in better health.
func (k *pick) leaderWillDo() bool {
	return k.leader != nil && (k.call.route.Kind == MoveLeader || k.leader.Rank == k.best[0].Rank)
}

// avoiding returns the best connection but one, unless none of the others answers.
func (k *pick) avoiding(avoid *Conn) choice {
	others := bestOf(orAll(k.all, func(c choice) bool { return c.Conn != avoid }))
	if others[0].Rank > health.Answering {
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
	turn := k.g.firstTurn + k.g.turns[route.Kind].Add(1)
	if sort := route.sort(); sort != untimed && turn/n%openRound != 0 {
		var room [8]choice // so that a pick allocates nothing
		choices = k.notClearlySlower(room[:0], choices, sort)
	}
	return choices[turn%uint64(len(choices))]
}

// notClearlySlower appends to kept at least one of choices.
func (k *pick) notClearlySlower(kept, choices []choice, sort sort) []choice {
	quickest, lowest := -1, time.Duration(0)
	for i, c := range choices {
		if average := c.paces[sort].averageTime(); average > 0 && (quickest < 0 || average < lowest) {
			quickest, lowest = i, average
		}
	}
	for i, c := range choices {
		if quickest < 0 || i == quickest || !c.paces[sort].clearlySlower(lowest, k.now) {
			kept = append(kept, c)
		}
	}
	return kept
}

// connectError words a cause as gRPC does, for calls that do not wait for a
// connection. It does not unwrap, since gRPC would end even a waiting call on
// finding a status in a dialer's error.
type connectError struct{ err error }

func (e connectError) Error() string {
	return "connection error: transport: Error while dialing: " + e.err.Error()
}
