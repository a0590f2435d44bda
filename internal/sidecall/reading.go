package sidecall

import (
	"context"
	"fmt"
	"time"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// readSpacing is how long a new read waits for one that is in flight. So overlapping reads
	// start at most 100 times a second, however many callers there are.
	readSpacing = 10 * time.Millisecond
	// AwaitQuorum asks again while it waits, since its first read may be on a member that
	// hangs. The gaps grow between these limits.
	minQuorumGap, maxQuorumGap = 100 * time.Millisecond, time.Second
)

// note stores r if it has a revision, and is the latest reading from the client's cluster.
// Probes and reads both report here.
func (c *Caller) note(r stream.Reading) {
	if r.Revision == 0 || r.ID != c.cfg.Cluster() {
		return
	}
	if old := c.latest.Load(); old == nil || r.ReadAt.After(old.ReadAt) {
		c.latest.CompareAndSwap(old, &r)
	}
}

// Cluster returns the latest reading, or only the cluster's ID. It does no I/O.
func (c *Caller) Cluster() stream.Reading {
	id := c.cfg.Cluster()
	if r := c.latest.Load(); r != nil && r.ID == id {
		return *r
	}
	return stream.Reading{ID: id}
}

// Reading returns a reading that was sent after notBefore. It makes at most one attempt,
// on any good member, which needs no login. If a gateway forbids transactions, only ReadAt
// may be set.
func (c *Caller) Reading(ctx context.Context, notBefore time.Time) (stream.Reading, error) {
	if r := c.Cluster(); r.ReadAt.After(notBefore) {
		return r, nil
	}
	return c.reads.Do(ctx, notBefore, func(ctx context.Context) (stream.Reading, error) {
		c.cfg.Logins.TakeBack()
		_, reading, err := c.newInquiry(balancer.Route{Kind: balancer.Read, Anonymous: true, RequireLeader: true}).readQuorum(ctx)
		return reading, err
	})
}

// QuorumRead makes one attempt at a reading whose term is proved by a quorum. It is for a caller
// who has found that the latest reading proves no term, or is too old. The result may have no
// revision.
//
// The error matches stream.ErrReadRefused if it is about the request and not the member. One
// such refusal may pass, so the caller should conclude that reads are forbidden only if it is
// repeated.
func (c *Caller) QuorumRead(ctx context.Context) (stream.Reading, error) {
	q := c.newInquiry(balancer.Route{Kind: balancer.Read, RequireLeader: true})
	q.invoke = c.cfg.InvokeAsStream
	switch header, err := q.readTerm(ctx); {
	case err == nil:
		reading := q.provenReading(header)
		c.note(reading)
		return reading, nil
	case c.isRefusal(err):
		return stream.Reading{}, fmt.Errorf("%w: %w", stream.ErrReadRefused, err)
	default:
		return stream.Reading{}, err
	}
}

// AwaitQuorum reports whether a quorum read that began after the call succeeds before ctx
// ends or the client is closed. If not, it returns the latest failure, or nil.
func (c *Caller) AwaitQuorum(ctx context.Context) (proved bool, last error) {
	called := time.Now()
	_, err := retry.Race(ctx, retry.Policy{
		Gap:     func(elapsed time.Duration) time.Duration { return min(max(elapsed, minQuorumGap), maxQuorumGap) },
		Backoff: retry.Backoff{Min: minQuorumGap, Max: maxQuorumGap},
		Retryable: func(err error) bool {
			if !errclass.Inspect(err).Expired {
				last = err
			}
			return errclass.Of(err) != errclass.Closed
		},
	}, func(ctx context.Context) (stream.Reading, error) {
		// A repeated attempt may join another caller's recent read. It must not join this
		// caller's previous read, which may be the one that hangs.
		return c.Reading(ctx, retry.Latest(called, time.Now().Add(-minQuorumGap/2)))
	})
	return err == nil, last
}
