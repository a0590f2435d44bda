package stream

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/etcdx/etcdx/internal/retry"
)

// budgetPoll is how soon a hedge that could not be opened is tried again.
const budgetPoll = 250 * time.Millisecond

// An Engine speaks one protocol over a Supervisor's streams. Its methods, and its
// handlers', run under the supervisor's lock, and must not block.
type Engine[Req, Resp any] interface {
	// NewHandler is called when a stream has opened, as a candidate.
	NewHandler(*Stream) Handler[Req, Resp]
	// Step is called after every change, and at the time that it last returned,
	// unless that is zero.
	Step(now time.Time) (next time.Time)
	// Failed is told of an error that another stream would meet too. The supervisor
	// has given up, and tries again, after its backoff, only if Want is called. If
	// err matches errclass.ErrClusterChanged, all streams have been dropped, and the
	// next is in the new cluster.
	Failed(err error)
}

// A Handler is an engine's side of one stream.
type Handler[Req, Resp any] interface {
	// Requests returns what is to be sent now. It is called once the stream is open,
	// and after each Flush.
	Requests() []*Req
	// Receive takes a response. It may return false to skip the engine's Step.
	Receive(*Resp) (changed bool)
	lifecycle
}

type lifecycle interface {
	// Retired says that the stream is to get no new work. It stays open until the
	// engine drops or drains it.
	Retired()
	// Ended is the last call. err is nil if the stream was dropped. If the engine has
	// removed the cause of err it returns true, and the next stream opens at once.
	Ended(err error) (mended bool)
}

// Config describes the streams of a Supervisor.
type Config struct {
	Opener Opener
	// Method is the full gRPC name.
	Method string
	// MaxBackoff is the longest wait after a failure.
	MaxBackoff time.Duration
	// HedgeGap returns how long the newest candidate may go unpromoted before another
	// opens beside it, once a doubt has lasted for elapsed. It runs under the lock.
	HedgeGap func(elapsed time.Duration) time.Duration
	// MaxCandidates is how many candidates may be open at once, and at least 3.
	MaxCandidates int
	// Go starts a goroutine, so that the engine can wait for them all.
	Go func(func())
}

// A Supervisor keeps a working stream open for an engine. Its lock guards the engine
// too. Update takes the lock; all other methods, and those of its streams, need it.
type Supervisor struct {
	cfg    Config
	ctx    context.Context
	run    func(*Stream)
	step   func(time.Time) time.Time
	failed func(error)

	mu      sync.Mutex
	stopped bool
	timer   *time.Timer // for the next reconcile

	streams []*Stream // oldest first; none has ended, and at most one is the primary

	// wanted is set from when a new stream is needed until one is promoted.
	wanted  bool
	prev    Attempt // what the next attempt follows; nil at first, and in a new cluster
	backoff retry.Backoff
	retryAt time.Time // no stream opens before this
	hedgeAt time.Time // nor a hedge before this
	logins  int       // streams in a row that were refused for their token
	// leaderBy is when the wait for a leader ends, or zero if there is none.
	leaderBy time.Time

	lastErr     error     // why there is no working stream, or nil
	interrupted bool      // from event.StreamInterrupted until a stream is promoted
	moveReason  error     // why a stream is being left, or nil
	moveBegan   time.Time // when that doubt arose; it means nothing unless Moving
}

// NewSupervisor returns a supervisor that opens no stream until Want is called. Its
// streams have ctx's metadata, and are cut when ctx ends. The engine must call Stop.
func NewSupervisor[Req, Resp any](ctx context.Context, cfg Config, e Engine[Req, Resp]) *Supervisor {
	v := &Supervisor{
		cfg: cfg, ctx: ctx, backoff: retry.Backoff{Max: cfg.MaxBackoff},
		run: func(s *Stream) { run(s, e) }, step: e.Step, failed: e.Failed,
	}
	v.timer = time.AfterFunc(math.MaxInt64, func() { v.Update(func() {}) })
	return v
}

// Update runs f under the lock, and then acts on what has changed. After Stop it
// does neither, and reports false.
func (v *Supervisor) Update(f func()) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.stopped {
		return false
	}
	f()
	v.reconcile()
	return true
}

// Want asks for a stream, unless there is a primary.
func (v *Supervisor) Want() { v.wanted = v.wanted || !v.hasPrimary() }

func (v *Supervisor) hasPrimary() bool { return slices.ContainsFunc(v.streams, (*Stream).Primary) }

// Doubt is Stream.Doubt for the primary, or else for the oldest candidate, which may
// still be opening. It does nothing if a stream is in doubt already.
func (v *Supervisor) Doubt(reason error) {
	i := slices.IndexFunc(v.streams, func(s *Stream) bool { return !s.Retired() })
	if i >= 0 && !v.Moving() {
		v.streams[i].Doubt(reason)
	}
}

// Moving reports whether a replacement is being sought for a stream in doubt.
func (v *Supervisor) Moving() bool {
	return v.wanted && slices.ContainsFunc(v.streams, (*Stream).Doubted)
}

// HedgeNow ends the wait for the next hedge, which still needs the budget.
func (v *Supervisor) HedgeNow() { v.hedgeAt = time.Time{} }

// GiveUp calls off the search for a stream, unless a candidate is still trying.
// The streams that are open stay, until there is a new reason to leave them.
func (v *Supervisor) GiveUp() {
	if slices.ContainsFunc(v.streams, (*Stream).Hopeful) {
		return
	}
	for _, s := range v.streams {
		s.doubt, s.stranded = nil, true
	}
	v.wanted, v.logins, v.moveReason = false, 0, nil
	if len(v.streams) > 0 {
		v.lastErr = nil
	}
}

// Err returns the latest failure since a stream was promoted, as its sentinel if it has
// one, or nil.
func (v *Supervisor) Err() error { return v.lastErr }

// Stop drops all streams but those that are draining, and ends all calls to the engine.
func (v *Supervisor) Stop() {
	for _, s := range slices.Clone(v.streams) {
		if s.role != draining {
			s.Drop()
		}
	}
	v.stopped = true
	v.timer.Stop()
}

// Drain is Stop, but ends all streams cleanly, also one that is just opening.
func (v *Supervisor) Drain() {
	for _, s := range slices.Clone(v.streams) {
		if s.handler == nil && !s.attempt.Waiting() {
			s.role = max(s.role, retired) // so that it is not dropped
		}
		s.Drain()
	}
	v.Stop()
}

func (v *Supervisor) reconcile() {
	if v.stopped {
		return
	}
	now := time.Now()
	next := v.step(now)
	if v.stopped {
		return
	}
	next = retry.Earliest(next, v.openIfDue(now))
	if now.Before(v.leaderBy) {
		next = retry.Earliest(next, v.leaderBy)
	}
	if !next.IsZero() {
		v.timer.Reset(time.Until(next))
	}
}

// openIfDue opens a stream if one is due. It returns when the next may be, or zero.
func (v *Supervisor) openIfDue(now time.Time) time.Time {
	if !v.wanted {
		return time.Time{}
	}
	switch trying := slices.ContainsFunc(v.streams, (*Stream).Hopeful); {
	case now.Before(v.retryAt):
		return v.retryAt
	case !v.Moving() && trying:
		return time.Time{}
	case !v.Moving(): // at hedgeAt there is a Step, in which the engine may find it late
		v.open(now, 0)
	case !trying && errors.Is(v.moveReason, ErrMove): // another member is known to be healthy
		v.open(now, now.Sub(v.moveBegan))
	case !now.Before(v.hedgeAt):
		v.hedgeAt = now.Add(budgetPoll)
		// If the newest stream has no connection, there is none for a hedge either.
		allowed := !v.streams[len(v.streams)-1].attempt.Waiting() && v.cfg.Opener.AllowHedge()
		if allowed {
			v.open(now, now.Sub(v.moveBegan))
		}
	}
	return v.hedgeAt
}

func (v *Supervisor) open(now time.Time, inDoubtFor time.Duration) {
	candidates := slices.DeleteFunc(slices.Clone(v.streams), func(s *Stream) bool { return !s.Candidate() })
	if len(candidates) >= v.cfg.MaxCandidates {
		// The oldest are the best hope on a slow link, and the newest after an election.
		candidates[len(candidates)/2].Drop()
	}
	s := &Stream{v: v, wake: make(chan struct{}, 1)}
	s.ctx, s.cancel = context.WithCancel(v.ctx)
	s.attempt = v.cfg.Opener.NewAttempt(v.prev, Request{
		Method: v.cfg.Method,
		Notify: func(err error) { s.Update(func() { s.notified(err) }) },
	})
	v.streams = append(v.streams, s)
	v.prev, v.hedgeAt = s.attempt, now.Add(v.cfg.HedgeGap(inDoubtFor))
	v.cfg.Go(func() { v.run(s) })
}
