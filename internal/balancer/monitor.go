package balancer

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// idleEchoAfter is how long a probe is out before a client that makes no calls asks
	// whether the member is there. It needs to know only for its log.
	idleEchoAfter = 900 * time.Millisecond
	// briefSlack is how long past the member's timeout a request beside a probe may take.
	briefSlack = 500 * time.Millisecond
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

var (
	errAskAgain = errors.New("the probe is to be repeated")
	// An echo that is answered is repeated often enough for the answer to stay current.
	echoBackoff = retry.Backoff{Min: 2 * time.Second, Max: 16 * time.Second}
)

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
	c.probing, c.health.Probed = true, now
	if c.health.Asked.IsZero() {
		c.health.Asked, c.receivedAtProbe = now, c.meter.received.Load()
		c.probePicked.Store(0)
	}
	c.questions <- q
}

// probe asks q until it is answered, and records the result.
func (c *Conn) probe(q Question) {
	g := c.group
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()

	g.mu.Lock()
	began, timeout, term := time.Now(), c.health.Timeout(), health.HighestTerm(g.peers())
	g.mu.Unlock()

	if q == ReadQuorum { // a learner would count a health check as a failed request
		echoAfter := timeout
		if !g.calling(began) {
			echoAfter = max(timeout, idleEchoAfter)
		}
		defer time.AfterFunc(echoAfter, func() { c.echo(ctx, timeout) }).Stop()
	}
	result := c.askWithCopies(ctx, q, timeout)
	if ctx.Err() != nil {
		return
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.notify()
	now, m := time.Now(), &c.health
	c.probing = false
	if q == Status {
		m.RecordStatus(result, term, now)
	} else {
		m.Record(result, now)
	}
	c.heard.Store(new(health.Header)) // the record may have changed its mind
	c.proved.advance(m.Proved)
	if result.Cluster != 0 {
		g.pool.named.Store(true)
	}
	if !g.repickAt.IsZero() {
		g.repickAt = now // a call may be held for this very answer
	}
	if result.Outcome == health.Leaderless || result.Sent.Sub(began) > timeout {
		m.LostProbe = now
	}
	c.awaitLeader(now)
}

// askWithCopies leaves one request to run until it is answered, and sends brief ones beside it.
func (c *Conn) askWithCopies(ctx context.Context, q Question, timeout time.Duration) health.Result {
	var out atomic.Bool
	result, _ := retry.Race(ctx, c.probePolicy(timeout), func(ctx context.Context) (result health.Result, err error) {
		isCopy := out.Swap(true)
		if isCopy {
			result = c.askBriefly(ctx, q, timeout)
		} else {
			result = c.group.pool.cfg.Probe(ctx, c, q)
			out.Store(false)
		}
		switch {
		case result.Outcome == health.NewLeader:
			return health.Result{}, errAskAgain
		case result.Outcome == health.NoAnswer && isCopy:
			<-ctx.Done() // the first decides
		}
		return result, ctx.Err()
	})
	return result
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
		// Behind the first on a connection that is silent, a copy would tell nothing.
		Wanted: func() bool {
			g.mu.Lock()
			defer g.mu.Unlock()
			return c.needed(time.Now()) && (c.verdict.Rank != health.Silent || c.health.Gateway || !c.health.Identified)
		},
		Retryable: func(err error) bool { return errors.Is(err, errAskAgain) },
	}
}

// echo asks whether the member is there, for as long as a probe is out.
func (c *Conn) echo(ctx context.Context, timeout time.Duration) {
	backoff := echoBackoff
	for {
		var result health.Result
		if c.neededNow() {
			result = c.askBriefly(ctx, Echo, timeout)
		}
		if result.Outcome == health.Answered {
			c.group.change(func() { c.health.Echoed = time.Now() })
			backoff.Reset()
		}
		if !retry.Sleep(ctx, backoff.Next()) {
			return
		}
	}
}

// askBriefly is for a request beside a probe. A late answer would say nothing, and
// meanwhile it takes a place in any limit that the program has on calls in flight.
func (c *Conn) askBriefly(ctx context.Context, q Question, timeout time.Duration) health.Result {
	ctx, cancel := retry.CancelAfter(ctx, timeout+briefSlack)
	defer cancel()
	if result := c.group.pool.cfg.Probe(ctx, c, q); ctx.Err() == nil {
		return result
	}
	return health.Result{}
}

// awaitLeader sends a read that returns when there is a leader, if the member has none.
// The caller holds group.mu.
func (c *Conn) awaitLeader(now time.Time) {
	if c.health.Outcome != health.Leaderless || c.awaitingLeader || !c.needed(now) {
		return
	}
	c.awaitingLeader = true
	go func() {
		result := c.group.pool.cfg.Probe(c.ctx, c, AwaitLeader)
		c.group.change(func() {
			c.awaitingLeader = false
			c.health.RecordWait(result, time.Now())
		})
	}()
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
