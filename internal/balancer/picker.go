package balancer

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// A call that might succeed if it were sent is held for a limited time, and
	// for a share of its deadline: while it is not known which cluster a member is
	// in, and, for a write, while a probe is out.
	maxHold       = 3 * time.Second
	identityShare = 2
	quorumShare   = 4
	// proofSlack is how far past the health interval a success still counts.
	proofSlack = 250 * time.Millisecond
)

var (
	errConnGone = status.Error(codes.Unavailable, "etcdx: the connection to this member is closed")

	requireLeader = metadata.Pairs(rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	// Probes carry a header, by which a gateway can keep them out of its metrics.
	probeHeader       = metadata.Pairs("etcdx-probe", "1")
	leaderProbeHeader = metadata.Join(probeHeader, requireLeader)
)

// A picker is an immutable view of the connections. Picking takes no lock and
// allocates nothing.
type picker struct {
	g *group
	// own has the connections to the client's cluster, and pending those that
	// may turn out to be.
	own, pending []choice
	cluster      uint64
	endpoints    int
	spreading    bool
	err          error // why there are neither
}

type choice struct {
	*Conn
	health.Rating
}

func (p *picker) Pick(info gbalancer.PickInfo) (gbalancer.PickResult, error) {
	call := CallOf(info.Ctx)
	if call == nil {
		call = NewCall(info.Ctx) // an interceptor has replaced the context
		call.began.store(time.Now().Add(-maxHold))
	}
	route, now := call.route, time.Now()
	result := gbalancer.PickResult{Done: call.done}

	conn := route.Only
	switch {
	case conn != nil && !conn.ready.Load():
		return result, errConnGone
	case conn != nil && route.RequireLeader:
		result.Metadata = leaderProbeHeader
	case conn != nil:
		result.Metadata = probeHeader
	case len(p.own)+len(p.pending) == 0:
		p.block(call)
		return result, p.err
	default:
		var unproved bool
		if conn, unproved = p.choose(info.Ctx, call, now); conn == nil {
			return result, gbalancer.ErrNoSubConnAvailable
		}
		if unproved || route.RequireLeader {
			call.addedLeader.Store(unproved)
			result.Metadata = requireLeader
		}
	}
	call.picked(conn, now)
	result.SubConn = conn.sc
	return result, nil
}

// choose returns the connection for call, or nil if it is to wait. unproved is set
// for a write to a member that may have no leader. The write then requires one,
// so that it is refused unread, and does not time out with its outcome unknown.
func (p *picker) choose(ctx context.Context, call *Call, now time.Time) (conn *Conn, unproved bool) {
	route, choices := call.route, p.own
	switch {
	case len(choices) > 0:
	case route.Kind == Write && p.endpoints > 1:
		p.block(call) // a stray would acknowledge it
		return nil, false
	case p.cluster != 0 && !route.Identified && !slices.ContainsFunc(p.pending, func(c choice) bool { return c.Near }):
		choices = p.pending // the response will show its cluster as soon as a probe could
	case p.hold(ctx, call, now, identityShare):
		return nil, false
	default:
		choices = p.pending
	}
	if route.AwaitLeader && leaderless(choices) {
		p.block(call)
		return nil, false
	}
	if route.Kind == NewStream && p.spreading && p.hold(ctx, call, now, quorumShare) {
		return nil, false
	}
	if route.Kind != Write || p.g.interval <= 0 {
		return p.best(choices, route, nil), false
	}
	return p.chooseForWrite(ctx, call, choices, now)
}

func leaderless(choices []choice) bool {
	return slices.ContainsFunc(choices, func(c choice) bool { return c.NoLeader }) &&
		!slices.ContainsFunc(choices, func(c choice) bool { return c.Tier < health.Bad && !c.Silent || c.Unprobed })
}

func (p *picker) chooseForWrite(ctx context.Context, call *Call, choices []choice, now time.Time) (conn *Conn, unproved bool) {
	tier := health.NonVoter
	for _, c := range choices {
		tier = min(tier, c.Tier)
	}
	horizon := now.Add(-p.g.interval - proofSlack)
	fresh := func(c choice) bool { return c.proved.load().After(horizon) }
	stale := func(c choice) bool { return c.Tier == tier && !c.Unprobed && !fresh(c) }
	pick := func(ok func(choice) bool) bool {
		conn = p.best(choices, call.route, ok)
		return conn != nil
	}

	if tier <= health.Degraded {
		if p.endpoints > 1 && slices.ContainsFunc(choices, stale) && !p.g.wantProof.Swap(true) {
			p.g.notify()
		}
		if pick(func(c choice) bool { return c.Tier == tier && fresh(c) }) {
			return conn, false
		}
	}
	switch {
	case pick(func(c choice) bool {
		return c.Unprobed && (c.Tier == tier || tier > health.Degraded)
	}):
	case tier <= health.Degraded && pick(func(c choice) bool { return c.Tier == tier && (!c.Near || p.endpoints == 1) }):
		// A probe first would cost more than it is likely to save.
	case tier == health.NonVoter && len(choices) == p.endpoints:
		pick(nil)
	case tier > health.Degraded && stream.RequiresLeader(ctx) && pick(func(c choice) bool { return c.NoLeader }):
		return conn, false
	case tier > health.Degraded && slices.ContainsFunc(choices, func(c choice) bool { return c.Stuck }):
		p.block(call)
		return nil, false
	case pick(func(c choice) bool { return c.Tier == tier && c.Refusing }):
	case !slices.ContainsFunc(choices, func(c choice) bool { return c.Tier == tier && !c.Inconclusive }):
		pick(nil)
	case p.hold(ctx, call, now, quorumShare):
		return nil, false
	default:
		pick(nil)
	}
	return conn, true
}

// best returns one of the choices in the best tier that ok accepts, or nil.
func (p *picker) best(choices []choice, route Route, ok func(choice) bool) *Conn {
	avoid := route.Avoid
	if avoid != nil && !slices.ContainsFunc(choices, func(c choice) bool {
		return c.Conn != avoid && (c.Tier < health.Bad || c.NoLeader)
	}) {
		avoid = nil
	}
	best, tier := make([]*Conn, 0, 8), health.NonVoter // on the stack, for any usual cluster
	for _, c := range choices {
		if c.Conn == avoid || c.Tier > tier || ok != nil && !ok(c) {
			continue
		}
		if c.Tier < tier {
			best, tier = best[:0], c.Tier
		}
		best = append(best, c.Conn)
	}
	switch {
	case len(best) == 0:
		return nil
	case route.Avoid != nil || route.Kind == NewStream:
		// A retry may also pick for a login, so taking turns could skip the same
		// member every time.
		return best[rand.IntN(len(best))]
	default:
		return best[p.g.turn.Add(1)%uint32(len(best))]
	}
}

// hold blocks call for a limited time, and reports false once that has passed.
func (p *picker) hold(ctx context.Context, call *Call, now time.Time, share time.Duration) bool {
	began, limit := call.began.load(), maxHold
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, deadline.Sub(began)/share)
	}
	if !now.Before(began.Add(limit)) {
		return false
	}
	call.releaseAt.store(began.Add(limit))
	p.block(call)
	return true
}

func (p *picker) block(call *Call) {
	if call.blocked.Swap(p.g) == nil {
		p.g.notify()
	}
}

// connectError words a cause as gRPC does, for calls that do not wait for a
// connection. It does not unwrap, since gRPC would end even a waiting call on
// finding a status in a dialer's error.
type connectError struct{ err error }

func (e connectError) Error() string {
	return "connection error: transport: Error while dialing: " + e.err.Error()
}
