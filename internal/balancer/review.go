package balancer

import (
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// pauseSlack is how late a review may run before this process is taken to have been paused.
	// Members are not blamed for their silence during a pause.
	pauseSlack = 250 * time.Millisecond
	// retiredFor is how long a retired connection stays monitored at least. That gives a call on
	// it time to become late, which keeps it monitored.
	retiredFor = time.Second
	// If news comes faster than it is reviewed, as in an overload, the reviewer rests for
	// restFactor times as long as it has worked, up to maxRest.
	restFactor, maxRest = 20, 10 * time.Millisecond
	// recountEvery is how often the votes are counted while the choice of a cluster is open.
	recountEvery = 100 * time.Millisecond
)

// reviewer runs a review whenever something has happened or is due, and then makes the
// callbacks. In a client with nothing open, it sleeps.
func (b *balancer) reviewer() {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	var due time.Time
	for open := true; open; {
		select {
		case <-b.wake:
		case <-timer.C:
		case <-b.ctx.Done():
		}
		b.nameEndpoints()

		b.mu.Lock()
		began := time.Now()
		open = b.ctx.Err() == nil
		if open {
			due = b.review(due, began)
		}
		callbacks := b.callbacks
		b.callbacks = nil
		b.mu.Unlock()

		for _, f := range callbacks {
			f()
		}
		if len(b.wake) > 0 {
			retry.Sleep(b.ctx, min(restFactor*time.Since(began), maxRest))
		}
		timer.Stop()
		if !due.IsZero() {
			timer.Reset(time.Until(due))
		}
	}
}

// nameEndpoints pairs the resolver's addresses with the program's names. The reviewer does that,
// and not UpdateClientConnState, because clientv3 holds the lock on the names while it updates
// the resolver.
func (b *balancer) nameEndpoints() {
	b.mu.Lock()
	named := b.named
	b.named = true
	b.mu.Unlock()
	if named {
		return
	}
	names := b.pool.cfg.Names()

	b.mu.Lock()
	defer b.mu.Unlock()
	if b.named && len(names) == len(b.listed) { // else SetEndpoints has come between
		for i, e := range slices.Backward(b.listed) {
			e.Name = names[i]
		}
	}
}

// A review has package health judge all members, and acts on the verdicts.
type review struct {
	*balancer
	now  time.Time
	next time.Time // when to look again, or zero
}

// review judges all members, and returns when the next review is due, or zero. due is when this
// review was meant to run, or zero.
func (b *balancer) review(due, now time.Time) time.Time {
	r := &review{balancer: b, now: now}
	b.conns = slices.DeleteFunc(b.conns, func(c *Conn) bool { return c.ctx.Err() != nil && c.meter.closed.Load() })
	members := make([]*health.Member, len(b.conns))
	for i, c := range b.conns {
		activity := c.activity()
		activity.Paused = !due.IsZero() && now.Sub(due) > pauseSlack
		c.member.Observed(activity, now)
		members[i] = c.member
	}
	r.chooseCluster()
	calling := b.calling(now)
	health.Review(members, health.Client{Interval: b.interval, Calling: calling, Endpoints: len(b.endpoints), Vote: b.vote}, now)

	for _, c := range b.conns {
		v := c.member.Verdict()
		r.advise(c, v)
		r.closeIfUnused(c)
		r.probeIfDue(c, v)
		r.wakeBy(v.NextReview)
	}
	for _, e := range b.endpoints {
		b.trySpare(e, now)
		r.redialIfDue(e)
		r.report(e)
	}

	repick := !b.repickAt.IsZero() && !now.Before(b.repickAt)
	if repick || !b.newPicker().equal(b.picker) {
		b.publish()
	}
	r.wakeBy(b.repickAt)
	if calling {
		r.wakeBy(now.Add(b.interval))
	}
	return r.next
}

// wakeBy asks for another review no later than t, unless that is zero.
func (r *review) wakeBy(t time.Time) { r.next = retry.Earliest(r.next, t) }

// chooseCluster counts the endpoints' votes, and follows them.
func (r *review) chooseCluster() {
	ballots := make([]health.Ballot, len(r.endpoints))
	for i, e := range r.endpoints {
		ballots[i] = e.ballot(r.now)
		e.cluster = ballots[i].Cluster
	}
	from := r.vote.Cluster()
	r.vote = r.vote.Count(ballots, r.skipVoteWait, r.now)
	if !r.vote.Settled() {
		r.wakeBy(r.now.Add(recountEvery))
	}
	to := r.vote.Cluster()
	if to == from {
		return
	}
	r.pool.cluster.Store(to)
	if from != 0 {
		r.callbacks = append(r.callbacks, func() { r.pool.cfg.ClusterChanged(from, to) })
	}
	for _, c := range r.conns {
		for s := range c.streams {
			r.callbacks = append(r.callbacks, s.ClusterChosen)
		}
	}
}

func (e *endpoint) ballot(now time.Time) health.Ballot {
	if c := e.main.conn; c != nil {
		return c.member.Ballot(e.cluster, now)
	}
	return health.Ballot{Cluster: e.cluster, Away: now.Sub(e.down), Open: e.cluster == 0 && e.Err == nil}
}

// closeIfUnused shuts down a retired connection that has no stream or long call left.
func (r *review) closeIfUnused(c *Conn) {
	switch until := c.retiredAt.Add(retiredFor); {
	case c.retiredAt.IsZero(), c.ctx.Err() != nil, c.occupied():
	case r.now.Before(until):
		r.wakeBy(until)
	default:
		c.sub.shutDown(r.now)
	}
}

func (r *review) probeIfDue(c *Conn, v health.Verdict) {
	if c.ctx.Err() != nil {
		return
	}
	if v.Probe != health.NoQuestion {
		c.startProbe(v.Probe, r.now)
	}
	if v.AwaitLeader {
		c.startProbe(health.AwaitLeader, r.now)
	}
}

// redialIfDue ends e's pause when that is over, or when no member serves.
func (r *review) redialIfDue(e *endpoint) {
	switch {
	case e.redialAt.IsZero():
	case r.now.Before(e.redialAt) && r.anyUntroubled():
		r.wakeBy(e.redialAt)
	default:
		e.redialAt = time.Time{}
		e.main.sc().Connect()
	}
}

func (b *balancer) anyUntroubled() bool {
	return slices.ContainsFunc(b.endpoints, func(e *endpoint) bool {
		return e.main.conn != nil && e.main.conn.rating().State.Untroubled()
	})
}

func (r *review) report(e *endpoint) {
	switch c := e.main.conn; {
	case c == nil && e.schemeCheck != nil: // wait for the scheme check, so that the report can name a wrong scheme
	case c == nil:
		r.setReport(e, e.Report.Disconnected(e.down, e.Err, r.now))
		if e.Report.Label != health.LabelUnreachable {
			r.wakeBy(e.down.Add(health.UnreachableAfter))
		}
	case !r.monitors():
		r.setReport(e, e.Report.Unwatched(r.now))
	default:
		r.setReport(e, e.Report.Connected(c.member, r.vote))
	}
}

func (b *balancer) suspectLeader(now time.Time) {
	for _, c := range b.conns {
		c.member.LeaderSuspected(now)
	}
}

// calling reports whether the client has lately made a call, or has one held.
func (b *balancer) calling(now time.Time) bool {
	return b.monitors() && now.Sub(b.calledAt.load()) < callingFor
}
