package balancer

import (
	"context"
	"errors"
	"time"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// idleEchoAfter is how long a probe is out before a client that makes no calls asks
	// whether the member is there. It needs to know only for its log.
	idleEchoAfter = 500 * time.Millisecond
	// An echo has echoLife on top of the member's timeout, and is repeated after echoEvery.
	echoLife  = 500 * time.Millisecond
	echoEvery = 2 * time.Second
	// maxCopyIntervals limits the gap between the copies of a probe.
	maxCopyIntervals = 4
)

// Question is what a probe asks.
type Question int

// The questions.
const (
	// Status asks which cluster the member is in, and whether it leads or is a learner.
	Status Question = iota
	// ReadQuorum is a linearizable read, refused at once if there is no leader.
	ReadQuorum
	// AwaitLeader is that read without the refusal. It returns as soon as a
	// leader is elected, which spares polling for one.
	AwaitLeader
	// Echo needs neither quorum nor storage. If it overtakes a quorum read on the
	// same connection, the link is not what holds that read up.
	Echo
)

var errNewLeader = errors.New("an election interrupted the read")

// monitor makes the probes that the reviewer asks for.
func (c *Conn) monitor() {
	for {
		select {
		case q := <-c.questions:
			c.probe(q)
		case <-c.ctx.Done():
			return
		}
	}
}

// startProbe hands the monitor a question. The caller holds group.mu.
func (c *Conn) startProbe(q Question, now time.Time) {
	c.probing, c.health.Probed, c.callsAtProbe = true, now, c.group.calls()
	if c.health.Asked.IsZero() {
		c.health.Asked, c.receivedAtProbe = now, c.meter.received.Load()
		c.probePicked.Store(0)
	}
	c.questions <- q
}

func (c *Conn) probe(q Question) {
	g := c.group
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()

	g.mu.Lock()
	began, timeout, term := time.Now(), c.health.Timeout(), health.HighestTerm(g.peers())
	echoAfter := timeout
	if !g.calling(began) {
		echoAfter = max(timeout, idleEchoAfter)
	}
	g.mu.Unlock()

	if q == ReadQuorum { // a learner would count a health check as a failed request
		defer time.AfterFunc(echoAfter, func() { c.echo(ctx, timeout) }).Stop()
	}
	result, _ := retry.Race(ctx, c.probePolicy(timeout), func(ctx context.Context) (health.Result, error) {
		result := g.pool.cfg.Probe(ctx, c, q)
		if result.Outcome == health.NewLeader {
			return health.Result{}, errNewLeader
		}
		return result, ctx.Err()
	})
	if ctx.Err() != nil {
		return
	}

	if result.Cluster != 0 {
		g.pool.named.Store(true)
	}
	g.change(func() {
		now, m := time.Now(), &c.health
		c.probing, c.awaited = false, false
		if q == Status {
			m.RecordStatus(result, term, now)
		} else {
			m.Record(result, now)
		}
		c.shareHeader()
		c.proved.advance(m.Proved)
		if !g.repickAt.IsZero() {
			g.repickAt = now // a call may be held for this very answer
		}
		if result.Outcome == health.Leaderless || result.Sent.Sub(began) > timeout {
			m.LostProbe = now
		}
		if result.Outcome == health.Leaderless && !c.awaitingLeader && c.needed(now) {
			c.awaitingLeader = true
			go c.awaitLeader()
		}
	})
}

// probePolicy sends copies after 1 s and 3 s, and then every 4 s. A member that has
// lost its leader meanwhile refuses them, and a gateway may route them elsewhere.
func (c *Conn) probePolicy(timeout time.Duration) retry.Policy {
	g := c.group
	first := max(g.interval, 2*timeout)
	if c.Gateway() {
		first = 2 * timeout
	}
	return retry.Policy{
		Gap: func(elapsed time.Duration) time.Duration {
			return max(first, min(2*elapsed, maxCopyIntervals*g.interval))
		},
		// Each takes a place in a program's limit on calls in flight, and behind the
		// first on a connection that is silent, a copy would tell nothing.
		MaxCopies: 1,
		Wanted: func() bool {
			g.mu.Lock()
			defer g.mu.Unlock()
			return c.needed(time.Now()) && (c.verdict.Rank != health.Silent || c.health.Gateway || !c.health.Identified)
		},
		Retryable: func(err error) bool { return errors.Is(err, errNewLeader) },
	}
}

// echo asks whether the member is there, for as long as a probe is out.
func (c *Conn) echo(ctx context.Context, timeout time.Duration) {
	for {
		// A later answer would say nothing. It is canceled, since the server counts a deadline as a failure.
		once, cancel := context.WithCancel(ctx)
		limit := time.AfterFunc(timeout+echoLife, cancel)
		if c.neededNow() && c.group.pool.cfg.Probe(once, c, Echo).Outcome == health.Answered {
			c.group.change(func() { c.health.Echoed = time.Now() })
		}
		limit.Stop()
		cancel()
		if !retry.Sleep(ctx, echoEvery) {
			return
		}
	}
}

func (c *Conn) awaitLeader() {
	outcome := c.group.pool.cfg.Probe(c.ctx, c, AwaitLeader).Outcome
	c.group.change(func() {
		c.awaitingLeader = false
		if outcome == health.Quorum || outcome == health.NewLeader {
			c.health.Elected(time.Now())
		}
	})
}

// needed reports whether c's health matters to the client. The caller holds group.mu.
func (c *Conn) needed(now time.Time) bool {
	return c.demand(c.group.demand(now)).Needed()
}

func (c *Conn) neededNow() bool {
	c.group.mu.Lock()
	defer c.group.mu.Unlock()
	return c.needed(time.Now())
}
