package health

import (
	"slices"
	"time"
)

// The time between probes, in units of the configured interval.
const (
	// streamIntervals is for a member that only carries streams. A quorum read
	// costs the cluster more than a local check, and such clients are many.
	streamIntervals = 2
	tickIntervals   = 0.25
	// repeatIntervals limits the backoff while probes go unanswered.
	repeatIntervals = 4
	// leaderlessIntervals can be long, since an AwaitLeader probe is out too.
	leaderlessIntervals = 2
	// rareIntervals is for a learner, and for an endpoint that refuses probes.
	rareIntervals = 15
)

const (
	// abandonAfter ends the unanswered probes of a client that has gone idle.
	abandonAfter = 30 * time.Second
	// gatewayProbes is how many go to a gateway in a row, as each reaches one member.
	gatewayProbes = 3
	// rationFactor is how much longer probes are rationed than one was held up.
	rationFactor = 20
	// lossyFor is how long a gateway is distrusted after it has lost a probe.
	lossyFor = 30 * time.Second
)

// ProbeKind is the question that a probe asks.
type ProbeKind int

// The kinds.
const (
	// Identify asks which cluster the member is in, and whether it is a learner.
	Identify ProbeKind = iota
	// ReadQuorum is a linearizable read, refused at once if there is no leader.
	ReadQuorum
	// AwaitLeader is that read without the refusal. It returns as soon as a
	// leader is elected, which spares polling for one.
	AwaitLeader
	// Echo needs neither quorum nor storage. If it overtakes a quorum read on the
	// same connection, the link is not what holds that read up.
	Echo
)

// Outcome is what a probe found.
type Outcome int

// The outcomes.
const (
	// NoAnswer means that the probe was ended before the member replied.
	NoAnswer Outcome = iota
	// Answered is the success of Identify and Echo.
	Answered
	// Quorum is the success of a quorum read.
	Quorum
	// NewLeader means that an election interrupted the read.
	NewLeader
	// TimedOut means that the member itself gave up on the read.
	TimedOut
	// Leaderless means that the member knows of no leader.
	Leaderless
	// NotVoter means that the member is a learner.
	NotVoter
	// Failed means that the member, or a proxy before it, is not serving.
	Failed
	// Unsupported means that probes cannot work here, as when a gateway forbids
	// them. It says nothing about the member.
	Unsupported
)

// A Result is the answer to a probe.
type Result struct {
	Outcome Outcome
	// Cluster and Member are the IDs in the response, or zero.
	Cluster, Member uint64
	Err             error
}

// A Probe is one question to one connection. It may take several requests.
type Probe struct {
	Kind ProbeKind
	// sent is when its current request left. It is zero while the first waits
	// for a free stream, which is no fault of the member.
	sent    time.Time
	longest time.Duration // among its earlier requests
}

// probes is the part of a Conn that tracks what it has been asked.
type probes struct {
	// pending has the oldest unanswered Identify or ReadQuorum, which on a slow
	// link is answered first, and the newest, which a gateway may route elsewhere.
	pending    []*Probe
	echo, wait *Probe
	cancel     []*Probe // for the next Step to put in Advice.Cancel

	launched, waitLaunched time.Time
	repeatDelay            time.Duration
	owed                   int // probes still to send, whatever the others show
	// rationedUntil is set when a probe was slow to leave, as behind a rate limiter.
	// It then competes with real calls, so it is not sent just to be sure.
	rationedUntil time.Time

	asked          time.Time // since when probes have gone unanswered, or zero
	receivedBefore int64     // bytes that had arrived by then
	echoed         time.Time // when something sent after asked was answered
}

// Sent notes that a request of p has been handed to the transport. It reports
// whether that calls for a Step, because the request was held up on the way.
func (c *Conn) Sent(p *Probe, now time.Time) bool {
	continued := !p.sent.IsZero()
	if continued {
		p.longest = max(p.longest, now.Sub(p.sent))
	}
	p.sent = now
	if i := slices.Index(c.pending, p); i >= 0 && c.asked.IsZero() || i == 0 && continued {
		c.ask(now)
	}
	waited := now.Sub(c.launched)
	if continued || waited < minTimeout || !slices.Contains(c.pending, p) {
		return false
	}
	c.rationedUntil = now.Add(min(rationFactor*waited, abandonAfter))
	return true
}

func (c *Conn) ask(at time.Time) {
	c.asked, c.receivedBefore, c.echoed = at, c.Received, time.Time{}
}

// Done takes the result of p. For Quorum, the caller has updated Proved.
func (c *Conn) Done(p *Probe, r Result, now time.Time) {
	switch {
	case r.Outcome == NewLeader && c.outcome == NewLeader:
		r.Outcome = Leaderless // elections follow each other, or something pretends so
	case r.Outcome != NoAnswer || !p.sent.IsZero():
	case p.Kind == Identify:
		r.Outcome = Failed // an interceptor did not let it out
	case p.Kind == ReadQuorum:
		r.Outcome = Unsupported
	}
	if p.sent.IsZero() {
		p.sent = now
	}
	i := slices.Index(c.pending, p)
	switch {
	case p == c.echo:
		if c.echo = nil; r.Outcome != NoAnswer && !c.asked.IsZero() && p.sent.After(c.asked) && c.echoed.IsZero() {
			c.echoed = now
		}
		return
	case p == c.wait:
		if c.wait = nil; r.Outcome != Quorum && r.Outcome != NewLeader {
			return
		}
	case i < 0:
		return // it was canceled
	case r.Outcome == NoAnswer || r.Outcome == TimedOut:
		c.pending = slices.Delete(c.pending, i, i+1) // asked stays, as no answer has come
		c.doubt(now)
		return
	default:
		c.answered(i, r, now)
	}

	c.identify(p.Kind, r)
	c.checked = now
	switch r.Outcome {
	case Answered:
		c.outcome, c.err, c.failing = Answered, nil, time.Time{}
	case Quorum:
		c.worked, c.probation = true, max(c.probation-1, 0)
		c.succeed(now)
	case NewLeader:
		c.outcome, c.err, c.failing, c.behind = NewLeader, nil, time.Time{}, time.Time{}
		c.doubted, c.disturbed = now, true
	case Unsupported:
		c.outcome, c.err, c.failing, c.behind = Unsupported, r.Err, time.Time{}, time.Time{}
	default:
		c.outcome, c.err = r.Outcome, r.Err
		c.fail(now)
	}
}

// answered settles the pending probe at index i, and those before it.
func (c *Conn) answered(i int, r Result, now time.Time) {
	p := c.pending[i]
	if took := max(p.longest, now.Sub(p.sent)); r.Outcome == Answered || r.Outcome == Quorum {
		if !c.congested() || !c.echoed.IsZero() || took < c.latency() {
			c.sample(took)
		}
	}
	if c.gateway && (i > 0 || r.Outcome == Leaderless) {
		c.lossyUntil = now.Add(lossyFor)
	}
	// A repeat that is still out would only say the same.
	c.cancel = append(c.cancel, slices.Delete(c.pending, i, i+1)...)
	if c.echo != nil {
		c.cancel = append(c.cancel, c.echo)
	}
	c.pending, c.echo, c.repeatDelay = nil, nil, 0
	c.ask(time.Time{})
}

// schedule starts and cancels c's probes.
func (s *step) schedule(c *Conn) {
	if !s.active && len(c.pending) > 0 && s.reached(c.launched.Add(abandonAfter)) {
		c.cancel = append(c.cancel, c.pending...)
		c.pending = nil
	}
	if due, wanted := s.nextProbe(c); wanted && s.reached(due) {
		s.launch(c)
	}
	if !s.active {
		return
	}
	if c.repeatDelay == 0 && !c.asked.IsZero() && s.reached(c.asked.Add(c.linkTimeout())) {
		c.repeatDelay = 2 * minTimeout
		c.startEcho()
	}
	if c.outcome == Leaderless && c.wait == nil && s.reached(c.waitLaunched.Add(min(s.interval, time.Second))) {
		c.wait, c.waitLaunched = &Probe{Kind: AwaitLeader}, s.now
		c.Start = append(c.Start, c.wait)
	}
}

// startEcho asks only a voter, since a learner would count a failed request.
func (c *Conn) startEcho() {
	if c.echo == nil && c.identified && c.outcome != NotVoter {
		c.echo = &Probe{Kind: Echo}
		c.Start = append(c.Start, c.echo)
	}
}

func (s *step) launch(c *Conn) {
	if !c.asked.IsZero() {
		c.repeatDelay = min(2*max(c.repeatDelay, minTimeout), s.intervals(repeatIntervals))
		c.startEcho() // to show whether the member is still there
	}
	if len(c.pending) == 2 {
		c.cancel, c.pending = append(c.cancel, c.pending[1]), c.pending[:1]
	}
	p := &Probe{Kind: ReadQuorum}
	if !c.identified || c.outcome == NotVoter {
		p.Kind = Identify
	}
	c.pending, c.launched = append(c.pending, p), s.now
	if c.owed > 0 {
		c.owed--
	} else if s.searchGateway(c) {
		c.owed = gatewayProbes - 1
	}
	c.Start = append(c.Start, p)
	s.reached(s.now.Add(c.linkTimeout()))
}

// nextProbe returns when c needs a probe, if it does.
func (s *step) nextProbe(c *Conn) (due time.Time, wanted bool) {
	after := func(t time.Time, intervals float64) (time.Time, bool) {
		return t.Add(s.intervals(intervals)), s.active
	}
	soon := c.launched.Add(minTimeout)
	switch {
	case c.starved():
		return time.Time{}, false
	case len(c.pending) > 0 || !c.asked.IsZero():
		delay := c.repeatDelay
		if s.Held && c.outcome != Leaderless && c.behind.IsZero() {
			delay = min(delay, s.interval) // a caller who requires a leader is to fail fast
		}
		return c.launched.Add(max(delay, 2*c.timeout())), s.active
	case c.launched.IsZero(), c.outcome == Answered:
		return s.now, true
	case c.outcome == NotVoter, c.outcome == Unsupported, c.Standing == Stray:
		return after(c.checked, rareIntervals)
	case c.outcome == Leaderless:
		return after(c.checked, leaderlessIntervals)
	case c.outcome == Failed, c.outcome == NoAnswer:
		return after(c.launched, 1)
	case c.outcome == NewLeader:
		return soon, s.active
	case c.inDoubt() && c.launched.Before(c.doubted):
		return s.now, true
	case c.inDoubt(), c.Proved.Before(s.proofAfter), c.checked.Before(c.sampleAfter), c.newCount > 0, c.owed > 0:
		return soon, s.active
	case c.Tier != Good:
		return after(c.checked, 1)
	case s.searchGateway(c):
		return after(c.checked, streamIntervals)
	}
	if c.Streams {
		// Probes that arrive together share one round among the members, so clients
		// send theirs on the same ticks of the wall clock.
		due, wanted = after(c.checked, streamIntervals)
		due = due.Add(-time.Duration(due.UnixNano()) % max(s.intervals(tickIntervals), 1))
	}
	if s.late(c, c.OldestCall) || s.WantProof && !s.now.Before(c.rationedUntil) {
		if t := later(c.Proved, c.launched).Add(s.interval); !wanted || t.Before(due) {
			due, wanted = t, true
		}
	}
	return due, wanted
}

// searchGateway reports whether a late call may be on a bad member behind c,
// which the success of other calls does not rule out.
func (s *step) searchGateway(c *Conn) bool {
	return c.gateway && !s.now.Before(c.lossyUntil) && s.late(c, c.OldestCall)
}

// starved reports whether the latest probe has not left the client.
func (c *Conn) starved() bool {
	return len(c.pending) > 0 && c.pending[len(c.pending)-1].sent.IsZero()
}
