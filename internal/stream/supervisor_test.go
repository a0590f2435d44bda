package stream_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
	"github.com/etcdx/etcdx/internal/stream/streamtest"
)

type (
	request  = pb.LeaseKeepAliveRequest
	response = pb.LeaseKeepAliveResponse
	pipe     = streamtest.Pipe[*request, *response]
)

const (
	hedgeGap      = 100 * time.Millisecond
	maxBackoff    = 2 * time.Second
	maxCandidates = 4
)

var (
	errLate   = errors.New("late")
	errMended = errors.New("the engine can mend this")
)

// An engine promotes each stream that answers, and drains those that are retired.
type engine struct {
	*stream.Supervisor
	t      *testing.T
	opener *streamtest.Opener

	// These are guarded by the supervisor's lock.
	failures     []error
	leaderlessAt time.Time
	step         func(now time.Time) (next time.Time) // or nil

	mu      sync.Mutex
	pipes   []*pipe
	dialErr error
}

type handler struct{ *stream.Stream }

func (handler) Requests() []*request { return nil }
func (s handler) Retired()           { s.Drain() }
func (handler) Ended(err error) bool { return errors.Is(err, errMended) }

func (s handler) Receive(*response) bool {
	s.Promote()
	return true
}

func (e *engine) NewHandler(s *stream.Stream) stream.Handler[request, response] { return handler{s} }
func (e *engine) Failed(err error)                                              { e.failures = append(e.failures, err) }

func (e *engine) Step(now time.Time) time.Time {
	if e.leaderlessAt.IsZero() && e.Leaderless(now) {
		e.leaderlessAt = now
	}
	if e.step != nil {
		return e.step(now)
	}
	return time.Time{}
}

// supervise runs test with stream 0 as the primary.
func supervise(t *testing.T, test func(*engine)) {
	t.Helper()
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		e := &engine{t: t}
		e.opener = &streamtest.Opener{Dial: e.dial}
		e.Supervisor = stream.NewSupervisor(t.Context(), stream.Config{
			Opener: e.opener, MaxBackoff: maxBackoff, MaxCandidates: maxCandidates,
			HedgeGap: func(time.Duration) time.Duration { return hedgeGap },
			Go:       func(f func()) { go f() },
		}, e)
		defer e.do(e.Stop)
		e.do(e.Want)
		e.answer(0)
		test(e)
	})
}

func (e *engine) dial(ctx context.Context, a *streamtest.Attempt) (grpc.ClientStream, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := streamtest.NewPipe[*request, *response](ctx, a, func(*request) {})
	e.pipes = append(e.pipes, p)
	if e.dialErr != nil {
		p.Break(e.dialErr)
	}
	return p, e.dialErr
}

func (e *engine) failDials(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.dialErr = err
}

func (e *engine) dialed() []*pipe {
	synctest.Wait()
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.pipes)
}

func (e *engine) do(f func()) {
	synctest.Wait()
	e.Update(f)
	synctest.Wait()
}

func (e *engine) answer(n int) {
	e.dialed()[n].Respond(new(response))
	synctest.Wait()
}

func TestTheFirstHedgeToAnswerTakesOverAndTheOthersEndCleanly(t *testing.T) {
	supervise(t, func(e *engine) {
		time.Sleep(time.Second)
		e.do(func() { e.Doubt(errLate) })
		time.Sleep(2 * hedgeGap)
		e.opener.ExpectOpen(e.t, 0, 1, 2, 3)
		e.answer(2)
		time.Sleep(time.Minute)
		e.opener.ExpectOpen(e.t, 2)
		for _, n := range []int{0, 1, 3} {
			if err := e.dialed()[n].Err(); !errors.Is(err, io.EOF) {
				e.t.Errorf("stream %d ended with %v", n, err)
			}
		}
		e.opener.ExpectReports(e.t, event.StreamMoved)
	})
}

func TestAnAnswerEndsAnEnginesDoubtButNotAMove(t *testing.T) {
	supervise(t, func(e *engine) {
		time.Sleep(time.Second)
		e.do(func() { e.Doubt(errLate) })
		e.answer(0)
		e.opener.ExpectOpen(e.t, 0)
		e.opener.ExpectReports(e.t)

		e.dialed()[0].Attempt.Notify(stream.ErrMove)
		e.answer(0)
		e.opener.ExpectOpen(e.t, 0, 2)
		e.answer(2)
		e.opener.ExpectOpen(e.t, 2)
		e.opener.ExpectReports(e.t, event.StreamMoved)
	})
}

func TestHedgesKeepToTheBudgetAndSpareTheOldest(t *testing.T) {
	supervise(t, func(e *engine) {
		e.do(func() { e.Doubt(errLate) })
		time.Sleep(time.Minute)
		last := len(e.dialed()) - 1
		if last < 60 || last > 70 {
			e.t.Errorf("a minute took %d hedges, want a burst of 10 and then one a second", last)
		}
		e.opener.ExpectOpen(e.t, 0, 1, 2, last-1, last)
	})
}

func TestAMoveNeedsNoBudget(t *testing.T) {
	supervise(t, func(e *engine) {
		for e.opener.AllowHedge() {
		}
		e.dialed()[0].Attempt.Notify(stream.ErrMove)
		e.opener.ExpectOpen(e.t, 0, 1)
	})
}

func TestAnOutageIsReportedOnceAndCostsFewStreams(t *testing.T) {
	supervise(t, func(e *engine) {
		e.failDials(io.EOF)
		e.dialed()[0].Break(io.EOF)
		time.Sleep(time.Minute)
		if n := len(e.dialed()); n < 30 || n > 70 {
			e.t.Errorf("a minute took %d streams", n)
		}
		e.failDials(nil)
		time.Sleep(maxBackoff)
		last := len(e.dialed()) - 1
		e.answer(last)
		e.opener.ExpectReports(e.t, event.StreamInterrupted, event.StreamResumed)

		// Once a stream has worked for a while, the backoff starts over.
		time.Sleep(time.Minute)
		e.dialed()[last].Break(io.EOF)
		time.Sleep(50 * time.Millisecond)
		e.opener.ExpectOpen(e.t, last+1)
	})
}

func TestAMendedFailureIsFollowedAtOnceAndUnreported(t *testing.T) {
	supervise(t, func(e *engine) {
		for n := range 20 {
			e.dialed()[n].Break(errMended)
			e.opener.ExpectOpen(e.t, n+1)
		}
		e.opener.ExpectReports(e.t)
	})
}

func TestALastingFailureIsLeftToTheEngine(t *testing.T) {
	for err, wantStreams := range map[error]int{
		rpctypes.ErrGRPCPermissionDenied: 1,
		errclass.ErrClusterChanged:       1,
		rpctypes.ErrGRPCInvalidAuthToken: 8,
	} {
		supervise(t, func(e *engine) {
			e.failDials(err)
			e.dialed()[0].Break(err)
			time.Sleep(time.Minute)
			e.do(func() {
				if len(e.failures) != 1 || !errors.Is(e.failures[0], err) {
					e.t.Errorf("the engine was told of %v, want %v", e.failures, err)
				}
			})
			e.failDials(nil)
			e.do(e.Want)
			e.opener.ExpectOpen(e.t, wantStreams)
		})
	}
}

func TestTheWaitForALeaderBeginsOnlyWhenNoStreamServes(t *testing.T) {
	supervise(t, func(e *engine) {
		e.failDials(rpctypes.ErrGRPCNoLeader)
		e.dialed()[0].Attempt.Notify(stream.ErrMove)
		time.Sleep(time.Minute)
		ended := time.Now()
		e.dialed()[0].Break(rpctypes.ErrGRPCNoLeader)
		time.Sleep(time.Minute)
		e.do(func() {
			if after := e.leaderlessAt.Sub(ended); after <= 0 || after > time.Second {
				e.t.Errorf("the engine was told %v after the server had ended its stream", after)
			}
		})
	})
}

func TestAShortWantOfALeaderIsForgotten(t *testing.T) {
	supervise(t, func(e *engine) {
		e.failDials(rpctypes.ErrGRPCNoLeader)
		e.dialed()[0].Break(io.EOF)
		time.Sleep(2 * time.Second)
		e.failDials(nil)
		time.Sleep(400 * time.Millisecond)
		e.answer(len(e.dialed()) - 1)
		time.Sleep(time.Minute)
		e.do(func() {
			if !e.leaderlessAt.IsZero() {
				e.t.Error("the engine was told that there is no leader")
			}
		})
	})
}

func TestASlowStepDoesNotPutOffTheNext(t *testing.T) {
	supervise(t, func(e *engine) {
		due, stepped := time.Now().Add(time.Second), make(chan time.Time, 1)
		e.do(func() {
			e.step = func(now time.Time) time.Time {
				if now.Before(due) {
					time.Sleep(100 * time.Millisecond) // as for a great many leases
					return due
				}
				e.step = nil
				stepped <- now
				return time.Time{}
			}
		})
		if late := (<-stepped).Sub(due); late > 0 {
			e.t.Errorf("the step came %v late", late)
		}
	})
}

func TestNoHedgeOpensWhileThereIsNoConnection(t *testing.T) {
	supervise(t, func(e *engine) {
		e.do(func() {
			e.opener.Waiting = true
			e.Doubt(errLate)
		})
		time.Sleep(time.Minute)
		e.opener.ExpectOpen(e.t, 0)
	})
}

func TestANewLeaderIsFoundWithNoLongBackoff(t *testing.T) {
	supervise(t, func(e *engine) {
		e.failDials(rpctypes.ErrGRPCNoLeader)
		e.dialed()[0].Break(rpctypes.ErrGRPCNoLeader)
		for range 8 {
			before := len(e.dialed())
			time.Sleep(301 * time.Millisecond)
			if len(e.dialed()) == before {
				e.t.Fatal("no stream was tried for 300 ms")
			}
		}
	})
}

func TestASilentStreamDoesNotPutOffTheWaitForALeader(t *testing.T) {
	supervise(t, func(e *engine) {
		e.failDials(rpctypes.ErrGRPCNoLeader)
		e.dialed()[0].Attempt.Notify(stream.ErrSilent)
		time.Sleep(5 * time.Second)
		e.do(func() {
			if e.leaderlessAt.IsZero() {
				e.t.Error("the engine was never told that there is no leader")
			}
		})
	})
}
