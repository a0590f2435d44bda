package transport

import (
	"context"
	"math"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/stream"
)

// failures makes n calls, one after another, and returns how many failed.
func (r *rig) failures(call op, n int, timeout time.Duration) (failed int) {
	for range n {
		if r.do(call, timeout).err != nil {
			failed++
		}
		time.Sleep(20 * ms)
	}
	return failed
}

func TestAMissedDeadlineTakesCallsOffAFrozenMember(t *testing.T) {
	for kind, call := range map[string]op{"Put": put, "Get": get, "serializable Get": serializableGet} {
		withRig(t, "abc", func(r *rig) {
			r.set("a", slow(ms))
			r.set("bc", slow(20*ms))
			r.load(call, time.Second)
			r.set("a", freeze)
			if failed := r.failures(call, 60, 50*ms); failed != 1 {
				r.t.Errorf("%d of 60 calls of %s failed", failed, kind)
			}
		})
	}
}

func TestADeadlineThatNoMemberCouldMeetSetsOffNoProbe(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("abc", slow(20*ms))
		r.load(get, time.Second)
		if probes := tally(r.during(func() { r.failures(get, 60, 10*ms) }), true); probes != "" {
			r.t.Errorf("probes went to %q", probes)
		}
	})
}

func TestAWriteWithAShortDeadlineIsNotHeldForAProbe(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", slow(60*ms))
		r.do(put, 50*ms)
		if res := r.do(put, 65*ms); res.err != nil {
			r.t.Error(res.err)
		}
	})
}

func TestOneSlowReadDoesNotPutOffFailoverForLong(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.load(get, time.Second)
		r.set("abc", slowCalls(2*time.Second))
		r.do(get, time.Minute)
		r.set("abc", heal)
		time.Sleep(3 * time.Second)
		r.set("a", freeze)
		if failed := r.failures(get, 18, time.Second); failed > 0 {
			r.t.Errorf("%d of 18 reads failed", failed)
		}
	})
}

func TestARefusalForWantOfALeaderHoldsTheWrites(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		aMinute()
		r.set("a", loseLeader)
		r.set("a", func(m *member) {
			m.refuse = func(method string, _ bool) error {
				if method == "Range" {
					time.Sleep(7 * time.Second) // so no probe can tell
				}
				return nil
			}
		})
		sent := tally(r.during(func() { r.failures(put, 3, time.Second) }), false)
		if states := r.states("a"); sent != "a" || !slices.Equal(states, []string{"healthy", "no_leader"}) {
			r.t.Errorf("the writes went to %q, and the member was reported as %v", sent, states)
		}
		aMinute()
	})
}

func TestABadMemberBehindAGatewayHoldsNoWriteForLong(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.set("a", func(m *member) { m.gateway = true })
		r.load(put, time.Second)
		var first atomic.Bool
		r.set("a", func(m *member) {
			m.refuse = func(method string, _ bool) error {
				if method == "Range" || method == "Put" && !first.Swap(true) {
					time.Sleep(30 * time.Second) // it has reached the member that is frozen
				}
				return nil
			}
		})
		if failed := r.failures(put, 20, time.Second); failed != 1 {
			r.t.Errorf("%d of 20 writes failed", failed)
		}
		r.set("a", heal)
		aMinute()
	})
}

func TestALargeWriteWithNoDeadlineGetsTimeToCrossAThinLink(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(put, time.Second)
		r.set("a", freeze) // the client cannot tell that from a link whose buffers are draining
		done := r.start(r.t.Context(), func(ctx context.Context, kv clientv3.KV) (*pb.ResponseHeader, error) {
			_, err := kv.Put(ctx, "key", strings.Repeat("x", 50<<10))
			return nil, err
		}, 0)
		time.Sleep(40 * time.Second)
		r.set("a", heal)
		if res := <-done; res.err != nil {
			r.t.Errorf("after %v: %v", res.took, res.err)
		}
	})
}

func TestAClientThatHasFollowedAStrayGoesBackOnceItsClusterHasAQuorum(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.set("c", joinCluster(2))
		r.load(get, time.Second)
		r.set("ab", freeze)
		r.disconnect()
		time.Sleep(35 * time.Second)
		r.do(get, 5*time.Second)
		r.expectLoad(get, time.Second, "c")

		r.set("a", func(m *member) { m.frozen, m.leader = false, false })
		r.load(get, 30*time.Second)
		r.expectLoad(get, time.Second, "c")
		r.set("a", heal)
		r.load(get, time.Second)
		r.expectLoad(get, time.Minute, "a")
	})
}

func TestANameThatDoesNotResolveIsRarelyDialedWhileOthersServe(t *testing.T) {
	unknown := &net.DNSError{Err: "no such host", Name: "c", IsNotFound: true}
	withRig(t, "abc", func(r *rig) {
		r.set("c", func(m *member) { m.unreachable = unknown })
		dials := func() (n int) {
			r.set("c", func(m *member) { n, m.dials = m.dials, 0 })
			return n
		}
		r.load(get, time.Minute)
		if n := dials(); n > 5 {
			r.t.Errorf("it was dialed %d times in a minute", n)
		}
		r.set("ab", freeze)
		r.failures(get, 10, time.Second)
		if n := dials(); n < 5 {
			r.t.Errorf("with no member serving, it was dialed %d times in 10 s", n)
		}
	})
}

func TestTheLongestHealthIntervalMakesProbesRare(t *testing.T) {
	withRig(t, "abc", func(r *rig) {
		r.watch(r.t.Context(), "a")
		if probes := tally(r.during(func() { r.load(put, time.Minute) }), true); probes != "" {
			r.t.Errorf("probes went to %q", probes)
		}
	}, func(_ *clientv3.Config, o *Options) { o.HealthInterval = math.MaxInt64 })
}

func TestAMemberWithNoStreamToSpareIsNotBlamedWhileItsStreamsAreBusy(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.set("a", func(m *member) { m.server = r.startServer("a", grpc.MaxConcurrentStreams(1)) })
		r.load(get, time.Second)
		s, err := r.c.NewAttempt(nil, stream.Request{Method: compat.MethodWatch, Notify: func(error) {}}).Open(r.t.Context())
		for range 300 {
			if err != nil {
				r.t.Fatal(err)
			}
			time.Sleep(50 * ms)
			err = s.SendMsg(new(pb.WatchRequest))
		}
		if got := r.states("a"); !slices.Equal(got, []string{"healthy"}) {
			r.t.Errorf("it was reported as %v", got)
		}
	})
}

func TestReadsThatTheProgramGivesUpDelayAWriteByARoundTripAtMost(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.set("a", slow(ms))
		r.load(put, time.Second)
		r.set("a", slowCalls(10*ms))
		for range 20 {
			r.do(scan, 5*ms)
			synctest.Wait()
			if res := r.do(put, 5*time.Second); res.err != nil || res.took > 12*ms {
				r.t.Fatalf("a write of 11 ms took %v, and returned %v", res.took, res.err)
			}
		}
	})
}

func TestACallThatTheProgramCancelsSetsOffNoProbe(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", slowCalls(50*ms))
		ctx, cancel := context.WithCancel(r.t.Context())
		time.AfterFunc(20*ms, cancel)
		if probes := tally(r.during(func() { <-r.start(ctx, get, 0); aMinute() }), true); probes != "" {
			r.t.Errorf("probes went to %q", probes)
		}
	})
}
