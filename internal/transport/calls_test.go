package transport

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
)

var faults = map[string]func(*member){"frozen": freeze, "stuck": stick, "leaderless": loseLeader}

func TestReadsMoveOffABadMemberAndReturnWhenItRecovers(t *testing.T) {
	for name, fault := range faults {
		for kind, read := range map[string]op{"Get": get, "Txn": readTxn} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				withRig(t, "abc", func(r *rig) {
					r.expectLoad(read, time.Second, "abc")
					r.set("a", fault)
					r.expectLoad(read, 10*time.Second, "bc")
					r.set("a", heal)
					r.load(read, 5*time.Second)
					r.expectLoad(read, time.Second, "abc")

					bad := "unresponsive"
					if name == "leaderless" {
						bad = "no_leader"
					}
					if got, want := r.states("a"), []string{"healthy", bad, "healthy"}; !slices.Equal(got, want) {
						r.t.Errorf("it was reported as %v, want %v", got, want)
					}
				})
			})
		}
	}
}

func TestTheFirstCallAfterAPauseAvoidsAMemberThatFailedMeanwhile(t *testing.T) {
	for _, fault := range faults {
		for _, call := range []op{get, put} {
			withRig(t, "abc", func(r *rig) {
				r.expectLoad(call, time.Second, "abc")
				r.set("b", fault)
				aMinute()
				r.expectLoad(call, time.Second, "ac")
			})
		}
	}
}

func TestAMemberThatComesAndGoesStaysOut(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", loseLeader)
		for range 10 {
			r.expectLoad(put, 2*time.Second, "bc")
			r.set("a", heal)
			r.expectLoad(put, 1500*time.Millisecond, "bc")
			r.set("a", loseLeader)
		}
	})
}

func TestOnlyAMuchSlowerMemberIsAvoided(t *testing.T) {
	for delay, want := range map[time.Duration]string{30 * time.Millisecond: "abc", 300 * time.Millisecond: "bc"} {
		withRig(t, "abc", func(r *rig) {
			r.load(get, time.Second)
			r.set("a", slow(delay))
			r.load(get, 2*time.Second)
			r.expectLoad(get, time.Minute, want)
			r.expectLoad(put, time.Minute, want)
		})
	}
}

func TestAHeavyReadOnAHealthyMemberIsSentOnce(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", func(m *member) {
			m.refuse = func(_ string, probe bool) error {
				if !probe {
					time.Sleep(10 * time.Second)
				}
				return nil
			}
		})
		var res result
		if sent := tally(r.during(func() { res = r.do(get, time.Minute) }), false); len(sent) != 1 || res.err != nil {
			r.t.Errorf("it went to %q, and returned %v", sent, res.err)
		}
	})
}

func TestAReadLeavesAHalfOpenConnectionToTheOnlyEndpoint(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", func(m *member) { m.dark = m.dials })
		if res := r.do(get, time.Second); res.err != nil {
			r.t.Error(res.err)
		}
	})
}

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
				second = r.start(r.t.Context(), put, 0)
				time.Sleep(20 * time.Second)
			})
			if writes, probes := tally(calls, false), tally(calls, true); writes != "" || len(probes) > 20*len(members) {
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

func TestOnlyACallWithNoDeadlineGivesUpOnAnUnresponsiveMember(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", freeze)
		unbounded, bounded := r.start(r.t.Context(), put, 0), r.start(r.t.Context(), put, 2*time.Minute)
		if res := <-unbounded; res.took < 20*time.Second || res.took > 22*time.Second || !errclass.Inspect(res.err).MaybeApplied() {
			r.t.Errorf("with no deadline, got %v", res)
		}
		aMinute()
		r.set("a", heal)
		if res := <-bounded; res.err != nil {
			r.t.Errorf("with a deadline, got %v", res)
		}
	})
}

func TestACallWithNoDeadlineWaitsForAMemberThatStillAnswers(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", stick)
		done := r.start(r.t.Context(), put, 0)
		aMinute()
		r.set("a", heal)
		if res := <-done; res.err != nil {
			r.t.Error(res.err)
		}
	})
}

func TestProbesCostLittle(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		probes := func(f func()) string { return tally(r.during(f), true) }
		r.load(get, time.Second)
		if got := probes(aMinute); got != "" {
			r.t.Errorf("an idle client probed %q", got)
		}
		if got := probes(func() { r.load(get, time.Minute); r.load(put, time.Minute) }); got != "" {
			r.t.Errorf("a client whose calls prove its members probed %q", got)
		}
		r.set("c", becomeLearner)
		if got := probes(func() { r.load(get, time.Minute) }); len(got) > 6 {
			r.t.Errorf("with c a learner, the client probed %q", got)
		}
		r.expectLoad(get, time.Second, "ab")
		r.set("c", heal)
		r.watch(r.t.Context(), "a")
		if got := probes(aMinute); strings.Trim(got, "a") != "" || len(got) < 20 || len(got) > 25 {
			r.t.Errorf("a client with one stream probed %q", got)
		}
		r.set("abc", freeze)
		if got := probes(aMinute); len(got) > 60 {
			r.t.Errorf("with all members frozen, the client sent %d probes in a minute", len(got))
		}
	})
}

func TestAnIntervalOfZeroTurnsHealthOff(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		calls := r.during(func() {
			news := r.watch(clientv3.WithRequireLeader(r.t.Context()), "a")
			r.set("abc", loseLeader)
			for range 3 {
				r.do(put, time.Second)
			}
			r.expectNews(news, time.Minute, nil)
		})
		if probes, sent := tally(calls, true), tally(calls, false); probes != "" || len(sent) != 4 {
			r.t.Errorf("probes went to %q, and a stream and three writes to %q", probes, sent)
		}
	}, func(_ *clientv3.Config, o *Options) { o.HealthInterval = 0 })
}

func TestCallsStayInTheClusterOfTheMajority(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", func(m *member) { m.cluster = 2 })
		r.set("bc", slow(50*time.Millisecond))
		r.expectLoad(put, 5*time.Second, "bc")

		r.set("bc", freeze)
		if sent := tally(r.during(func() { r.do(put, time.Minute); r.do(get, time.Minute) }), false); strings.Contains(sent, "a") {
			r.t.Errorf("with the cluster away, calls went to %q", sent)
		}
		if got := r.states("a"); !slices.Equal(got, []string{"other_cluster"}) {
			r.t.Errorf("the stray was reported as %v", got)
		}
	})
}
