package transport

import (
	"context"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/stream"
)

const ms = time.Millisecond

// threeZones is 16 rounds of turns among three members, of which one passes over nobody.
const threeZones = 48

// share makes n calls, and returns how many of them the named member answered.
func (r *rig) share(name string, call op, n int) (answered int) {
	r.t.Helper()
	for range n {
		res := r.do(call, time.Second)
		if res.err != nil {
			r.t.Fatal(res.err)
		}
		if res.member == name {
			answered++
		}
	}
	return answered
}

func serializableGet(ctx context.Context, kv clientv3.KV) (*pb.ResponseHeader, error) {
	resp, err := kv.Get(ctx, "key", clientv3.WithSerializable())
	return (*pb.RangeResponse)(resp).GetHeader(), err
}

func TestACallPassesOverOnlyAMemberThatIsClearlySlower(t *testing.T) {
	for name, tc := range map[string]struct {
		others, a time.Duration
		want      int
	}{
		"within one zone":     {1 * ms, 5 * ms, threeZones / 3},
		"a little further":    {60 * ms, 67 * ms, threeZones / 3},
		"in another zone":     {1 * ms, 10 * ms, 1},
		"a good deal further": {60 * ms, 70 * ms, 1},
	} {
		for kind, call := range map[string]op{"Put": put, "Get": get, "serializable Get": serializableGet} {
			withRig(t, "abc", func(r *rig) {
				r.elect("a")
				r.set("a", slow(tc.a))
				r.set("bc", slow(tc.others))
				r.share("a", call, threeZones)
				if got := r.share("a", call, threeZones); got != tc.want {
					r.t.Errorf("%s, the leader got %d of %d calls of %s, want %d", name, got, threeZones, kind, tc.want)
				}
			})
		}
	}
}

// If all did so at once, they would overload it before any could notice.
func TestClientsThatStartTogetherTurnToTheirNearMemberAtDifferentTimes(t *testing.T) {
	const clients, calls = 40, 21
	favouring := 0
	for range clients {
		withRig(t, "abc", func(r *rig) {
			r.set("a", slow(ms))
			r.set("bc", slow(20*ms))
			if r.share("a", put, calls) > calls/3+1 {
				favouring++
			}
		})
	}
	if favouring == 0 || favouring == clients {
		t.Errorf("after %d calls each, %d of %d clients favour it", calls, favouring, clients)
	}
}

func TestScansGoToAllMembersThatAreNotMuchSlower(t *testing.T) {
	for delay, want := range map[time.Duration]string{30 * ms: "abc", 300 * ms: "bc"} {
		withRig(t, "abc", func(r *rig) {
			r.load(get, time.Second)
			r.set("a", slow(delay))
			r.load(get, 15*time.Second)
			r.expectLoad(scan, time.Minute, want)
			r.set("a", heal)
			r.load(scan, 15*time.Second)
			r.expectLoad(scan, time.Second, "abc")
		})
	}
}

func TestAFavouriteThatSlowsDownLosesItsPlaceInAFewCalls(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", slow(ms))
		r.set("bc", slow(20*ms))
		r.share("a", put, threeZones)
		r.set("a", slow(60*ms))
		r.share("a", put, 3)
		if got := r.share("a", put, 30); got != 10 {
			r.t.Errorf("it still got %d of 30 writes", got)
		}
	})
}

func TestAMemberThatHasBecomeQuickGetsItsTurnsBack(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("a", slow(50*ms))
		r.set("bc", slow(ms))
		r.share("a", put, threeZones)
		r.set("a", slow(ms))
		r.share("a", put, threeZones)
		if got := r.share("a", put, 30); got != 10 {
			r.t.Errorf("it got %d of 30 writes", got)
		}
	})
}

func TestCallsToAHealthyClusterGoOutAtOnceAndAlone(t *testing.T) {
	for _, gap := range []time.Duration{10 * ms, 1500 * ms, time.Minute} {
		withRig(t, "abc", func(r *rig) {
			r.set("abc", slow(2*ms))
			r.load(put, time.Second)
			calls := r.during(func() {
				for range 1000 * 10 * ms / min(gap, time.Second) {
					time.Sleep(gap)
					if res := r.do(put, time.Second); res.err != nil || res.took != 2*ms {
						r.t.Errorf("one write every %v: got %v", gap, res)
					}
				}
			})
			if probes := tally(calls, true); probes != "" {
				r.t.Errorf("one write every %v: probes went to %q", gap, probes)
			}
		})
	}
}

func TestAKeepAliveStreamGoesToTheLeader(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		for _, leader := range []string{"b", "c"} {
			r.elect(leader)
			r.load(put, time.Second)
			opened := tally(r.during(func() {
				for range 10 {
					req := stream.Request{Method: compat.MethodLeaseKeepAlive, Notify: func(error) {}}
					if _, err := r.c.NewAttempt(nil, req).Open(r.t.Context()); err != nil {
						r.t.Fatal(err)
					}
				}
			}), false)
			if opened != strings.Repeat(leader, 10) {
				r.t.Errorf("%s leads, and the streams went to %q", leader, opened)
			}
		}
	})
}

// keepAlive opens a keep-alive stream after prev, and returns the member that got it.
func (r *rig) keepAlive(prev stream.Attempt, news chan<- error) (attempt stream.Attempt, member string) {
	attempt = r.c.NewAttempt(prev, stream.Request{Method: compat.MethodLeaseKeepAlive, Notify: func(err error) { news <- err }})
	return attempt, tally(r.during(func() {
		_, err := attempt.Open(r.t.Context())
		etcdtest.Check(r.t, err)
	}), false)
}

// A follower would forward each renewal, and the leader have it wait for the backlog.
func TestAKeepAliveStreamKeepsToALeaderThatIsOverloaded(t *testing.T) {
	for name, overload := range map[string]func(*member){
		"reads hang": stick, "reads take 0.5 s": slowReads(500 * ms), "reads take 4 s": slowReads(4 * time.Second),
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, "abc", func(r *rig) {
				r.elect("a")
				r.load(put, time.Second)
				news := make(chan error, 100)
				first, _ := r.keepAlive(nil, news)
				r.set("a", overload)
				r.expectNews(news, time.Minute, nil)

				hedge, other := r.keepAlive(first, make(chan error, 100))
				if _, next := r.keepAlive(hedge, make(chan error, 100)); other == "a" || next != "a" {
					r.t.Errorf("the hedges went to %s and %s", other, next)
				}
				r.set("a", freeze)
				r.elect("b")
				r.expectNews(news, 12*time.Second, stream.ErrMove)
			})
		})
	}
}

func TestAKeepAliveStreamLeavesALeaderThatIsBadToReach(t *testing.T) {
	for name, fault := range map[string]func(*member){
		"a slow link":        slow(300 * ms),
		"a proxy that fails": refuseProbes(status.Error(codes.Unavailable, "no healthy upstream")),
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, "abc", func(r *rig) {
				r.elect("a")
				r.load(put, time.Second)
				news := make(chan error, 100)
				r.keepAlive(nil, news)
				r.set("a", fault)
				r.expectNews(news, 12*time.Second, stream.ErrMove)
			})
		})
	}
}

func TestAStallInAMembersFirstCallsDoesNotCostItItsTurns(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(get, time.Second)
		r.set("abc", slow(ms))
		for range 2 { // the second time, its best call has been forgotten
			r.set("a", slow(30*ms))
			r.share("a", put, 6)
			r.set("a", slow(ms))
			if got := r.share("a", put, 30); got != 10 {
				r.t.Errorf("it got %d of 30 writes", got)
			}
			aMinute()
		}
	})
}
