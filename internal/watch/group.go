package watch

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/later"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	method = "/etcdserverpb.Watch/Watch"
	// maxBackoff is the longest wait between two attempts.
	maxBackoff = 1500 * time.Millisecond
)

// A group serves the watches whose contexts have the same metadata, over
// one gRPC stream after another. It ends with its last watch.
type group struct {
	owner       *watcher
	ctx         context.Context // has the first watch's values, but not its end
	stop        context.CancelFunc
	needsLeader bool
	wake        chan struct{} // there is something to send
	links       sync.WaitGroup

	mu      later.Mutex
	set     watchSet
	link    *attempt // the one whose responses count
	lastErr error    // why there is no working link, or nil
	leader  stream.LeaderWait
}

func newGroup(ctx context.Context, owner *watcher) *group {
	s := &group{owner: owner, needsLeader: stream.RequiresLeader(ctx), wake: make(chan struct{}, 1)}
	s.ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	return s
}

// update runs f on the set, and reports false if the stream has ended.
func (s *group) update(f func(*watchSet)) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return false
	}
	f(&s.set)
	s.settle()
	return true
}

// settle acts on a change to the set. The caller holds mu.
func (s *group) settle() {
	if s.set.size == 0 {
		s.stop()
	} else if len(s.set.outbox) > 0 {
		stream.Signal(s.wake)
	}
}

// endAll ends every watch, and tells the readers of err if that is not nil.
func (s *group) endAll(err error) {
	s.update(func(set *watchSet) { set.endAll(err) })
}

func (s *group) lastFailure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastErr
}

func (s *group) run() {
	defer s.links.Wait()
	var (
		prev stream.Attempt
		// kept is a link that refuses new watches for its stale token. It serves
		// the old ones until another is open.
		kept *attempt
	)
	for {
		link, err := s.open(prev)
		switch {
		case err == nil:
			s.switchTo(link)
			err = link.serve()
		case kept != nil && kept.ctx.Err() == nil && !stream.ActionFor(err, false).Retries():
			// The login failed. That is no reason to end what works.
			link = kept
			s.update(func(set *watchSet) { set.failWaiting(err); s.lastErr = nil })
			err = link.serve()
		}
		if s.ctx.Err() != nil {
			return
		}

		action, backoff := link.attempt.Decide(err)
		if !action.Retries() {
			s.endAll(err)
			return
		}
		s.failed(err, link.workedAt())
		prev = link.attempt
		if link.ctx.Err() == nil {
			kept = link
			link.saveProgress()
		}
		if !stream.Sleep(s.ctx, backoff) {
			return
		}
	}
}

// open opens a gRPC stream, after a login if there is a password. It returns a
// link even on failure, as a record of the attempt.
func (s *group) open(prev stream.Attempt) (*attempt, error) {
	l := &attempt{s: s, refusal: make(chan error, 1)}
	l.ctx, l.stop = context.WithCancelCause(s.ctx)
	l.attempt = s.owner.cfg.Opener.NewAttempt(prev, stream.Request{Method: method, MaxBackoff: maxBackoff, Notify: s.loginResult})
	var err error
	if l.stream, err = l.attempt.Open(l.ctx); err != nil {
		l.stop(err)
	}
	return l, err
}

func (s *group) switchTo(link *attempt) {
	s.update(func(set *watchSet) {
		if old := s.link; old != nil {
			old.stop(nil)
		}
		s.link = link
		set.decide = func(err error) stream.Action {
			action, _ := link.attempt.Decide(err)
			return action
		}
		set.restart()
	})
	s.links.Go(link.receive)
}

// received takes a response from link.
func (s *group) received(link *attempt, resp *pb.WatchResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if link != s.link {
		return
	}
	if link.worked.IsZero() {
		link.worked, link.memberID = time.Now(), resp.GetHeader().GetMemberId()
		s.leader.Reset()
	}
	if err := s.set.receive(resp); err != nil {
		select {
		case link.refusal <- err:
		default:
		}
	} else if s.lastErr != nil && resp.Created && s.set.creating == nil {
		s.lastErr = nil
		s.mu.Defer(func() { s.owner.cfg.Opener.Report(link.attempt, event.Event{Kind: event.StreamResumed}) })
	}
	s.settle()
}

func (s *group) loginResult(err error) {
	if err != nil {
		s.failed(err, time.Time{})
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leader.Reset() // it takes a leader to log in
}

// failed notes a failure that will be retried. worked is when the link that
// failed first answered, or zero.
func (s *group) failed(err error, worked time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lastErr == nil {
		s.mu.Defer(func() { s.owner.cfg.Opener.Report(nil, event.Event{Kind: event.StreamInterrupted, Err: err}) })
	}
	s.lastErr = err
	if !s.needsLeader || !errclass.Is(err, rpctypes.ErrNoLeader) || !s.leader.Deadline().IsZero() {
		return
	}
	// This takes a timer, since the next attempt may hang on a silent member.
	s.leader.Refused(worked, time.Now())
	time.AfterFunc(time.Until(s.leader.Deadline()), func() {
		s.update(func(set *watchSet) {
			if s.leader.Over(time.Now()) {
				set.endAll(rpctypes.ErrNoLeader)
			}
		})
	})
}
