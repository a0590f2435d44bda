package balancer

import (
	"cmp"
	"context"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// A call that might succeed if it were sent is held for at most maxHold, and for
	// at most a quarter of its deadline.
	maxHold       = 3 * time.Second
	deadlineShare = 4
	// maxQuorumWait is how long a write with no deadline waits for a quorum. It covers
	// an election at k3s's timing.
	maxQuorumWait = 15 * time.Second
	// A call that is held tries again at least every maxRepick. All held calls do so
	// together, so the times are rounded to minRepick.
	minRepick, maxRepick = 10 * time.Millisecond, 500 * time.Millisecond
	// callingFor is how long after its last call a client counts as making calls.
	callingFor = time.Second
)

// ErrNoQuorum ends an attempt at a write that has no deadline, and was never sent.
// clientv3 repeats a Grant or a Revoke after it, as it does after etcd's own timeout.
var ErrNoQuorum = status.Error(codes.Unavailable, errclass.NoQuorum)

// A pick is the choice of a connection for one attempt.
type pick struct {
	*picker
	ctx  context.Context
	call *Call
	now  time.Time
}

// noteCall wakes the reviewer if the client has been idle.
func (b *balancer) noteCall(now time.Time) {
	idle := now.Sub(b.calledAt.load())
	if idle > minRepick {
		b.calledAt.store(now)
	}
	if idle >= callingFor {
		b.wakeReviewer()
	}
}

// choose returns the connection, or the error with which gRPC holds or ends the call. It
// holds a call when no connection is up, when none is known to lead to the client's cluster,
// when the call awaits a leader, and when it is a write and no member has shown a quorum.
func (k *pick) choose() (choice, error) {
	route := &k.call.route
	switch {
	case k.err != nil:
		return k.holdUntil(k.now.Add(maxRepick))
	case k.best[0].State.Healthy():
		return k.route(), nil
	case !k.best[0].State.Admitted():
		return k.chooseUnidentified()
	case route.AwaitLeader && k.leaderless():
		return k.holdUntil(k.now.Add(maxRepick))
	case traitsOf[route.Kind].needsQuorum:
		return k.chooseInTrouble()
	default:
		return k.route(), nil
	}
}

// chooseUnidentified is for when no connection is known to lead to the client's cluster.
func (k *pick) chooseUnidentified() (choice, error) {
	route, limit := &k.call.route, k.call.began.load().Add(k.holdLimit())
	// A read need not wait for the probe. Its response names the cluster just as soon, and the
	// read can be repeated if that is the wrong one.
	canCheckLater := k.cluster != 0 && !route.Identified && !traitsOf[route.Kind].needsQuorum
	if k.now.Before(limit) && !canCheckLater {
		return k.holdUntil(limit)
	}
	if k.cluster == 0 {
		k.b.withLock(func() { k.b.skipVoteWait = true })
	}
	// A stray would acknowledge a write, and would learn the password from a login.
	mayBeStray := k.endpoints > 1
	if route.Kind == Login || mayBeStray && traitsOf[route.Kind].needsQuorum {
		return k.holdForQuorum()
	}
	return k.route(), nil
}

// chooseInTrouble is for a call that needs a quorum, when no member is known to have one. As a
// rule it holds the call, because a follower would forward a write to the failed leader, and the
// caller would never learn its outcome.
func (k *pick) chooseInTrouble() (choice, error) {
	// If calls are slow but succeed, a probe would be as slow, and waiting for it would double their time.
	recently := k.now.Add(-health.Timeout(k.b.pool.usual[Write].at(k.now)))
	slowButWorking := func(c choice) bool { return c.State != health.NoLeader && c.slowProofAt.load().After(recently) }
	if c, found := k.find(slowButWorking); found {
		return c, nil
	}
	if c, found := k.inState(health.Unprobed); found {
		return c, nil // it is the probes that fail, and maybe nothing else
	}
	refuser, noLeader := k.inState(health.NoLeader)
	_, stuck := k.inState(health.Stuck)
	requiresLeader := k.call.route.RequireLeader || stream.RequiresLeader(k.ctx)
	switch {
	case requiresLeader && k.leaderless():
		return refuser, nil // which fails it at once
	case noLeader, stuck:
		return k.holdForQuorum()
	}

	// A probe takes at least its timeout to show trouble, so a shorter hold would only delay the call.
	_, checking := k.find(func(c choice) bool { return c.Checking })
	if limit := k.holdLimit(); checking && limit >= health.Timeout(0) {
		if until := k.call.began.load().Add(limit); k.now.Before(until) {
			return k.holdUntil(until)
		}
	}
	return k.route(), nil // the link may just be slow
}

// leaderless reports whether all members are troubled, and one says that it has no leader.
func (p *picker) leaderless() bool {
	_, noLeader := p.inState(health.NoLeader)
	_, unprobed := p.inState(health.Unprobed)
	return noLeader && !unprobed && !p.best[0].State.Untroubled()
}

// holdLimit returns how long in all the call may be held although it might succeed.
func (k *pick) holdLimit() time.Duration {
	if deadline, ok := k.ctx.Deadline(); ok {
		return min(maxHold, deadline.Sub(k.call.began.load())/deadlineShare)
	}
	return maxHold
}

func (k *pick) holdForQuorum() (choice, error) {
	_, bounded := k.ctx.Deadline()
	if !bounded && k.now.Sub(k.call.began.load()) >= maxQuorumWait {
		return choice{}, ErrNoQuorum
	}
	return k.holdUntil(k.now.Add(maxRepick))
}

// holdUntil has gRPC hold the call, and pick again by t. If no endpoint is usable or still
// connecting, it returns the cause, with which gRPC fails a call that is not WaitForReady.
func (k *pick) holdUntil(t time.Time) (choice, error) {
	b, at := k.b, k.now.Add(min(max(t.Sub(k.now), minRepick), maxRepick))
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.monitors() && (b.repickAt.IsZero() || at.Before(b.repickAt)) {
		b.repickAt = at
		b.wakeReviewer()
	}
	return choice{}, cmp.Or(k.err, gbalancer.ErrNoSubConnAvailable)
}
