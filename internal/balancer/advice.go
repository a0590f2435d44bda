package balancer

import (
	"time"

	gbalancer "google.golang.org/grpc/balancer"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

// moveGrace is how long a member is behind before work that is costly to repeat leaves
// it. That lets a hiccup pass, and the news of an election spread.
const moveGrace = 300 * time.Millisecond

// Advice to move that is not taken is repeated less and less often.
var moveBackoff = retry.Backoff{Min: 2 * time.Second, Max: 30 * time.Second}

// A Stream is a watch or keep-alive stream, which can be opened again elsewhere.
// Its methods are called under no lock, and must not block.
type Stream interface {
	// Move says that its connection has been bad for so long, and another is better.
	// silent is set if its member does not even answer.
	Move(badFor time.Duration, silent bool)
	// ClusterChosen says that Pool.Cluster has changed.
	ClusterChosen()
}

// attach has c probed, and s advised, until gRPC calls the function that it returns.
func (c *Conn) attach(s Stream) (detach func(gbalancer.DoneInfo)) {
	c.group.change(func() { c.streams[s] = struct{}{} })
	return func(gbalancer.DoneInfo) {
		c.group.change(func() { delete(c.streams, s) })
	}
}

// advise tells the calls and streams on c when they should leave it.
func (r *review) advise(c *Conn) {
	v := c.verdict
	switch bad := v.Behind || v.Lagging || c.standing == health.Stray; {
	case !bad:
		c.bad = time.Time{}
		if !c.health.Troubled(r.now) && r.now.After(c.moveAt) {
			c.moves.Reset()
		}
	case c.bad.IsZero():
		c.bad = r.now
	}
	if !c.bad.IsZero() {
		r.moveStreams(c)
	}
	for f := range c.lateCalls {
		if !f.copied && r.copies(c, f) {
			f.copied = true
			f.owner.Copy(c)
		}
		if v.Dead && r.now.Sub(f.sent) >= health.DeadAfter {
			f.owner.Abandon()
		}
	}
}

func (r *review) moveStreams(c *Conn) {
	// News takes longer to spread among members that are busy or far apart.
	due := c.bad.Add(moveGrace + 2*c.verdict.Noise)
	if r.now.Before(due) {
		r.wakeBy(due)
		return
	}
	if c.verdict.Behind {
		c.health.Demote()
	}
	if len(c.streams) == 0 {
		return
	}
	if !r.now.Before(c.moveAt) {
		c.moveAt = r.now.Add(c.moves.Next())
		badFor, silent := r.now.Sub(c.bad), c.verdict.Rank == health.Silent
		for s := range c.streams {
			r.news = append(r.news, func() { s.Move(badFor, silent) })
		}
	}
	r.wakeBy(c.moveAt)
}

// copies reports whether a call that is late on c should be sent again.
func (r *review) copies(c *Conn, f *Flight) bool {
	t, m := traitsOf[f.kind], &c.health
	switch {
	case !t.copied:
		return false
	case c.verdict.Behind:
		return m.Outcome == health.Leaderless || r.now.Sub(c.bad) >= t.patience+c.verdict.Noise
	case !m.Proved.After(f.sent) || r.now.Before(m.BulkUntil):
		return false
	}
	// A later request has overtaken this one. That is usual for a costly one, unless
	// there is reason to think that it waits on a bad member further along: one behind
	// a gateway, or a failed leader to which it was forwarded.
	if t.patience > 0 {
		return c.verdict.Lossy
	}
	return m.Gateway || m.NewTerm.After(f.sent)
}
