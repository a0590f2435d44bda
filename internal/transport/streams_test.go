package transport

import (
	"maps"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/stream"
)

func TestAStreamOnABadMemberIsToldToMoveAndLeftOpen(t *testing.T) {
	all := maps.Clone(faults)
	all["a learner"], all["not serving"] = becomeLearner, refuseProbes(status.Error(codes.Unavailable, "no healthy upstream"))
	for name, fault := range all {
		t.Run(name, func(t *testing.T) {
			withRig(t, "abc", func(r *rig) {
				news := r.watch(r.t.Context(), "a")
				r.set("a", fault)
				r.expectNews(news, 3*time.Second, stream.ErrMove)
				aMinute()
				if n := len(news); n < 2 || n > 6 {
					r.t.Errorf("the advice was repeated %d times in a minute", n)
				}
				for len(news) > 0 {
					r.expectNews(news, time.Second, stream.ErrMove)
				}
			})
		})
	}
}

func TestAStreamLeavesAMemberThatLags(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", slow(500*time.Millisecond))
		r.expectNews(r.watch(r.t.Context(), "a"), 10*time.Second, stream.ErrMove)
	})
}

func TestAStreamLeavesALeaderlessMemberWhoseRoundTripExceedsTheInterval(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", slow(1500*time.Millisecond))
		news := r.watch(r.t.Context(), "a")
		r.expectNews(news, time.Minute, nil)
		r.set("a", loseLeader)
		r.expectNews(news, 15*time.Second, stream.ErrMove)
	})
}

func TestIfNoMemberLooksHealthyNothingMoves(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		lenient, strict := r.watch(r.t.Context(), "a"), r.watch(clientv3.WithRequireLeader(r.t.Context()), "a")
		r.set("ac", stick)
		r.set("b", loseLeader)
		r.expectNews(strict, time.Minute, nil)
		r.expectNews(lenient, time.Minute, nil)
		r.set("a", freeze)
		r.expectNews(strict, 20*time.Second, stream.ErrSilent) // to where it will hear that there is no leader
	})
}

func TestAnElectionMovesNothing(t *testing.T) {
	for lasting := 100 * time.Millisecond; lasting < 2400*time.Millisecond; lasting += 100 * time.Millisecond {
		withRig(t, "abc", func(r *rig) {
			news := r.watch(clientv3.WithRequireLeader(r.t.Context()), "a")
			r.set("abc", loseLeader)
			r.start(r.t.Context(), get, time.Minute)
			time.Sleep(lasting)
			for _, name := range []string{"c", "b", "a"} {
				r.set(name, heal)
				time.Sleep(50 * time.Millisecond)
			}
			r.expectNews(news, time.Minute, nil)
		})
	}
}

func TestSlownessOfAllMembersIsNoFault(t *testing.T) {
	for _, delay := range []time.Duration{200 * time.Millisecond, time.Second, 3 * time.Second} {
		withRig(t, "abc", func(r *rig) {
			news := r.watch(r.t.Context(), "a")
			r.set("abc", slow(delay))
			r.expectNews(news, 5*time.Minute, nil)
		})
	}
}

func TestNothingMovesIfAllMembersFailTheirProbesAndTakeWrites(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		news := r.watch(r.t.Context(), "a")
		r.set("abc", refuseProbes(status.Error(codes.Unavailable, "busy")))
		for range 60 {
			etcdtest.Check(r.t, r.do(put, time.Second).err)
			r.expectNews(news, 1130*time.Millisecond, nil)
		}
	})
}

func TestWritesAreNotHeldForProbesThatAreKnownToBeSlow(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.watch(r.t.Context(), "a")
		r.set("abc", slowReads(6*time.Second))
		time.Sleep(20 * time.Second)
		for range 60 {
			etcdtest.Check(r.t, r.do(put, 2*time.Second).err)
			time.Sleep(time.Second)
		}
		r.set("abc", heal)
		time.Sleep(10 * time.Second)
	})
}

func TestAConnectionIsReplacedOnlyByOneThatAnswers(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		news := r.watch(r.t.Context(), "a")
		r.set("a", freeze)
		r.expectNews(news, time.Minute, nil)
		r.set("a", heal)
		r.expectNews(news, time.Minute, nil)
		r.set("a", func(m *member) {
			if m.halfOpen = m.dials; m.dials > 7 {
				r.t.Errorf("a member that was frozen for a minute was dialed %d times", m.dials)
			}
		})
		r.expectNews(news, 7*time.Second, stream.ErrMove)
	})
}

func TestAStreamThatWasRefusedForWantOfALeaderWaitsForOne(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.watch(r.t.Context(), "a")
		r.set("abc", loseLeader)
		time.Sleep(5 * time.Second)
		req := stream.Request{Method: compat.MethodWatch}
		refused := r.c.NewAttempt(nil, req)
		refused.Failed(rpctypes.ErrGRPCNoLeader)

		opened := make(chan time.Time)
		go func() {
			_, _ = r.c.NewAttempt(refused, req).Open(r.t.Context())
			opened <- time.Now()
		}()
		aMinute()
		r.set("abc", heal)
		elected := time.Now()
		if after := (<-opened).Sub(elected); after < 0 || after > 200*time.Millisecond {
			r.t.Errorf("it opened %v after the election", after)
		}
	})
}
