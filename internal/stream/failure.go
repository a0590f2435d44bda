package stream

import (
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// maxLogins is how many streams in a row may be refused for their token. If no
	// login has helped by then, the token is not what the server objects to.
	maxLogins = 8
	// steadyAfter is how long a stream must work for its failure to count as a
	// new one, and not as a refusal that keeps coming back.
	steadyAfter = 2 * time.Second
	// electionBackoff is the longest backoff during the wait for a leader. It adds to
	// the time that it takes to notice a new one, which a short lease has little of.
	electionBackoff = 300 * time.Millisecond
)

// failed takes the error that ended s, or kept it from opening.
func (s *Stream) failed(err error) {
	v, was := s.v, s.role
	mended := s.end(err)
	switch changed := errors.Is(err, errclass.ErrClusterChanged); {
	case changed && v.hasPrimary(): // if the client has left the cluster, the primary will say so
		v.retryAt = time.Now().Add(v.backoff.Next())
	case changed && was != draining:
		for len(v.streams) > 0 {
			v.streams[0].Drop()
		}
		v.prev, v.wanted, v.moveReason = nil, false, nil
		v.retryAt = time.Now().Add(v.backoff.Next())
		v.failed(err)
	case was >= retired: // if the cause lasts, the next stream will meet it
	case mended:
		v.Want()
		v.HedgeNow()
	default:
		retrying := s.retry(err, s.attempt.Failed(err))
		if !retrying {
			v.GiveUp()
			v.failed(err)
		} else if was == primary && !v.interrupted {
			v.interrupted = true
			v.cfg.Opener.Report(s.attempt, event.StreamInterrupted, err)
		}
	}
}

// Refused takes the reason for which the server refused one request on s, and reports
// whether another stream may do better. If so s is retired, and another is opened.
func (s *Stream) Refused(err error) bool {
	if s.Retired() {
		return true
	}
	action := s.attempt.Failed(err)
	// A stream keeps the token that it opened with. Even if etcdx cannot log in, the
	// program's own credentials may have a newer one.
	if s.Primary() && errclass.Of(err) == errclass.StaleToken {
		action = Login
	}
	if !action.Retries() || errclass.Inspect(err).Expired {
		return false
	}
	retrying := s.retry(err, action)
	if retrying {
		s.retire()
	}
	return retrying
}

// LoginHelped says that a request has succeeded, after any refusals for a stale token.
// The next refusal is then a new one, however soon it comes.
func (v *Supervisor) LoginHelped() {
	if v.logins > 0 {
		v.logins = 0
		v.backoff.Reset()
	}
}

// retry notes a failure of s and starts the backoff. If another stream may work, it
// asks for one and reports true.
func (s *Stream) retry(err error, action Action) bool {
	v, now := s.v, time.Now()
	if !s.answered.IsZero() && now.Sub(s.answered) > steadyAfter {
		v.backoff.Reset()
		v.logins = 0
	}
	if s.loggedIn && errclass.Is(err, rpctypes.ErrAuthOldRevision) {
		v.LoginHelped() // it did, but a role has changed again since
	}
	s.note(err)
	wait := v.backoff.Next()
	if now.Before(v.leaderBy) {
		wait = min(wait, electionBackoff)
	}
	v.prev, v.retryAt = s.attempt, now.Add(wait)
	// The gap grows for hedges that are slow, and not for those that fail.
	v.hedgeAt = retry.Earliest(now.Add(v.cfg.HedgeGap(0)), v.hedgeAt)
	if action == Login {
		v.logins++
		v.HedgeNow()
	}
	loginsAreFutile := action == Login && v.logins >= maxLogins
	if loginsAreFutile || !action.Retries() {
		return false
	}
	v.wanted = true
	return true
}

// note records a failure, and starts the wait for a leader if that is the cause.
func (s *Stream) note(err error) {
	s.v.lastErr = errclass.Sentinel(err)
	if errclass.Is(err, rpctypes.ErrNoLeader) {
		s.awaitLeader(time.Now())
	}
}

// notified is s's Request.Notify.
func (s *Stream) notified(err error) {
	switch {
	case err == nil:
		s.loggedIn = true
		s.v.leaderBy = time.Time{} // it takes a leader to log in
	case errors.Is(err, ErrMove):
		s.silent = errors.Is(err, ErrSilent)
		s.Doubt(ErrMove)
	case s.handler == nil: // a login has failed
		s.note(err)
	}
}
