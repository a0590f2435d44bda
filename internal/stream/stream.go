package stream

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/event"
)

// drainTimeout is how long a stream has to end cleanly.
const drainTimeout = 5 * time.Second

// A role only ever advances, in this order. The package comment draws it.
type role int

const (
	candidate role = iota
	primary
	retired
	draining
	ended
)

// A Stream is one gRPC stream of a Supervisor, with a goroutine for each direction.
// Attempt, Context and Update are safe at any time. The other methods need the lock.
type Stream struct {
	v       *Supervisor
	attempt Attempt
	ctx     context.Context
	cancel  context.CancelFunc
	wake    chan struct{} // there is something to send

	handler  lifecycle // nil until the stream is open
	role     role
	answered time.Time // when the first response came, or zero
	doubt    error     // why a replacement is being sought, or nil
	loggedIn bool      // its token is from a login that it made itself
	stranded bool      // a search for a replacement has been given up
	silent   bool      // from member health's ErrSilent until the next response
}

// Attempt returns the attempt behind s.
func (s *Stream) Attempt() Attempt { return s.attempt }

// Context ends with s.
func (s *Stream) Context() context.Context { return s.ctx }

// Update is Supervisor.Update, but does not run f if s has ended.
func (s *Stream) Update(f func()) {
	s.v.Update(func() {
		if s.role != ended {
			f()
		}
	})
}

// Candidate reports whether s has been neither promoted nor retired.
func (s *Stream) Candidate() bool { return s.role == candidate }

// Primary reports whether s is the stream in use.
func (s *Stream) Primary() bool { return s.role == primary }

// Retired reports whether s is to get no new work.
func (s *Stream) Retired() bool { return s.role >= retired }

// Doubted reports whether a replacement for s is being sought.
func (s *Stream) Doubted() bool { return s.doubt != nil }

// Hopeful reports whether s is a candidate with nothing against it.
func (s *Stream) Hopeful() bool { return s.Candidate() && !s.Doubted() }

// Stranded reports whether a search for a replacement has been given up.
func (s *Stream) Stranded() bool { return s.stranded }

// Flush has the handler asked for its requests.
func (s *Stream) Flush() {
	select {
	case s.wake <- struct{}{}:
	default: // it is about to be asked
	}
}

// Doubt asks for streams beside s, which may have stopped working, until one of them
// or s is promoted.
func (s *Stream) Doubt(reason error) {
	v := s.v
	replaced := s.role == retired && v.hasPrimary()
	if replaced || s.role >= draining {
		return
	}
	if !v.Moving() {
		v.moveReason, v.moveBegan = reason, time.Now()
	}
	if !v.wanted {
		v.wanted, v.prev = true, s.attempt
	}
	// Health's advice outranks an engine's own doubt.
	if !errors.Is(s.doubt, ErrMove) {
		s.doubt = reason
	}
	if !errors.Is(v.moveReason, ErrMove) {
		v.moveReason = reason
	}
}

// Promote says that s works. It becomes the primary, and all others are retired. That
// also ends a doubt about the primary, unless member health has advised the move.
func (s *Stream) Promote() {
	v := s.v
	endsASearch := v.wanted && !errors.Is(s.doubt, ErrMove)
	changesNothing := s.Primary() && !endsASearch
	if s.Retired() || changesNothing {
		return
	}
	switch {
	case v.interrupted:
		v.cfg.Opener.Report(s.attempt, event.StreamResumed, nil)
	case v.moveReason != nil && !s.Doubted():
		v.cfg.Opener.Report(s.attempt, event.StreamMoved, v.moveReason)
	}
	s.role, v.prev, v.wanted = primary, s.attempt, false
	v.lastErr, v.interrupted, v.moveReason = nil, false, nil
	for _, other := range slices.Clone(v.streams) {
		other.doubt = nil
		if other != s {
			other.retire()
		}
	}
}

func (s *Stream) retire() {
	switch {
	case s.Retired():
	case s.handler == nil:
		s.Drop()
	default:
		s.role = retired
		s.handler.Retired()
	}
}

// Drain retires s, closes the sending side, and reads to the end.
// Workaround: servers before 3.7 count a keep-alive stream that is canceled as
// Unavailable, which trips the usual alert on failed requests.
func (s *Stream) Drain() {
	s.retire()
	if s.role != retired {
		return
	}
	s.role, s.doubt = draining, nil
	s.Flush()
	timer := time.AfterFunc(drainTimeout, s.cancel)
	context.AfterFunc(s.ctx, func() { timer.Stop() })
}

// Drop cancels s.
func (s *Stream) Drop() { s.end(nil) }

func (s *Stream) end(err error) (mended bool) {
	if s.role == ended {
		return false
	}
	s.role = ended
	s.cancel()
	s.v.streams = slices.DeleteFunc(s.v.streams, func(other *Stream) bool { return other == s })
	return s.handler != nil && s.handler.Ended(err)
}

// run opens s, and receives until it ends.
func run[Req, Resp any](s *Stream, e Engine[Req, Resp]) {
	defer s.cancel()
	call, err := s.attempt.Open(s.ctx)
	if err != nil {
		s.Update(func() { s.failed(err) })
		return
	}
	var handler Handler[Req, Resp]
	s.Update(func() {
		handler = e.NewHandler(s)
		s.handler = handler
	})
	if handler == nil { // s was dropped or drained while it opened
		_ = call.CloseSend()
		_ = call.RecvMsg(new(Resp))
		return
	}
	s.v.cfg.Go(func() { send(s, handler, call) })
	for {
		resp := new(Resp)
		if err := call.RecvMsg(resp); err != nil {
			s.Update(func() { s.failed(err) })
			return
		}
		receive(s, handler, resp)
	}
}

func receive[Req, Resp any](s *Stream, handler Handler[Req, Resp], resp *Resp) {
	v := s.v
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.stopped || s.role == ended {
		return
	}
	s.silent, v.leaderBy = false, time.Time{} // if s has no leader, its server will end it
	if s.answered.IsZero() {
		s.answered = time.Now()
	}
	changed := handler.Receive(resp)
	if changed {
		v.reconcile()
	}
}

func send[Req, Resp any](s *Stream, handler Handler[Req, Resp], call grpc.ClientStream) {
	for {
		var requests []*Req
		last := true // if the supervisor has stopped
		s.Update(func() { requests, last = handler.Requests(), s.role == draining })
		for _, req := range requests {
			err := call.SendMsg(req)
			// After io.EOF, RecvMsg gets the reason why the stream has ended. Or it has not:
			// gRPC reopens one whose connection broke before its headers were out, and
			// sends the same messages again.
			if err != nil && !errors.Is(err, io.EOF) {
				s.Update(func() { s.failed(err) })
				return
			}
		}
		if last && s.ctx.Err() == nil {
			_ = call.CloseSend()
			return
		}
		select {
		case <-s.wake:
		case <-s.ctx.Done():
			return
		}
	}
}
