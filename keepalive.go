package etcdx

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/internal/later"
)

const (
	// expiryMargin is how early a channel closes at least, to allow for a late
	// timer and for the holder's own scheduling. The calendar adds up to a step.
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

// keeperEnv is all that a keeper needs from its client.
type keeperEnv struct {
	open        func(context.Context) (pb.Lease_LeaseKeepAliveClient, error)
	needsLogin  func(error) bool
	forgetToken func(opened time.Time)
	logger      func() *zap.Logger
	book        *leaseBook
	// firstWait is the longest that a lease waits for its first renewal.
	firstWait time.Duration
}

// A keeper renews leases, and tells their listeners when one can no longer be
// relied on. This file has the schedule, listener.go has the callers, and
// renewal.go has the streams.
//
// It has no goroutine. Its timer, its streams and its callers each take the
// lock, make their change and call advance, none of which blocks.
type keeper struct {
	*keeperEnv
	ctx context.Context // gives the streams their metadata
	// once is set for KeepAliveOnce, which has no deadline but its context's,
	// and hears of each failure that retrying cannot mend.
	once bool

	mu       later.Mutex
	halted   bool
	leases   map[clientv3.LeaseID]*lease
	calendar calendar
	timer    *time.Timer
	timerAt  time.Time
	renewals
}

// A lease is one that has listeners.
type lease struct {
	id        clientv3.LeaseID
	listeners []*listener
	// proven is until when the server is known to keep it, or zero.
	proven time.Time
	// deadline is when its listeners are told that it may be gone. It differs
	// from proven only before the first acknowledgement.
	deadline time.Time
	// verdict is set while a lease that had lapsed is not renewed or dropped.
	verdict chan struct{}
	// due is set while a renewal is wanted and not acknowledged. The lease is
	// then in the calendar for its deadline, and otherwise for its next renewal.
	due   bool
	round uint32 // how often it has been due
	calendarEntry
}

func newKeeper(ctx context.Context, env *keeperEnv, once bool) *keeper {
	// On a member with no leader, a stream then fails instead of waiting.
	ctx = clientv3.WithRequireLeader(ctx)
	return &keeper{
		keeperEnv: env, ctx: ctx, once: once,
		leases: make(map[clientv3.LeaseID]*lease), calendar: calendar{origin: time.Now()},
	}
}

// revoked ends a lease that this client has revoked.
func (k *keeper) revoked(id clientv3.LeaseID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if l := k.leases[id]; l != nil {
		k.drop(l, rpctypes.ErrLeaseNotFound)
		k.advance(time.Now())
	}
}

// halt ends all leases and streams for good.
func (k *keeper) halt() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.halted = true
	k.dropAll(errHalted)
	k.retireAll()
	k.book.dismiss(k)
	if k.timer != nil {
		k.timer.Stop()
	}
}

// acknowledged takes the server's answer to a renewal, which holds until deadline.
func (k *keeper) acknowledged(r sentRenewal, resp *pb.LeaseKeepAliveResponse, deadline, now time.Time) {
	l := r.lease
	if resp.TTL > 0 && deadline.After(now) && deadline.After(l.proven) {
		l.proven, l.deadline = deadline, deadline
	}
	switch {
	case k.once:
		l.tell(resp)
		k.drop(l, nil)
	case resp.TTL <= 0:
		k.drop(l, rpctypes.ErrLeaseNotFound)
	case !l.due:
	case r.round != l.round:
		// Another stream answered this round first, and the next has begun.
		k.calendar.before(l, l.deadline)
	case !deadline.After(now):
		// It is too old to prove anything, and may be all that is known.
		if l.proven.IsZero() {
			l.deadline = now
		}
		k.settle(l)
		k.renew(l, now)
	default:
		l.proven, l.deadline = deadline, deadline // even if the TTL has shrunk
		k.settle(l)
		k.scheduleRenewal(l, seconds(resp.TTL), r.at, now)
		l.tell(resp)
		l.decide()
	}
}

// scheduleRenewal has l renewed a third of its TTL after the reply.
func (k *keeper) scheduleRenewal(l *lease, ttl time.Duration, sent, now time.Time) {
	// grpc-proxy answers only when its own renewal is, at the same third. One
	// that comes just after that would wait for a whole cycle.
	step := calendarStep
	if ttl >= batchTTL && (k.primary == nil || !k.primary.call.Member().IsProxy()) {
		step = batchStep
	}
	// A slow reply must not use up the time for the next one.
	if at, limit := now.Add(ttl/3), sent.Add(ttl/2); at.Add(step).Before(limit) {
		k.calendar.after(l, at, step)
	} else {
		k.calendar.before(l, limit)
	}
}

// advance does all that is due, and sets the timer for what is next.
func (k *keeper) advance(now time.Time) {
	if k.halted {
		return
	}
	lost := 0
	// A lease that becomes due too late moves to a slot that has passed.
	for l, at := k.calendar.first(); l != nil && !at.After(now); l, at = k.calendar.first() {
		if l.due {
			k.drop(l, &uncertainError{k.lastFailure()})
			lost++
		} else {
			k.renew(l, now)
		}
	}
	if lost > 0 {
		last := k.lastFailure()
		k.mu.Defer(func() {
			k.logger().Warn("etcdx: leases were not renewed in time", zap.Int("leases", lost), zap.Error(last))
		})
	}
	if k.leader.over(now) {
		k.leader.reset()
		k.noLeader()
	}

	next := earliest(k.manageStreams(now), k.leader.deadline)
	_, first := k.calendar.first()
	k.wakeAt(earliest(next, first), now)
}

func (k *keeper) noLeader() {
	var why error = &uncertainError{rpctypes.ErrNoLeader}
	if k.once {
		why = rpctypes.ErrNoLeader
	}
	for _, l := range k.leases {
		k.dismiss(l, why, func(ln *listener) bool { return ln.needsLeader })
	}
}

// wakeAt has advance run at t or before. It leaves an earlier timer alone,
// since that is cheaper than moving it for each acknowledgement.
func (k *keeper) wakeAt(t, now time.Time) {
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
