package watch

import (
	"errors"
	"math"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// maxStaleStreams is how many streams in a row may be refused for their token.
	// If no login has helped by then, the token is not what the server objects to.
	maxStaleStreams = 8
	// maxOversized is how many streams in a row may get a response above the size
	// limit. Even when asked for fragments, a server sends whole a response that
	// was ready before the watch's confirmation had gone out.
	maxOversized = 4
	// blindLoginInterval spaces out the logins for watches that were denied
	// permission by a server whose version cannot be learned.
	blindLoginInterval = time.Minute
)

// failed takes the error that ended a's stream, or kept it from opening.
func (g *group) failed(a *attempt, err error) {
	if errors.Is(err, errclass.ErrClusterChanged) {
		g.clusterLeft(err)
		return
	}
	retired, served := a.session != nil && a.session.retired, a == g.primary
	g.drop(a)
	if retired {
		return // if the cause lasts, the next stream will meet it
	}

	action, backoff := g.decide(a, err)
	if action == stream.Fatal && errclass.Inspect(err).Code == codes.ResourceExhausted {
		// Fragments are not asked for from the start, because the server's time
		// to cut them grows with the square of the number of events.
		g.set.fragment = true
		if g.oversized++; g.oversized < maxOversized {
			action = stream.Retry
		}
	}
	switch action {
	case stream.Closed:
		g.endAll(err)
	case stream.Fatal:
		g.set.endIf(func(w *watch) bool { return len(w.subs) == 0 }, err)
		g.set.unplaced = false
		g.giveUp()
	default:
		g.retryAfter(a, backoff)
		g.noteFailure(a, err)
		if served && !g.interrupted {
			g.interrupted = true
			g.report(a, event.StreamInterrupted, err)
		}
	}
}

// decide is a.Decide, with a limit on logins.
func (g *group) decide(a *attempt, err error) (stream.Action, time.Duration) {
	action, backoff := a.Decide(err)
	if action == stream.Login {
		if g.staleStreams++; g.staleStreams >= maxStaleStreams {
			action = stream.Fatal
		}
	}
	return action, backoff
}

func (g *group) retryAfter(a *attempt, backoff time.Duration) {
	g.wanted, g.prev, g.notBefore = true, a.Attempt, time.Now().Add(backoff)
}

// noteFailure notes a failure of a that will be retried.
func (g *group) noteFailure(a *attempt, err error) {
	g.lastErr = err
	if !g.needsLeader || !errclass.Is(err, rpctypes.ErrNoLeader) {
		return
	}
	// A replacement's member may lack a leader while the one in use has one. If
	// that has none either, its own stream will say so.
	serves := func(other *attempt) bool { return other.session != nil && len(other.session.live) > 0 }
	if !a.dropped && serves(a) || !slices.ContainsFunc(g.attempts, serves) {
		g.leader.Refused(a.worked, time.Now())
	}
}

// notified is a's stream.Request.Notify.
func (g *group) notified(a *attempt, err error) {
	switch {
	case err == nil:
		g.leader.Reset() // it takes a leader to log in
	case errors.Is(err, stream.ErrMove):
		g.suspect(a, err)
	default:
		g.noteFailure(a, err)
	}
}

// refused takes the server's refusal of one watch.
func (g *group) refused(a *attempt, r *refusal) {
	switch {
	case a.session.retired:
		g.set.place(r.watch)
	case errclass.Is(r.err, rpctypes.ErrPermissionDenied) && !r.watch.deniedBefore && a.memberID != 0:
		a.denied = append(a.denied, r)
		a.checkVersion()
		g.resolveDenied(a)
	default:
		g.retryOrFail(a, r, r.err)
	}
}

// resolveDenied deals with the watches that were denied permission, unless the
// server's version is being looked up. An old server says the same of a stale
// token, so there each watch gets one new login.
func (g *group) resolveDenied(a *attempt) {
	if a.version.checking {
		return
	}
	denied := a.denied
	a.denied = nil
	maybeStale := len(denied) > 0 && a.version.old && (a.version.known || g.owner.allowBlindLogin())
	for _, r := range denied {
		if r.watch.deniedBefore = maybeStale; maybeStale {
			g.retryOrFail(a, r, rpctypes.ErrGRPCInvalidAuthToken)
		} else {
			g.failWatch(r)
		}
	}
}

func (w *watcher) allowBlindLogin() bool {
	last, now := w.blindLoginAt.Load(), time.Now()
	return (last == nil || now.Sub(*last) >= blindLoginInterval) && w.blindLoginAt.CompareAndSwap(last, &now)
}

// retryOrFail acts on r as if its cause were cause. If another stream could serve
// the watch, a is retired, and its other watches follow at no risk to them.
func (g *group) retryOrFail(a *attempt, r *refusal, cause error) {
	if !a.session.retired {
		action, backoff := g.decide(a, cause)
		if !action.Retries() || errclass.Inspect(cause).Expired {
			g.failWatch(r)
			return
		}
		if a == g.primary {
			g.primary = nil
		}
		a.session.retire()
		g.retryAfter(a, backoff)
		g.noteFailure(a, r.err)
	}
	g.set.place(r.watch)
}

func (g *group) failWatch(r *refusal) {
	g.set.fail(r.watch, failure(r.err), math.MaxInt64)
}
