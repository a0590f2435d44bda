package etcdx

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/later"
	"github.com/etcdx/etcdx/internal/pool"
)

// steadyAfter is how long a stream must last for its failure to count as a new
// one, and not as a refusal that keeps coming back.
const steadyAfter = 2 * time.Second

// A watchStream serves the watches whose contexts have the same metadata, over
// one gRPC stream after another. It ends with its last watch.
type watchStream struct {
	owner       *watcher
	ctx         context.Context // has the first watch's values, but not its end
	stop        context.CancelFunc
	needsLeader bool
	wake        chan struct{} // there is something to send
	links       sync.WaitGroup

	mu      later.Mutex
	set     watchSet
	link    *watchLink // the one whose responses count
	lastErr error      // why there is no working link, or nil
	leader  leaderWait
}

func newWatchStream(ctx context.Context, owner *watcher) *watchStream {
	s := &watchStream{owner: owner, needsLeader: requiresLeader(ctx), wake: make(chan struct{}, 1)}
	s.ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	s.set.needsLogin = owner.c.needsLogin
	return s
}

// update runs f on the set, and reports false if the stream has ended.
func (s *watchStream) update(f func(*watchSet)) bool {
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
func (s *watchStream) settle() {
	if s.set.size == 0 {
		s.stop()
	} else if len(s.set.outbox) > 0 {
		poke(s.wake)
	}
}

// endAll ends every watch, and tells the readers of err if that is not nil.
func (s *watchStream) endAll(err error) {
	s.update(func(set *watchSet) { set.endAll(err) })
}

func (s *watchStream) lastFailure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastErr
}

func (s *watchStream) run() {
	defer s.links.Wait()
	var (
		pause backoff
		avoid *pool.Member
		stale bool
		// kept is a link that refuses new watches for its stale token. It serves
		// the old ones until another is open.
		kept *watchLink
	)
	for {
		link, err := s.open(avoid, stale)
		switch {
		case err == nil:
			s.switchTo(link)
			err = link.serve()
		case kept != nil && kept.ctx.Err() == nil && !worthReopening(err):
			// The login failed. That is no reason to end what works.
			link = kept
			s.update(func(set *watchSet) { set.failWaiting(err); s.lastErr = nil })
			err = link.serve()
		}
		if s.ctx.Err() != nil {
			return
		}

		stale = s.owner.c.needsLogin(err)
		if !stale && !worthReopening(err) {
			s.endAll(err)
			return
		}
		s.failed(err, link.workedAt())
		if worked := link.workedAt(); !worked.IsZero() && time.Since(worked) > steadyAfter && link != kept {
			pause = backoff{}
		}
		if avoid = link.call.Member(); stale {
			avoid = nil
		}
		if link.ctx.Err() == nil {
			kept = link
			link.saveProgress()
		}
		if !sleep(s.ctx, pause.after(err, longestPause)) {
			return
		}
	}
}

// open opens a gRPC stream, after a login if there is a password. It returns a
// link even on failure, as a record of the attempt.
func (s *watchStream) open(avoid *pool.Member, stale bool) (*watchLink, error) {
	l := &watchLink{s: s, refusal: make(chan error, 1)}
	l.ctx, l.stop = context.WithCancelCause(s.ctx)
	plan := &loginPlan{stale: stale, observe: s.loginResult}
	l.call = pool.NewCall(withLoginPlan(l.ctx, plan), pool.Route{Avoid: avoid, NeedsLeader: s.needsLeader})
	var err error
	if l.stream, err = s.owner.remote.Watch(l.call, s.owner.callOpts...); err != nil {
		l.stop(err)
	}
	return l, err
}

func (s *watchStream) switchTo(link *watchLink) {
	s.update(func(set *watchSet) {
		if old := s.link; old != nil {
			old.stop(nil)
		}
		s.link = link
		set.restart()
	})
	s.links.Go(link.receive)
}

// received takes a response from link.
func (s *watchStream) received(link *watchLink, resp *pb.WatchResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if link != s.link {
		return
	}
	if link.worked.IsZero() {
		link.worked, link.memberID = time.Now(), resp.GetHeader().GetMemberId()
		s.leader.reset()
	}
	if err := s.set.receive(resp); err != nil {
		select {
		case link.refusal <- err:
		default:
		}
	} else if s.lastErr != nil && resp.Created && s.set.creating == nil {
		s.lastErr = nil
		watches := s.set.size
		s.mu.Defer(func() { s.owner.c.logger().Info("etcdx: watches resumed", zap.Int("watches", watches)) })
	}
	s.settle()
}

func (s *watchStream) loginResult(err error) {
	if err != nil {
		s.failed(err, time.Time{})
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leader.reset() // it takes a leader to log in
}

// failed notes a failure that will be retried. worked is when the link that
// failed first answered, or zero.
func (s *watchStream) failed(err error, worked time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lastErr == nil {
		s.mu.Defer(func() { s.owner.c.logger().Info("etcdx: watches interrupted, retrying", zap.Error(err)) })
	}
	s.lastErr = err
	if !s.needsLeader || !errclass.Is(err, rpctypes.ErrNoLeader) || !s.leader.deadline.IsZero() {
		return
	}
	// This takes a timer, since the next attempt may hang on a silent member.
	s.leader.refused(worked, time.Now())
	time.AfterFunc(time.Until(s.leader.deadline), func() {
		s.update(func(set *watchSet) {
			if s.leader.over(time.Now()) {
				set.endAll(rpctypes.ErrNoLeader)
			}
		})
	})
}
