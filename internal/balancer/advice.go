package balancer

import (
	"time"

	gbalancer "google.golang.org/grpc/balancer"

	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

// Advice to move that is not taken is repeated less and less often.
var moveBackoff = retry.Backoff{Min: 2 * time.Second, Max: 30 * time.Second}

// A Movable is a watch or keep-alive stream, which can be opened again elsewhere.
// Its methods are called under no lock, and must not block.
type Movable interface {
	// Move tells the stream to reopen elsewhere. Its connection has been bad for badFor, and
	// another is better. silent is set if its member does not even answer.
	Move(badFor time.Duration, silent bool)
	// ClusterChosen says that Pool.Cluster has changed.
	ClusterChosen()
}

// attach registers s on c, which keeps c probed and lets the reviewer tell s to move. gRPC calls
// detach when the stream ends.
func (c *Conn) attach(s Movable, kind Kind) (detach func(gbalancer.DoneInfo)) {
	c.balancer.withLock(func() { c.streams[s] = kind })
	return func(gbalancer.DoneInfo) {
		c.balancer.withLock(func() { delete(c.streams, s) })
	}
}

// advise passes c's verdict on to the calls and streams on it.
func (r *review) advise(c *Conn, v health.Verdict) {
	switch {
	case v.MoveStreams && len(c.streams) > 0:
		r.moveStreams(c, v)
	case v.BadFor == 0 && v.State.Untroubled() && r.now.After(c.moveAt):
		c.moves.Reset()
	}
	if !v.AdviseCalls {
		return
	}
	for t := range c.lateCalls {
		traits, sent := traitsOf[t.call.route.Kind], t.call.PickedAt()
		if traits.copied && !t.copied && c.member.NeedsCopy(sent, traits.patience) {
			t.copied = true
			t.owner.Copy(c)
		}
		if c.member.Lost(sent) {
			t.owner.Abandon()
		}
	}
}

func (r *review) moveStreams(c *Conn, v health.Verdict) {
	if r.now.Before(c.moveAt) {
		r.wakeBy(c.moveAt)
		return
	}
	told := false
	for s, kind := range c.streams {
		if !kind.staysOn(v.Rating) {
			told = true
			r.callbacks = append(r.callbacks, func() { s.Move(v.BadFor, v.State == health.Silent) })
		}
	}
	if told {
		c.moveAt = r.now.Add(c.moves.Next())
		r.wakeBy(c.moveAt)
	}
}
