package transport

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

func TestCallsStayInTheClusterOfTheMajority(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", joinCluster(2))
		r.set("bc", slow(50*time.Millisecond))
		r.expectLoad(put, 5*time.Second, "bc")

		r.set("bc", freeze)
		if sent := tally(r.during(func() { r.do(put, 14*time.Second); r.do(get, 14*time.Second) }), false); strings.Contains(sent, "a") {
			r.t.Errorf("with the cluster away, calls went to %q", sent)
		}
		if got := r.states("a"); !slices.Equal(got, []string{"other_cluster"}) {
			r.t.Errorf("the stray was reported as %v", got)
		}
		if res := r.do(get, 5*time.Second); res.member != "a" {
			r.t.Errorf("with the cluster away for over 30 s, got %v", res)
		}
	})
}

func TestAStreamEndsWhenTheClientLeavesItsCluster(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.set("b", joinCluster(2))
		news := r.watch(r.t.Context(), "a")
		r.set("a", freeze)
		r.expectNews(news, 25*time.Second, nil) // one against one is no majority
		r.set("a", heal)

		r.cli.SetEndpoints("b")
		r.expectLoad(put, time.Second, "b")
		for err := range news {
			if !errors.Is(err, stream.ErrMove) {
				if !errors.Is(err, errclass.ErrClusterChanged) {
					r.t.Errorf("the stream ended with %v", err)
				}
				return
			}
		}
	})
}

func TestAMemberThatCannotBeIdentifiedGetsNoWriteWhileOthersCan(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", joinCluster(2))
		r.set("a", refuseProbes(status.Error(codes.Unavailable, "503")))
		r.set("bc", loseLeader)
		if res := r.do(put, 5*time.Second); res.member == "a" {
			r.t.Errorf("the stray took the write: %v", res)
		}
	})
}

func TestAWriteWaitsAQuarterOfItsDeadlineForTheOtherVotes(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", joinCluster(2))
		r.set("bc", slow(300*time.Millisecond))
		if res := r.do(put, 1300*time.Millisecond); res.member == "a" {
			r.t.Errorf("the stray took the write: %v", res)
		}
	})
}

func TestAShortSilenceDoesNotLeadToAnotherCluster(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		news := r.watch(r.t.Context(), "a")
		r.set("a", func(m *member) { m.halfOpen, m.cluster = m.dials, 2 })
		res := r.do(get, time.Second)
		if r.c.pool.Cluster() != 1 {
			r.t.Errorf("followed the stray after %v; the watch got %v", res.took, <-news)
		}
	})
}

func TestTheClientFollowsAClusterThatIsRebuiltBehindAGateway(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", joinCluster(2))
		for range 3 {
			var res result
			calls := r.during(func() { res = r.do(put, 5*time.Second) })
			if res.err != nil {
				r.t.Errorf("%v; %d requests, %d probes, cluster %d", res, len(tally(calls, false)), len(tally(calls, true)), r.c.pool.Cluster())
			}
			aMinute()
		}
	}, withLogin)
}

func TestAReadDoesNotWaitForADistantMemberToBeIdentifiedOrBelieveAStray(t *testing.T) {
	const roundTrip = 400 * time.Millisecond
	for cluster, wantErr := range map[uint64]bool{1: false, 2: true} {
		withRig(t, "abc", func(r *rig) {
			r.load(get, time.Second)
			r.set("abc", freeze)
			r.disconnect()
			time.Sleep(2 * roundTrip) // which the handshake takes
			r.set("a", func(m *member) { m.frozen, m.delay, m.cluster = false, roundTrip, cluster })
			if res := r.do(get, roundTrip*3/2); res.err != nil != wantErr {
				r.t.Errorf("from cluster %d, got %v", cluster, res)
			}
		})
	}
}

func TestAStrayWhoseFirstProbeFailsGetsNoWrite(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("ab", freeze)
		r.set("c", joinCluster(2))
		r.set("c", refuseProbes(status.Error(codes.Unavailable, "starting")))
		r.disconnect()
		time.Sleep(1500 * time.Millisecond)
		r.set("c", func(m *member) { m.refuse, m.delay = nil, 5*time.Millisecond })
		if sent := tally(r.during(func() { r.do(put, 10*time.Second) }), false); sent != "" {
			r.t.Errorf("the write went to %q", sent)
		}
	})
}

func TestAStreamOfClientv3sDoesNotOpenOnAStray(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(put, time.Second)
		r.set("ab", freeze)
		r.set("c", func(m *member) { m.cluster, m.delay = 2, 5*time.Millisecond })
		r.disconnect()
		time.Sleep(time.Millisecond)
		ctx, cancel := context.WithTimeout(r.t.Context(), 10*time.Second)
		defer cancel()
		if _, err := pb.NewWatchClient(r.cli.ActiveConnection()).Watch(ctx, grpc.WaitForReady(true)); err == nil {
			r.t.Error("it was opened")
		}
	})
}

func TestAWriteThatAStrayBehindAGatewayAcknowledgesFails(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", joinCluster(2))
		var res result
		sent := tally(r.during(func() { res = r.do(put, time.Second) }), false)
		if sent != "a" || !errors.Is(res.err, errStrayMember) {
			r.t.Errorf("it went to %q, and returned %v", sent, res.err)
		}
		r.set("a", joinCluster(1))
		r.expectLoad(put, time.Second, "a")
	})
}

func TestAMemberThatAnIdleClientStopsAskingKeepsItsVote(t *testing.T) {
	for _, answer := range []error{rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCStopped} {
		withRig(t, "abc", func(r *rig) {
			r.set("c", joinCluster(2))
			r.load(put, time.Second)
			r.set("ab", func(m *member) {
				m.refuse = func(method string, _ bool) error {
					if method == "Check" {
						return nil
					}
					time.Sleep(7 * time.Second)
					return answer
				}
			})
			r.do(put, time.Second)
			time.Sleep(10 * time.Second)
			r.set("ab", heal)
			aMinute()
			r.expectLoad(put, 5*time.Second, "ab")
			if got := r.states("c"); !slices.Equal(got, []string{"other_cluster"}) {
				r.t.Errorf("a minute after %q, the stray was reported as %v", answer, got)
			}
		})
	}
}

func TestAMemberThatRestartsAfterLongHavingNoLeaderKeepsItsVote(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.set("b", joinCluster(2))
		r.set("b", slow(time.Millisecond))
		r.load(put, time.Second)
		r.set("a", loseLeader)
		held := r.start(r.t.Context(), put, 2*time.Minute)
		aMinute()
		r.set("a", refuseProbes(rpctypes.ErrGRPCStopped))
		time.Sleep(5 * time.Second)
		r.set("a", heal)
		if res, got := <-held, r.states("b"); res.member != "a" || !slices.Equal(got, []string{"other_cluster"}) {
			r.t.Errorf("got %v, and the stray was reported as %v", res, got)
		}
	})
}

func TestAStrayThatIsFirstToAnswerAfterALongOutageDoesNotWin(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("c", joinCluster(2))
		r.load(put, time.Second)
		r.set("abc", freeze)
		r.disconnect()
		aMinute()
		held := r.start(r.t.Context(), put, time.Minute)
		r.set("c", heal)
		time.Sleep(500 * time.Millisecond)
		r.set("ab", heal)
		if res := <-held; res.err != nil || res.member == "c" {
			r.t.Errorf("the write went to %q, and got %v", res.member, res.err)
		}
	})
}
