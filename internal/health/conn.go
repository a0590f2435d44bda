package health

import "time"

const (
	// minTimeout is how long a call or probe may take before it counts as late,
	// on top of twice the member's usual latency. Being late only sets off a
	// comparison with the other members, so it can be short.
	minTimeout = 100 * time.Millisecond
	// maxWriteLatency bounds how far slow writes can put off failover.
	maxWriteLatency = 500 * time.Millisecond
	// probationProbes is how many good probes in a row a bad member needs before
	// it is preferred again, so that one that comes and goes stays out.
	probationProbes = 3
	// bulkBytes is more than probes and gRPC's control frames account for.
	bulkBytes = 4 << 10
	// A transfer counts as stalled after three of its usual gaps, within these
	// limits.
	minStall = time.Second
	maxStall = 10 * time.Second
)

// A Conn is the health state of one connection.
type Conn struct {
	// Usage is an input: the caller brings it up to date before each Step.
	Usage
	// Advice is the output of the latest Step.
	Advice

	opened time.Time
	// closed is when it stopped taking new calls, and endpoint whose it was then.
	closed   time.Time
	endpoint *Endpoint
	identity

	outcome Outcome   // of the latest probe that was answered
	err     error     // that came with outcome
	checked time.Time // when that answer came
	failing time.Time // when the run of refusals began, or zero
	worked  bool      // a probe has succeeded here at some time

	probes

	// doubted is when something last suggested that the member has no quorum. A
	// success that began after it ends the doubt.
	doubted time.Time
	// behind is when another member overtook this one, or zero.
	behind time.Time
	// disturbed is set by trouble, and recovered is when the latest ended.
	disturbed bool
	recovered time.Time
	probation int // good probes still needed

	samples [2]time.Duration // of the probes' latency, the latest first
	sampled int
	// sampleAfter asks for a sample from after that time, to compare another with.
	sampleAfter time.Time
	// lossyUntil is set when a gateway has lost a probe. Some member behind it is
	// then bad, and any late read may be waiting on that one.
	lossyUntil time.Time

	moveAt    time.Time // no advice to move streams is repeated before this
	moveDelay time.Duration
}

// Usage is what has been seen of a connection's real work.
type Usage struct {
	// Streams is set if it carries a watch or keep-alive stream.
	Streams bool
	// Proved is when the latest call or probe began that took a quorum, and
	// succeeded.
	Proved time.Time
	// WriteLatency is how long its writes have been taking, or zero.
	WriteLatency time.Duration
	// OldestCall is when the oldest call in flight was sent, and OldestUnproved
	// the same among those sent after Proved. They are zero if there is none.
	OldestCall, OldestUnproved time.Time
	// Doubted is when a reply last said that there is no leader, or came from
	// another cluster.
	Doubted time.Time
	Traffic
}

// Traffic describes the bytes that have arrived on a connection.
type Traffic struct {
	Received int64
	LastByte time.Time
	// Partial is set if a large message has begun to arrive, and is not complete.
	Partial bool
	// Gap is how long the recent large reads were apart, at most.
	Gap time.Duration
}

// NewConn returns the state of a connection that took handshake to open.
func NewConn(now time.Time, handshake time.Duration) *Conn {
	// Opening takes two round trips or more.
	return &Conn{opened: now, samples: [2]time.Duration{handshake / 2, handshake / 2}}
}

// latency is the lower of two samples, so one slow answer does not raise it.
func (c *Conn) latency() time.Duration { return min(c.samples[0], c.samples[1]) }

// linkTimeout is how long an answer may take that needs no disk.
func (c *Conn) linkTimeout() time.Duration { return minTimeout + 2*c.latency() }

// timeout is how long a call or probe may take before it is late. A slow disk shows
// in writes before it does in probes.
func (c *Conn) timeout() time.Duration {
	return max(c.linkTimeout(), minTimeout+2*min(c.WriteLatency, maxWriteLatency))
}

func (c *Conn) sample(took time.Duration) {
	if c.sampled++; c.sampled == 1 {
		c.samples[0] = took
	}
	c.samples = [2]time.Duration{took, c.samples[0]}
}

// slowerThan reports whether c usually takes as long as would be late for other.
func (c *Conn) slowerThan(other *Conn) bool {
	return c.sampled > 0 && other.sampled > 0 && c.latency() > other.linkTimeout()
}

func (c *Conn) inDoubt() bool { return c.doubted.After(c.Proved) }

func (c *Conn) doubt(now time.Time) {
	if !c.inDoubt() {
		c.doubted = now
	}
}

// fail takes a refusal.
func (c *Conn) fail(now time.Time) {
	if c.failing.IsZero() {
		c.failing = now
	}
	c.probation, c.disturbed = probationProbes, true
}

// succeed takes proof of a quorum, from a probe or from a real call.
func (c *Conn) succeed(now time.Time) {
	c.outcome, c.err = Quorum, nil
	c.failing, c.behind = time.Time{}, time.Time{}
	if c.disturbed {
		c.disturbed, c.recovered = false, now
	}
}

// congested reports whether the oldest probe's answer may be queued behind data.
func (c *Conn) congested() bool { return c.Received-c.receivedBefore > bulkBytes }

// stallsAt returns when a transfer in progress will count as stalled.
func (t Traffic) stallsAt() time.Time {
	return t.LastByte.Add(min(max(3*t.Gap, minStall), maxStall))
}

// Receiving reports whether a large message is arriving at now.
func (t Traffic) Receiving(now time.Time) bool { return t.Partial && now.Before(t.stallsAt()) }

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
