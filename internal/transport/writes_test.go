package transport

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
)

func TestAWriteIsHeldUntilThereIsAQuorumAndSentOnce(t *testing.T) {
	for _, members := range []string{"a", "abc"} {
		withRig(t, members, func(r *rig) {
			r.load(put, time.Second)
			r.set(members, loseLeader)
			time.Sleep(3 * time.Second)
			first := r.start(r.t.Context(), put, time.Minute)
			time.Sleep(time.Second)

			var second <-chan result
			calls := r.during(func() {
				second = r.start(r.t.Context(), put, time.Minute)
				time.Sleep(20 * time.Second)
			})
			if writes, probes := tally(calls, false), tally(calls, true); writes != "" || len(probes) > 25*len(members) {
				r.t.Errorf("with no quorum, writes went to %q and probes to %q", writes, probes)
			}
			calls = r.during(func() {
				r.set(members, heal)
				if a, b := <-first, <-second; a.err != nil || b.err != nil || b.took > 20200*time.Millisecond {
					r.t.Errorf("got %v and %v", a, b)
				}
			})
			if writes := tally(calls, false); len(writes) != 2 {
				r.t.Errorf("two writes went to %q", writes)
			}
		})
	}
}

func TestAHeldWriteWithNoDeadlineFailsAsNotApplied(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("abc", loseLeader)
		r.do(put, time.Second) // which is sent, since the client cannot know yet
		res := r.do(put, 0)
		if v := errclass.Inspect(res.err); v.Class != errclass.Unavailable || v.MaybeApplied() || res.took > 20*time.Second {
			r.t.Errorf("got %v", res)
		}
	})
}

func TestANewClientsWriteWaitsOnlyForTheProbesThatAreOut(t *testing.T) {
	for roundTrip, most := range map[time.Duration]time.Duration{time.Millisecond: 3, 40 * time.Millisecond: 2} {
		withRig(t, "abc", func(r *rig) {
			r.set("abc", slow(roundTrip))
			if res := r.do(put, time.Minute); res.err != nil || res.took > most*roundTrip {
				r.t.Errorf("over %v, got %v", roundTrip, res)
			}
		})
	}
}

func TestWritesStopSoonAfterTheLeaderHasFailed(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", freeze)
		r.set("bc", stick)
		sent := tally(r.during(func() {
			for range 50 {
				r.start(r.t.Context(), put, 10*time.Second)
				time.Sleep(40 * time.Millisecond)
			}
		}), false)
		if len(sent) > 6 {
			r.t.Errorf("%d of 50 writes were sent", len(sent))
		}
	})
}

func TestAWriteThatRequiresALeaderFailsFast(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", loseLeader)
		res := <-r.start(clientv3.WithRequireLeader(r.t.Context()), put, time.Minute)
		if !errors.Is(res.err, rpctypes.ErrNoLeader) || res.took > 0 {
			r.t.Errorf("got %v", res)
		}
	})
}

func TestAWriteIsNotHeldPastItsChanceOnALinkThatHasBecomeSlow(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("abc", slow(2*time.Second))
		aMinute()
		if res := r.do(put, 3*time.Second); res.err != nil {
			r.t.Error(res.err)
		}
	})
}

func TestAProbeThatCannotWorkHoldsNoWrite(t *testing.T) {
	for _, code := range []codes.Code{codes.PermissionDenied, codes.Unimplemented, codes.Unavailable} {
		withRig(t, "ab", func(r *rig) {
			r.set("ab", refuseProbes(status.Error(code, "from a gateway")))
			for range 3 {
				if res := r.do(put, time.Minute); res.err != nil || res.took > 0 {
					r.t.Errorf("with probes refused as %v, got %v", code, res)
				}
				aMinute()
			}
		})
	}
}

func TestOnlyAWriteThatRaftDroppedIsSentAgain(t *testing.T) {
	dropped := status.Error(codes.Unknown, "raft proposal dropped")
	for _, tc := range []struct {
		err     error
		lasting time.Duration
		resent  bool
	}{{dropped, time.Second, true}, {dropped, time.Hour, true}, {rpctypes.ErrGRPCTimeoutDueToLeaderFail, time.Hour, false}} {
		withRig(t, "a", func(r *rig) {
			end := time.Now().Add(tc.lasting)
			r.set("a", func(m *member) {
				m.refuse = func(method string, _ bool) error {
					if method == "Put" && time.Now().Before(end) {
						return tc.err
					}
					return nil
				}
			})
			var res result
			sent := tally(r.during(func() { res = r.do(put, time.Minute) }), false)
			if len(sent) > 1 != tc.resent || res.err == nil != (tc.lasting == time.Second) || res.took > 4*time.Second {
				r.t.Errorf("%q for %v: sent %d times, with the result %v", tc.err, tc.lasting, len(sent), res)
			}
		})
	}
}

func TestProbesThatStopWorkingHoldNoWrite(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.load(put, time.Second)
		r.set("ab", refuseProbes(status.Error(codes.Unavailable, "rate limited")))
		for range 3 {
			aMinute()
			if res := r.do(put, time.Minute); res.took > 0 {
				r.t.Errorf("held for %v", res.took)
			}
		}
	})
}

func TestAStuckMemberHoldsNoWriteFromOneThatCannotBeProbed(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.set("b", func(m *member) {
			m.refuse = func(method string, _ bool) error {
				if method == "Range" {
					return status.Error(codes.Unavailable, "from a gateway that passes only writes")
				}
				return nil
			}
		})
		r.load(put, time.Second)
		r.set("a", stick)
		r.failures(put, 2, time.Second) // by which the client finds out
		aMinute()
		if res := r.do(put, time.Minute); res.err != nil {
			r.t.Errorf("b works, but: %v %v", res.took, res.err)
		}
	})
}

func TestAProbeThatIsNeverAnsweredHoldsNoWriteForGood(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.do(put, time.Second)
		time.Sleep(5 * time.Second)
		if res := r.do(put, 10*time.Minute); res.err != nil {
			r.t.Errorf("%v %v", res.took, res.err)
		}
	}, intercept(func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, inv grpc.UnaryInvoker, o ...grpc.CallOption) error {
		err := inv(ctx, m, req, reply, cc, o...)
		if strings.HasSuffix(m, "Range") {
			<-ctx.Done()
			return ctx.Err()
		}
		return err
	}))
}

func TestHeldCallsDoNotKeepAProbeBehindALimitOnCallsInFlight(t *testing.T) {
	var slots chan struct{}
	withRig(t, "abc", func(r *rig) {
		slots = make(chan struct{}, 4)
		var calls []<-chan result
		for range 8 {
			calls = append(calls, r.start(r.t.Context(), put, time.Minute))
		}
		for _, done := range calls {
			if res := <-done; res.err != nil || res.took > time.Second {
				r.t.Errorf("got %v", res)
			}
		}
	}, intercept(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		slots <- struct{}{}
		defer func() { <-slots }()
		return invoke(ctx, method, req, reply, cc, opts...)
	}))
}

func TestWritesAreHardlyHeldWhenTheRoundTripGrows(t *testing.T) {
	for _, members := range []string{"a", "abc"} {
		withRig(t, members, func(r *rig) {
			r.load(put, time.Second)
			r.set(members, slow(2*time.Second))
			var calls []<-chan result
			for range 50 {
				calls = append(calls, r.start(r.t.Context(), put, time.Minute))
				time.Sleep(200 * time.Millisecond)
			}
			for i, done := range calls {
				if res := <-done; res.err != nil || res.took > 2500*time.Millisecond {
					r.t.Errorf("write %d to %q: %v after %v", i, members, res.err, res.took)
				}
			}
		})
	}
}

func TestWritesStayHeldThroughALongOutage(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("abc", func(m *member) {
			m.refuse = func(method string, _ bool) error {
				if method == "Check" {
					return nil
				}
				time.Sleep(7 * time.Second)
				return rpctypes.ErrGRPCTimeout
			}
		})
		defer aMinute()
		defer r.set("abc", heal)
		r.do(put, time.Second)
		sent := tally(r.during(func() {
			for range 100 {
				r.do(put, 2*time.Second)
			}
		}), false)
		if sent != "" {
			r.t.Errorf("writes went to %q", sent)
		}
	})
}

func TestAWriteWithNoDeadlineIsNotResentForEver(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", refuseProbes(status.Error(codes.PermissionDenied, "from a gateway")))
		r.load(put, time.Second)
		r.set("abc", loseLeader)
		time.Sleep(3 * time.Second)
		ctx, cancel := context.WithCancel(r.t.Context())
		defer time.AfterFunc(time.Minute, cancel).Stop()
		if res := <-r.start(ctx, put, 0); !errors.Is(res.err, rpctypes.ErrNoLeader) || res.took > 20*time.Second {
			r.t.Errorf("got %v", res)
		}
	})
}

func TestWritesGoOnAfterAReconnectWhereProbesAlwaysFail(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", refuseProbes(status.Error(codes.Unavailable, "from a gateway")))
		r.load(put, 3*time.Second)
		r.disconnect()
		time.Sleep(time.Second)
		if res := r.do(put, time.Second); res.err != nil {
			r.t.Error(res.err)
		}
	})
}

// delayProbes holds up the quorum reads of probes, and nothing else.
func delayProbes(r *rig, d time.Duration) func(*member) {
	return func(m *member) {
		m.refuse = func(method string, probe bool) error {
			if probe && method == "Range" {
				retry.Sleep(r.t.Context(), d)
			}
			return nil
		}
	}
}

func TestProbesThatStartToHangDoNotHoldWritesForGood(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.watch(r.t.Context(), "a")
		r.set("abc", delayProbes(r, time.Hour))
		time.Sleep(20 * time.Second)
		for range 20 {
			if res := r.do(put, time.Second); res.err != nil {
				r.t.Fatal(res.err)
			}
			time.Sleep(time.Second)
		}
	})
}

func TestNoWriteIsHeldWhileSlowWritesSucceed(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("abc", func(m *member) {
			m.refuse = func(method string, probe bool) error {
				retry.Sleep(r.t.Context(), map[string]time.Duration{"Put": time.Second, "Range": 3 * time.Second}[method])
				return nil
			}
		})
		for i := range 10 {
			if res := r.do(put, time.Minute); res.err != nil || res.took != time.Second {
				r.t.Errorf("write %d: %v after %v", i, res.err, res.took)
			}
		}
	})
}
