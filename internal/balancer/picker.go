package balancer

import (
	"errors"
	"fmt"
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

// proofSlack is how long past the health interval a member's latest proof of a quorum still
// shows that it has a leader.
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
	b         *balancer
	state     connectivity.State
	err       error // why there is no connection
	cluster   uint64
	endpoints int
	// all has the connections that are admitted to the client's cluster. If there are none, it
	// has those that may turn out to be. It is empty only if err is set.
	all  []choice
	best []choice // those of all that have the best rank
}

type choice struct {
	*Conn
	health.Rating
}

func (b *balancer) newPicker() *picker {
	p := &picker{b: b, endpoints: len(b.endpoints), state: connectivity.TransientFailure, err: errNoEndpoints}
	if b.pool != nil {
		p.cluster = b.pool.Cluster()
	}
	var candidates []choice
	connecting := b.deferred != nil
	for _, e := range b.endpoints {
		switch c := e.main.conn; {
		case c == nil && e.Err != nil:
			p.err = connectError{e.Err}
		case c == nil:
			connecting = true
		case c.rating().State != health.Stray:
			candidates = append(candidates, choice{c, c.rating()})
		case e.Report.Label == health.LabelOtherCluster:
			p.err = connectError{e.Report.Err}
		default:
			connecting = true // the client may be about to follow the stray
		}
	}

	switch {
	case len(candidates) > 0:
		p.state, p.err = connectivity.Ready, nil
		p.setChoices(candidates)
	case b.deferred != nil:
		p.state, p.err = connectivity.Ready, gbalancer.ErrNoSubConnAvailable
	case connecting:
		p.state, p.err = connectivity.Connecting, gbalancer.ErrNoSubConnAvailable
	}
	return p
}

func (p *picker) setChoices(candidates []choice) {
	p.best = bestOf(candidates)
	p.all = p.best
	if p.best[0].State.Admitted() {
		p.all = orAll(candidates, func(c choice) bool { return c.State.Admitted() })
	}
}

// find returns the first connection that ok accepts.
func (p *picker) find(ok func(choice) bool) (c choice, found bool) {
	if i := slices.IndexFunc(p.all, ok); i >= 0 {
		return p.all[i], true
	}
	return choice{}, false
}

func (p *picker) inState(s health.State) (c choice, found bool) {
	return p.find(func(c choice) bool { return c.State == s })
}

func bestOf(choices []choice) []choice {
	best := slices.MinFunc(choices, func(a, b choice) int { return a.State.Rank() - b.State.Rank() })
	return orAll(choices, func(c choice) bool { return c.State.Rank() == best.State.Rank() })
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
	sameError := p.err == nil || fmt.Sprint(p.err) == fmt.Sprint(other.err)
	return sameError && p.cluster == other.cluster && slices.Equal(p.all, other.all)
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
	p.b.noteCall(now)
	k := pick{picker: p, ctx: info.Ctx, call: call, now: now}
	c, err := k.choose()
	if err != nil {
		call.blockedIn.Store(p.b)
		return gbalancer.PickResult{}, err
	}

	result := gbalancer.PickResult{SubConn: c.sc}
	// A write to a member that may have no leader requires one. It is then refused
	// unread, and does not time out with its outcome unknown.
	unproved := traitsOf[call.route.Kind].needsQuorum && p.b.mayLackLeader(c, now)
	if unproved || call.route.RequireLeader {
		call.addedLeader.Store(unproved)
		result.Metadata = requireLeader
	}
	call.picked(c.Conn, now)
	if t := call.timer.Load(); t != nil {
		t.picked(call, c.Conn, now)
		result.Done = t.done
	} else if call.route.Stream != nil && p.b.monitors() {
		result.Done = c.attach(call.route.Stream, call.route.Kind)
	}
	return result, nil
}

func pickOnly(call *Call, now time.Time) (gbalancer.PickResult, error) {
	conn := call.route.Only
	if conn.ctx.Err() != nil {
		return gbalancer.PickResult{}, errConnGone
	}
	conn.probeAfter.CompareAndSwap(0, conn.meter.requests.Load()+1)
	call.picked(conn, now)
	if call.route.RequireLeader {
		return gbalancer.PickResult{SubConn: conn.sc, Metadata: leaderProbeHeader}, nil
	}
	return gbalancer.PickResult{SubConn: conn.sc, Metadata: probeHeader}, nil
}

// mayLackLeader reports whether c is in doubt, or has shown no quorum within the health interval.
func (b *balancer) mayLackLeader(c choice, now time.Time) bool {
	if !b.monitors() {
		return false
	}
	return !c.State.Healthy() || now.Sub(c.proved.load()) >= b.interval+proofSlack
}

// connectError words a cause as gRPC does, for calls that do not wait for a
// connection. It does not unwrap, since gRPC would end even a waiting call on
// finding a status in a dialer's error.
type connectError struct{ err error }

func (e connectError) Error() string {
	return "connection error: transport: Error while dialing: " + e.err.Error()
}
