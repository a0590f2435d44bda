package lease

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/later"
)

const (
	// expiryMargin is how early a channel closes at least, to allow for a late
	// timer and for the holder's own scheduling. The timer queue adds up to a step.
	expiryMargin = 50 * time.Millisecond
	// Renewals go out in batches, and larger ones take less CPU for each. A lease
	// with at least batchTTL to spare waits up to batchStep for the next batch.
	batchTTL  = 10 * time.Second
	batchStep = 500 * time.Millisecond
	// maxTTL keeps sums of times from overflowing. etcd allows 285 years.
	maxTTL = 100 * 365 * 24 * 60 * 60
)

// expiry returns until when a lease can be relied on, if it was granted or
// renewed by a request sent at sent. The server cannot have started its count
// any earlier.
func expiry(sent time.Time, ttl int64) time.Time {
	return sent.Add(seconds(ttl) - expiryMargin)
}

func seconds(ttl int64) time.Duration { return time.Duration(min(ttl, maxTTL)) * time.Second }

// A renewer renews leases, and tells their listeners when one can no longer be
// relied on. This file has the schedule, listener.go has the callers, and
// failover.go has the streams.
//
// It has no goroutine. Its timer, its streams and its callers each take the
// lock, make their change and call advance, none of which blocks.
type renewer struct {
	*Config
	ctx context.Context // gives the streams their metadata
	// once is set for KeepAliveOnce, which has no deadline but its context's,
	// and hears of each failure that retrying cannot mend.
	once bool

	mu      later.Mutex
	halted  bool
	leases  map[clientv3.LeaseID]*lease
	timers  timerQueue
	timer   *time.Timer
	timerAt time.Time
	renewals
}

// A lease is one that has listeners.
type lease struct {
	id        clientv3.LeaseID
	listeners []*listener
	// validUntil is until when the server is known to keep it, or zero.
	validUntil time.Time
	// deadline is when its listeners are told that it may be gone. It differs
	// from validUntil only before the first acknowledgement.
	deadline time.Time
	// resolved is set while a lease whose time had run out is not renewed or dropped.
	resolved chan struct{}
	// due is set while a renewal is wanted and not acknowledged. The lease is
	// then in the timer queue for its deadline, and otherwise for its next renewal.
	due   bool
	round uint32 // how often it has been due
	timerEntry
}

func newRenewer(ctx context.Context, cfg *Config, once bool) *renewer {
	// On a member with no leader, a stream then fails instead of waiting.
	ctx = clientv3.WithRequireLeader(ctx)
	return &renewer{
		Config: cfg, ctx: ctx, once: once,
		leases: make(map[clientv3.LeaseID]*lease), timers: timerQueue{origin: time.Now()},
	}
}

// revoked ends a lease that this client has revoked.
func (k *renewer) revoked(id clientv3.LeaseID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if l := k.leases[id]; l != nil {
		k.drop(l, rpctypes.ErrLeaseNotFound)
		k.advance(time.Now())
	}
}

// halt ends all leases and streams for good.
func (k *renewer) halt() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.halted = true
	k.dropAll(errHalted)
	k.drainAll()
	k.Registry.remove(k)
	if k.timer != nil {
		k.timer.Stop()
	}
}

// acknowledged takes the server's answer to a renewal, which holds until deadline.
func (k *renewer) acknowledged(r sentRenewal, resp *pb.LeaseKeepAliveResponse, deadline, now time.Time) {
	l := r.lease
	if resp.TTL > 0 && deadline.After(now) && deadline.After(l.validUntil) {
		l.validUntil, l.deadline = deadline, deadline
	}
	switch {
	case k.once:
		l.deliver(resp)
		k.drop(l, nil)
	case resp.TTL <= 0:
		k.drop(l, rpctypes.ErrLeaseNotFound)
	case !l.due:
	case r.round != l.round:
		// Another stream answered this round first, and the next has begun.
		k.timers.before(l, l.deadline)
	case !deadline.After(now):
		// It is too old to prove anything, and may be all that is known.
		if l.validUntil.IsZero() {
			l.deadline = now
		}
		k.clearDue(l)
		k.renew(l, now)
	default:
		l.validUntil, l.deadline = deadline, deadline // even if the TTL has shrunk
		k.clearDue(l)
		k.scheduleRenewal(l, seconds(resp.TTL), r.at, now)
		l.deliver(resp)
		l.resolve()
	}
}

// scheduleRenewal has l renewed a third of its TTL after the reply.
func (k *renewer) scheduleRenewal(l *lease, ttl time.Duration, sent, now time.Time) {
	// grpc-proxy answers only when its own renewal is, at the same third. One
	// that comes just after that would wait for a whole cycle.
	step := timerStep
	if ttl >= batchTTL && now.Sub(sent) < timerStep {
		step = batchStep
	}
	// A slow reply must not use up the time for the next one.
	if at, limit := now.Add(ttl/3), sent.Add(ttl/2); at.Add(step).Before(limit) {
		k.timers.after(l, at, step)
	} else {
		k.timers.before(l, limit)
	}
}

// advance does all that is due, and sets the timer for what is next.
func (k *renewer) advance(now time.Time) {
	if k.halted {
		return
	}
	var lost []int64
	// A lease that becomes due too late is scheduled for a time that has passed.
	for l, at := k.timers.first(); l != nil && !at.After(now); l, at = k.timers.first() {
		if l.due {
			k.drop(l, &uncertainError{k.lastFailure()})
			lost = append(lost, int64(l.id))
		} else {
			k.renew(l, now)
		}
	}
	if len(lost) > 0 {
		k.report(k.primary, event.Event{Kind: event.LeaseLost, Leases: lost, Err: &uncertainError{k.lastFailure()}})
	}
	if k.leader.Over(now) {
		k.leader.Reset()
		k.noLeader()
	}

	next := earliest(k.manageStreams(now), k.leader.Deadline())
	_, first := k.timers.first()
	k.wakeAt(earliest(next, first), now)
}

func (k *renewer) noLeader() {
	var why error = &uncertainError{rpctypes.ErrNoLeader}
	if k.once {
		why = rpctypes.ErrNoLeader
	}
	for _, l := range k.leases {
		k.closeListeners(l, why, func(ln *listener) bool { return ln.needsLeader })
	}
}

// wakeAt has advance run at t or before. It leaves an earlier timer alone,
// since that is cheaper than moving it for each acknowledgement.
func (k *renewer) wakeAt(t, now time.Time) {
	if t.IsZero() || !k.timerAt.IsZero() && !k.timerAt.After(t) {
		return
	}
	k.timerAt = t
	if k.timer != nil {
		k.timer.Reset(t.Sub(now))
		return
	}
	k.timer = time.AfterFunc(t.Sub(now), func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.timerAt = time.Time{}
		k.advance(time.Now())
	})
}
