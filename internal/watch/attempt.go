package watch

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// progressInterval keeps a quiet watch's resume point within 10 s of the
	// store, even if one request is ignored.
	progressInterval = 4500 * time.Millisecond
	// A server ignores a reader's progress request while a watch catches up,
	// which a resumed one does for about 100 ms. So the request is repeated.
	reminderInterval = 250 * time.Millisecond
	maxReminders     = 8
	// versionTries bounds the attempts to learn a server's version, and
	// versionTimeout each of them.
	versionTries   = 3
	versionTimeout = 5 * time.Second
	// saveTimeout is how long a new watch waits for the others' progress.
	saveTimeout = time.Second
)

// A attempt is one gRPC stream of a group.
type attempt struct {
	s       *group
	ctx     context.Context // ends with the reason why the stream did
	stop    context.CancelCauseFunc
	attempt stream.Attempt
	stream  grpc.ClientStream
	refusal chan error // a watch needs another stream

	// These are guarded by s.mu.
	worked    time.Time // when the first response came
	memberID  uint64
	oldServer bool

	// These belong to the goroutine that sends.
	versionChecks int
	versionKnown  chan struct{} // closed when the latest check has ended
}

func (l *attempt) workedAt() time.Time {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	return l.worked
}

func (l *attempt) receive() {
	for {
		resp := new(pb.WatchResponse)
		if err := l.stream.RecvMsg(resp); err != nil {
			l.stop(err)
			return
		}
		l.s.received(l, resp)
	}
}

// serve sends requests until the stream ends or refuses a watch, and returns
// why.
func (l *attempt) serve() error {
	tick := time.NewTicker(progressInterval)
	defer tick.Stop()
	var remind <-chan time.Time
	reminders := 0
	for {
		if l.flush() && remind == nil && reminders < maxReminders {
			remind = time.After(reminderInterval)
		}
		select {
		case <-l.s.wake:
		case <-tick.C:
			reminders = 0
			l.s.update(func(set *watchSet) {
				set.tick()
				l.askProgress(set)
			})
		case <-remind:
			remind = nil
			l.s.update(func(set *watchSet) {
				if set.hasPendingProgress() && !l.ignoresProgress(set) {
					reminders++
					set.askProgress()
				}
			})
		case err := <-l.refusal:
			return err
		case <-l.ctx.Done():
			return context.Cause(l.ctx)
		}
	}
}

// flush sends what is waiting, and reports whether there was anything.
func (l *attempt) flush() bool {
	var requests []*pb.WatchRequest
	l.s.update(func(set *watchSet) { requests, set.outbox = set.outbox, nil })
	for _, req := range requests {
		if req.GetProgressRequest() != nil {
			l.checkVersion()
		}
		if err := l.stream.SendMsg(req); err != nil {
			// On io.EOF the reason is on its way to receive.
			if !errors.Is(err, io.EOF) {
				l.stop(err)
			}
			break
		}
	}
	return len(requests) > 0
}

// askProgress asks on etcdx's own behalf, where that can do any good.
func (l *attempt) askProgress(set *watchSet) {
	if len(set.live) > 0 && !l.oldServer && !l.ignoresProgress(set) {
		set.askProgress()
	}
}

// ignoresProgress recognizes grpc-proxy, which logs an error for each request.
func (l *attempt) ignoresProgress(set *watchSet) bool {
	return l.memberID == 0 && set.progress.asked > 1 && set.progress.answered == 0
}

// saveProgress brings the resume points up to date before a working stream is
// given up, so that the move costs no quiet watch its life.
func (l *attempt) saveProgress() {
	l.s.update(l.askProgress)
	l.flush()
	if l.versionKnown != nil {
		select {
		case <-l.versionKnown:
		case <-time.After(saveTimeout):
		case <-l.ctx.Done():
		}
	}
}

// checkVersion sets about finding out whether progress replies can be trusted.
func (l *attempt) checkVersion() {
	if l.versionKnown != nil {
		select {
		case <-l.versionKnown:
		default:
			return
		}
	}
	var memberID uint64
	settled := true
	l.s.update(func(set *watchSet) {
		memberID, settled = l.memberID, set.progress.trusted || l.oldServer || l.worked.IsZero()
	})
	if settled || l.versionChecks == versionTries {
		return
	}
	l.versionChecks++
	done := make(chan struct{})
	l.versionKnown = done
	l.s.links.Go(func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(l.ctx, versionTimeout)
		defer cancel()
		trusted, known := l.attempt.OrdersProgress(ctx, memberID)
		l.s.update(func(set *watchSet) {
			if known && l.s.link == l {
				set.progress.trusted, l.oldServer = trusted, !trusted
			}
		})
	})
}
