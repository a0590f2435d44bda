package lease

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/later"
)

// A renewer renews leases, and tells their listeners when one can no longer be
// relied on. listener.go has its callers, schedule.go the times at which it
// renews, failover.go its streams, and leadership.go how far it trusts an answer.
//
// It has no goroutine. Its timer, its streams and its callers each take the
// lock, make their change and call advance, none of which blocks.
type renewer struct {
	*Config
	ctx context.Context // gives the streams their metadata
	// once is set for KeepAliveOnce, which has no deadline but its context's,
	// and hears of each failure that retrying cannot mend.
	once bool
	// late, if set, is told that the stream is late, in place of a hedge.
	late chan lateStream

	mu      later.Mutex
	halted  bool
	leases  map[clientv3.LeaseID]*lease
	timers  timerQueue
	timer   *time.Timer
	timerAt time.Time
	// losses are yet to be reported, and will not be before reportAt.
	losses   []event.Event
	reportAt time.Time
	// bisections counts the streams that are looking for denied leases.
	bisections int
	streams
	leaderChecks
}

// A lease is one that has listeners.
type lease struct {
	id        clientv3.LeaseID
	cluster   uint64 // zero if unknown
	listeners []*listener
	// deadline is when its listeners are told that it may be gone.
	deadline time.Time
	// resolved is set while KeepAlive blocks on a lease with no time left for an answer.
	resolved chan struct{}
	// interval is the time from an unanswered renewal to the next.
	interval time.Duration
	// round numbers its renewals. Copies of one on other streams share the number.
	round uint32
	// due is set until the latest round has been answered.
	due          bool
	acknowledged bool // at least once
	timerEntry
}

func newRenewer(ctx context.Context, cfg *Config) *renewer {
	return &renewer{
		Config: cfg,
		// On a member with no leader, a stream then fails instead of waiting.
		ctx:    clientv3.WithRequireLeader(ctx),
		leases: make(map[clientv3.LeaseID]*lease),
		timers: timerQueue{origin: time.Now()},
	}
}

// update runs change under the lock, and then all that follows from it.
func (r *renewer) update(change func(now time.Time)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	change(now)
	r.advance(now)
}

// revoked ends a lease that this client has revoked.
func (r *renewer) revoked(id clientv3.LeaseID) {
	r.update(func(time.Time) {
		if l := r.leases[id]; l != nil {
			r.drop(l, rpctypes.ErrLeaseNotFound)
		}
	})
}

// halt ends all leases and streams for good.
func (r *renewer) halt() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.halted = true
	r.reportLosses()
	r.dropAll(errHalted)
	r.drainAll()
	r.cancelChecks()
	r.Registry.remove(r)
	if r.timer != nil {
		r.timer.Stop()
	}
}

// advance does all that is due, and sets the timer for what is next.
func (r *renewer) advance(now time.Time) {
	if r.halted {
		return
	}
	var timedOut error
	for l, at := r.timers.first(); l != nil && !at.After(now); l, at = r.timers.first() {
		if r.timers.before(l.deadline) > now.Sub(r.timers.origin) {
			r.renew(l, now)
			continue
		}
		if timedOut == nil {
			timedOut = &uncertainError{r.lastFailure()}
		}
		r.lose(l, timedOut)
	}
	if r.leaderWait.Over(now) {
		r.leaderWait.Reset()
		r.noLeader()
	}

	// Losses come in bursts, and the log gets a line for each report.
	if len(r.losses) > 0 && !now.Before(r.reportAt) {
		r.reportLosses()
		r.reportAt = now.Add(timerStep)
	}
	next := earliest(r.manageStreams(now), r.leaderWait.Deadline())
	if len(r.losses) > 0 {
		next = earliest(next, r.reportAt)
	}
	_, first := r.timers.first()
	r.wakeAt(earliest(next, first), now)
}

// noLeader closes the listeners that require a leader.
func (r *renewer) noLeader() {
	var why error = &uncertainError{rpctypes.ErrNoLeader}
	if r.once {
		why = rpctypes.ErrNoLeader
	}
	for _, l := range r.leases {
		r.closeListeners(l, why, func(ln *listener) bool { return ln.needsLeader })
		if len(l.listeners) == 0 {
			r.addLoss(l, why)
		}
	}
}

// lose ends a lease against its holder's will.
func (r *renewer) lose(l *lease, why error) {
	if len(l.listeners) > 0 {
		r.drop(l, why)
		r.addLoss(l, why)
	}
}

func (r *renewer) addLoss(l *lease, why error) {
	for i, e := range r.losses {
		if errors.Is(why, e.Err) {
			r.losses[i].Leases = append(e.Leases, int64(l.id))
			return
		}
	}
	r.losses = append(r.losses, event.Event{Kind: event.LeaseLost, Leases: []int64{int64(l.id)}, Err: why})
}

func (r *renewer) reportLosses() {
	for _, e := range r.losses {
		r.report(r.primary, e)
	}
	r.losses = nil
}

// report publishes e once the lock is released. s may be nil. KeepAliveOnce
// reports nothing, since its caller gets the error.
func (r *renewer) report(s *renewalStream, e event.Event) {
	switch {
	case r.once:
	case s == nil:
		r.mu.Defer(func() { r.Opener.Report(nil, e) })
	default:
		r.mu.Defer(func() { r.Opener.Report(s.attempt, e) })
	}
}

// wakeAt has advance run at t or before. It leaves an earlier timer alone,
// since that is cheaper than moving it for each acknowledgement.
func (r *renewer) wakeAt(t, now time.Time) {
	if t.IsZero() || !r.timerAt.IsZero() && !r.timerAt.After(t) {
		return
	}
	r.timerAt = t
	if r.timer != nil {
		r.timer.Reset(t.Sub(now))
		return
	}
	r.timer = time.AfterFunc(t.Sub(now), func() {
		r.update(func(time.Time) { r.timerAt = time.Time{} })
	})
}
