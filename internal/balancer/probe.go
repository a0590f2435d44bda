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
	// idleEchoAfter is how long a client that makes no calls waits for a probe before it sends a
	// health check. It can be long, because no call is waiting for the result. The leader is asked
	// at once, since keep-alive streams would leave it for being silent.
	idleEchoAfter = 900 * time.Millisecond
	// briefSlack is how long past the member's timeout a request beside a probe may take.
	briefSlack = 500 * time.Millisecond
	// maxCopyIntervals limits the gap between the copies of a probe.
	maxCopyIntervals = 4
)

var (
	errAskAgain = errors.New("the probe is to be repeated")
	// An echo that is answered is repeated often enough for the answer to stay current.
	echoBackoff = retry.Backoff{Min: 2 * time.Second, Max: 16 * time.Second}
)

// startProbe puts q to c's member, on a goroutine of its own. The caller holds balancer.mu.
func (c *Conn) startProbe(q health.Question, now time.Time) {
	timeout := c.member.ProbeSent(q, now)
	if q == health.AwaitLeader {
		go func() { c.probeEnded(q, c.ask(c.ctx, q)) }()
		return
	}
	c.probeAfter.Store(0)
	go c.probe(q, timeout)
}

// probe asks q until it is answered.
func (c *Conn) probe(q health.Question, timeout time.Duration) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	if q == health.ReadQuorum { // a learner would count a health check as a failed request
		echoAfter := timeout
		if !c.balancer.calling(time.Now()) && !c.verdict().Leads {
			echoAfter = max(timeout, idleEchoAfter)
		}
		defer time.AfterFunc(echoAfter, func() { c.echo(ctx, timeout) }).Stop()
	}
	c.probeEnded(q, c.askWithCopies(ctx, q, timeout))
}

func (c *Conn) probeEnded(q health.Question, result health.Result) {
	b := c.balancer
	b.withLock(func() {
		if c.ctx.Err() != nil {
			return // the connection is closing, and Member.Closing has recorded that
		}
		now := time.Now()
		c.member.ProbeEnded(q, result, now)
		c.copyIdentity()
		if result.Outcome == health.Quorum {
			c.proved.advance(result.Sent)
		}
		if !b.repickAt.IsZero() {
			b.repickAt = now // a call may be held for this very answer
		}
	})
}

func (c *Conn) ask(ctx context.Context, q health.Question) health.Result {
	return c.balancer.pool.cfg.Probe(ctx, c, q)
}

// askWithCopies leaves one request to run until it is answered, and sends brief ones beside it.
func (c *Conn) askWithCopies(ctx context.Context, q health.Question, timeout time.Duration) health.Result {
	var out atomic.Bool
	result, _ := retry.Race(ctx, c.probePolicy(timeout), func(ctx context.Context) (result health.Result, err error) {
		isCopy := out.Swap(true)
		if isCopy {
			result = c.askBriefly(ctx, q, timeout)
		} else {
			result = c.ask(ctx, q)
			out.Store(false)
		}
		switch {
		case result.Outcome == health.NewLeader:
			return health.Result{}, errAskAgain
		case result.Outcome == health.NoAnswer && isCopy:
			<-ctx.Done() // a copy's timeout says nothing, so wait for the original
		}
		return result, ctx.Err()
	})
	return result
}

// probePolicy sends copies after 1 s and 3 s, and then every 4 s. A member that has
// lost its leader meanwhile refuses them, and a gateway may route them elsewhere.
func (c *Conn) probePolicy(timeout time.Duration) retry.Policy {
	b := c.balancer
	first := max(b.interval, 2*timeout)
	if c.Gateway() {
		first = 2 * timeout
	}
	return retry.Policy{
		Gap: func(elapsed time.Duration) time.Duration {
			return max(first, min(2*elapsed, maxCopyIntervals*b.interval))
		},
		Wanted:    func() bool { return c.verdict().RepeatProbe },
		Retryable: func(err error) bool { return errors.Is(err, errAskAgain) },
	}
}

// echo asks whether the member is there, for as long as a probe is out.
func (c *Conn) echo(ctx context.Context, timeout time.Duration) {
	backoff := echoBackoff
	for {
		if c.verdict().Needed {
			if result := c.askBriefly(ctx, health.Echo, timeout); result.Outcome == health.Answered {
				c.probeEnded(health.Echo, result)
				backoff.Reset()
			}
		}
		if !retry.Sleep(ctx, backoff.Next()) {
			return
		}
	}
}

// askBriefly sends a health check or a copy of a probe, and gives it up soon after timeout. A
// late answer would say nothing, and the request would meanwhile count against any limit that
// the program has on calls in flight.
func (c *Conn) askBriefly(ctx context.Context, q health.Question, timeout time.Duration) health.Result {
	ctx, cancel := retry.CancelAfter(ctx, timeout+briefSlack)
	defer cancel()
	if result := c.ask(ctx, q); ctx.Err() == nil {
		return result
	}
	return health.Result{}
}
