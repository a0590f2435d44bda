package balancer

import (
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// pauseSlack is how late a review may come before the silence of others is put
	// down to this process.
	pauseSlack = 250 * time.Millisecond
	// retiredFor is how long a retired connection is watched for calls that turn out
	// to be long.
	retiredFor = time.Second
	// pendingReview is how often a connection is looked at whose standing is open.
	pendingReview = 100 * time.Millisecond
)

// reviewer runs a review whenever something has happened or is due, and delivers the
// news. In a client with nothing open, it sleeps.
func (g *group) reviewer() {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	var due time.Time
	for open := true; open; {
		select {
		case <-g.wake:
		case <-timer.C:
		case <-g.ctx.Done():
		}
		g.nameEndpoints()

		g.mu.Lock()
		open = g.ctx.Err() == nil
		if open {
			due = g.review(due, time.Now())
		}
		news := g.news
		g.news = nil
		g.mu.Unlock()

		for _, deliver := range news {
			deliver()
		}
		timer.Stop()
		if !due.IsZero() {
			timer.Reset(time.Until(due))
		}
	}
}

// nameEndpoints pairs the resolver's addresses with the program's names. clientv3
// holds the lock on those while it updates the resolver, so they cannot be read then.
func (g *group) nameEndpoints() {
	g.mu.Lock()
	named := g.named
	g.named = true
	g.mu.Unlock()
	if named {
		return
	}
	names := g.pool.cfg.Names()

	g.mu.Lock()
	defer g.mu.Unlock()
	if g.named && len(names) == len(g.listed) { // else SetEndpoints has come between
		for i, e := range slices.Backward(g.listed) {
			e.Name = names[i]
		}
	}
}

// A review is one look at all members.
type review struct {
	*group
	now    time.Time
	next   time.Time // when to look again, or zero
	demand health.Demand
}

// review returns when the next one is due, or zero. This one was due at due.
func (g *group) review(due, now time.Time) time.Time {
	r := &review{group: g, now: now}
	g.conns = slices.DeleteFunc(g.conns, func(c *Conn) bool { return c.ctx.Err() != nil && c.meter.closed.Load() })
	paused := !due.IsZero() && now.Sub(due) > pauseSlack
	for _, c := range g.conns {
		c.observe(paused, now)
	}
	r.chooseCluster()
	r.judge()
	for _, c := range g.conns {
		r.tend(c)
	}
	for _, e := range g.endpoints {
		if c := e.main.conn; g.interval > 0 {
			g.trySpare(e, c != nil && c.demand(r.demand).Needed(), now)
		}
		r.redial(e)
		r.report(e)
	}

	if repick := !g.repickAt.IsZero() && !now.Before(g.repickAt); repick || !g.newPicker().equal(g.picker) {
		g.publish()
	}
	r.wakeBy(g.repickAt)
	if r.demand.Calling {
		r.wakeBy(now.Add(g.interval))
	}
	return r.next
}

// wakeBy asks for another review no later than t, unless that is zero.
func (r *review) wakeBy(t time.Time) { r.next = retry.Earliest(r.next, t) }

// chooseCluster settles which cluster the client uses, and which connections lead there.
func (r *review) chooseCluster() {
	ballots := make([]health.Ballot, len(r.endpoints))
	for i, e := range r.endpoints {
		ballots[i] = e.ballot(r.now)
	}
	if r.choosing.IsZero() {
		r.choosing = r.now
	}
	was, waited := r.pool.Cluster(), r.now.Sub(r.choosing)
	if was == 0 && r.hurried {
		waited = time.Hour
	}
	cluster, settled := health.Choose(was, r.pool.home.Load(), ballots, waited)
	if settled {
		r.choosing = time.Time{}
	}
	if was == 0 || health.HasMajority(cluster, ballots) {
		r.pool.home.Store(cluster)
	}
	if cluster != was {
		r.follow(was, cluster)
	}

	census := health.Census{Cluster: cluster, Named: r.pool.named.Load()}
	census.Open = slices.ContainsFunc(ballots, func(b health.Ballot) bool { return b.Open })
	census.Reached = cluster != 0 && slices.ContainsFunc(r.conns, func(c *Conn) bool { return c.serves() && c.health.Cluster == cluster })
	for _, c := range r.conns {
		c.standing = c.health.Admit(census, r.now)
		if cluster == 0 && len(r.endpoints) == 1 {
			c.standing = health.Admitted // there is nothing to choose
		}
		if !settled || c.standing == health.Pending && r.now.Sub(c.health.Opened) < maxHold {
			r.wakeBy(r.now.Add(pendingReview))
		}
	}
}

func (e *endpoint) ballot(now time.Time) health.Ballot {
	c := e.main.conn
	if c == nil {
		return health.Ballot{Cluster: e.cluster, Away: now.Sub(e.down), Open: e.cluster == 0 && e.Err == nil}
	}
	if c.health.Cluster != 0 {
		e.cluster = c.health.Cluster
	}
	asking := !c.health.Identified && c.health.Outcome != health.Failed
	return health.Ballot{Cluster: e.cluster, Away: c.health.AwayFor(now), Open: e.cluster == 0 && asking, Quorum: c.health.HasQuorum(now)}
}

func (r *review) follow(from, to uint64) {
	r.pool.cluster.Store(to)
	if from != 0 {
		r.news = append(r.news, func() { r.pool.cfg.ClusterChanged(from, to) })
	}
	for _, c := range r.conns {
		for s := range c.streams {
			r.news = append(r.news, s.ClusterChosen)
		}
	}
}

func (r *review) judge() {
	peers := r.peers()
	for _, c := range r.conns {
		c.verdict = health.Judge(&c.health, peers, r.now)
	}
	r.demand = r.group.demand(r.now)
	for _, c := range r.conns {
		if c.verdict.Behind || c.verdict.Lagging || !c.serves() && !c.occupied() {
			continue
		}
		demand := c.demand(r.demand)
		for _, peer := range peers {
			if peer != &c.health && c.health.NeedsProofFrom(peer, demand, r.now) {
				peer.Doubt(r.now)
			}
		}
	}
}

// tend acts on c's verdict, and has it probed when that is due.
func (r *review) tend(c *Conn) {
	r.advise(c)
	if !c.retired.IsZero() && c.ctx.Err() == nil && !c.occupied() {
		if until := c.retired.Add(retiredFor); r.now.Before(until) {
			r.wakeBy(until)
		} else {
			c.sub.shutDown(r.now)
		}
	}

	demand := c.demand(r.demand)
	if c.ctx.Err() == nil && !c.probing {
		switch due := c.health.NextProbe(demand, r.now); {
		case due.IsZero() || r.now.Before(due):
			r.wakeBy(due)
		case c.health.NeedsStatus(demand, r.now):
			c.startProbe(Status, r.now)
		default:
			c.startProbe(ReadQuorum, r.now)
		}
	}
	r.wakeBy(c.health.NextReview(demand, r.now))
}

// redial ends e's pause when that is over, or when no other member is well.
func (r *review) redial(e *endpoint) {
	switch {
	case e.redialAt.IsZero():
	case r.now.Before(e.redialAt) && r.anyServing():
		r.wakeBy(e.redialAt)
	default:
		e.redialAt = time.Time{}
		e.main.sc().Connect()
	}
}

func (g *group) anyServing() bool {
	return slices.ContainsFunc(g.endpoints, func(e *endpoint) bool {
		c := e.main.conn
		return c != nil && c.standing == health.Admitted && c.verdict.Rank <= health.Doubted
	})
}

func (r *review) report(e *endpoint) {
	switch c := e.main.conn; {
	case c == nil && e.schemeCheck != nil: // the report waits for the right hint
	case c == nil:
		r.setStatus(e, e.Status.Disconnected(e.down, e.Err, r.now))
		if e.Status.State != health.Unreachable {
			r.wakeBy(e.down.Add(health.UnreachableAfter))
		}
	case r.interval == 0:
		r.setStatus(e, e.Status.Become(health.Unknown, nil, r.now))
	case c.standing == health.Stray && r.choosing.IsZero():
		r.setStatus(e, e.Status.Stray(c.health.Cluster, r.pool.Cluster(), r.now))
	case c.standing != health.Stray:
		r.setStatus(e, e.Status.Connected(&c.health, c.standing, c.verdict, r.now))
	}
}

// serves reports whether c is its endpoint's connection for new calls.
func (c *Conn) serves() bool { return c.sub == c.endpoint.main && c.sub.conn == c }

// peers returns the records of the members that take calls.
func (g *group) peers() (peers []*health.Member) {
	for _, c := range g.conns {
		if c.serves() && c.standing == health.Admitted {
			peers = append(peers, &c.health)
		}
	}
	return peers
}

func (g *group) doubtAll(now time.Time) {
	for _, m := range g.peers() {
		m.Doubt(now)
	}
}

// demand returns what the client needs of all members.
func (g *group) demand(now time.Time) health.Demand {
	stranded := slices.ContainsFunc(g.conns, func(c *Conn) bool {
		return c.occupied() && c.health.Troubled(now) && !c.verdict.Behind
	})
	return health.Demand{Interval: g.interval, Calling: g.calling(now), Stranded: stranded, Term: health.HighestTerm(g.peers())}
}

// demand returns c's share of what the client needs of all members.
func (c *Conn) demand(d health.Demand) health.Demand {
	d.Occupied, d.Stray = c.occupied(), c.standing == health.Stray
	d.Degraded = c.verdict.Rank == health.Degraded
	d.Home = c.group.pool.home.Load() == c.health.Cluster
	if !c.serves() {
		d.Calling, d.Stranded = false, false
	}
	return d
}

// calling reports whether the client has lately made a call, or has one held.
func (g *group) calling(now time.Time) bool {
	return g.interval > 0 && now.Sub(g.called.load()) < callingFor
}
