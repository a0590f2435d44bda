package balancer

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/health"
)

// idle takes no advice.
type idle struct{ moves chan time.Time }

func (idle) Copy(*Conn)                 {}
func (idle) Abandon()                   {}
func (idle) ClusterChosen()             {}
func (s idle) Move(time.Duration, bool) { s.moves <- time.Now() }

// send starts a call that is never answered.
func (r *rig) send(route Route) *Call {
	call, timer := NewCall(r.t.Context()), new(Timer)
	call.Steer(route, time.Now())
	if route.Stream == nil {
		timer.Start(call, idle{})
		r.t.Cleanup(timer.Stop)
	}
	_, err := r.latestPicker().Pick(gbalancer.PickInfo{Ctx: call})
	etcdtest.Check(r.t, err)
	return call
}

func (r *rig) conn(i int) (c *Conn) {
	r.b.withLock(func() { c = r.b.endpoints[i].main.conn })
	return c
}

func TestALateWriteHasAllMembersCheckedAndALateReadOnlyItsOwn(t *testing.T) {
	for kind, want := range map[Kind]int{Write: 3, Read: 1} {
		withRig(t, []string{"a", "b", "c"}, func(r *rig) {
			r.connect("a", "b", "c")
			r.takeProbes()
			r.send(Route{Kind: kind})
			time.Sleep(150 * ms)
			if probes := r.takeProbes(); len(probes) != want {
				r.t.Errorf("for the kind %d, probes went to %q", kind, probes)
			}
		})
	}
}

func TestASlowFirstProbeDoesNotPutOffTheCheckOfAYoungClientsWrites(t *testing.T) {
	withRig(t, []string{"a"}, func(r *rig) {
		r.locked(func() { r.probeTook = time.Second })
		r.connect("a")
		call := r.send(Route{Kind: Write})
		time.Sleep(ms)
		call.Answered(health.Header{}, true)
		call.timer.Load().Stop()
		r.takeProbes()
		r.send(Route{Kind: Write})
		time.Sleep(150 * ms)
		if r.takeProbes() == "" {
			r.t.Error("the second write is not late yet")
		}
	})
}

func TestAReviewThatComesLateBlamesNoMemberForItsSilence(t *testing.T) {
	for late, want := range map[time.Duration]health.State{0: health.Silent, time.Second: health.Doubted} {
		withRig(t, []string{"a"}, func(r *rig) {
			r.connect("a")
			r.locked(func() { r.frozen = "a" })
			r.send(Route{Kind: Read}).Doubt()
			synctest.Wait()
			c := r.conn(0)
			r.b.mu.Lock()
			defer r.b.mu.Unlock()
			now := time.Now().Add(2 * time.Second)
			r.b.review(now.Add(-late), now)
			if got := c.rating().State; got != want {
				r.t.Errorf("a review that is %v late gives the state %d", late, got)
			}
		})
	}
}

func TestTheWaitForAnElectionDoesNotRaiseTheUsualTime(t *testing.T) {
	for term, raised := range map[uint64]bool{1: true, 2: false} {
		withRig(t, []string{"a"}, func(r *rig) {
			r.connect("a")
			call := r.send(Route{Kind: Read})
			time.Sleep(time.Second)
			call.Answered(health.Header{Cluster: 1, Term: term}, true)
			if usual := r.b.pool.usual[Read].at(time.Now()); usual > 0 != raised {
				r.t.Errorf("after an answer in term %d it is %v", term, usual)
			}
		})
	}
}

func TestAStreamThatStaysOnABadMemberIsToldAgainLessAndLessOften(t *testing.T) {
	withRig(t, []string{"a", "b"}, func(r *rig) {
		r.connect("a", "b")
		s := idle{moves: make(chan time.Time, 100)}
		r.send(Route{Kind: Watch, Stream: s, Avoid: r.conn(1)})
		r.locked(func() { r.frozen = "a" })
		first, second := <-s.moves, <-s.moves
		time.Sleep(time.Minute)
		if gap := second.Sub(first); gap > 3*time.Second || len(s.moves) > 6 {
			r.t.Errorf("it was told again after %v, and %d times in the next minute", gap, len(s.moves))
		}
	})
}

func TestAnIdleClientAsksLaterWhetherASilentMemberIsThere(t *testing.T) {
	withRig(t, []string{"a"}, func(r *rig) {
		r.connect("a")
		r.send(Route{Kind: Watch, Stream: idle{}})
		time.Sleep(10 * time.Second)
		r.locked(func() { r.frozen, r.probes = "a", "" })
		etcdtest.Until(r.t, "the member is probed", func() bool { return r.takeProbes() != "" })
		time.Sleep(idleEchoAfter / 2)
		if probes := r.takeProbes(); probes != "" {
			r.t.Errorf("a short pause has cost the requests %q", probes)
		}
	})
}

func TestAProbeThatHangsOnAGatewayIsSoonRepeated(t *testing.T) {
	withRig(t, []string{"a"}, func(r *rig) {
		r.connect("a")
		call := r.send(Route{Kind: Read})
		call.Heard(health.Header{Cluster: 1, Member: 1, Term: 1})
		call.Heard(health.Header{Cluster: 1, Member: 2, Term: 1})
		r.locked(func() { r.frozen, r.probes = "a", "" })
		call.Doubt()
		time.Sleep(300 * ms)
		if probes := r.takeProbes(); strings.Count(probes, "a") != 2 {
			r.t.Errorf("the requests were %q", probes)
		}
	})
}

func TestACallThatTurnsOutToBeLongKeepsARemovedEndpointWatched(t *testing.T) {
	withRig(t, []string{"a"}, func(r *rig) {
		r.connect("a")
		r.send(Route{Kind: Read})
		etcdtest.Check(r.t, r.b.UpdateClientConnState(gbalancer.ClientConnState{}))
		time.Sleep(time.Minute)
		if r.sub("a").shutDown {
			r.t.Error("its connection takes no more probes")
		}
	})
}

func TestTheNextBalancerRemembersTheCluster(t *testing.T) {
	withRig(t, []string{"a"}, func(r *rig) {
		r.connect("a")
		r.b.Close()
		r.build(r.b.pool, []string{"a"})
		defer r.b.Close()
		synctest.Wait()
		r.b.mu.Lock()
		defer r.b.mu.Unlock()
		if chosen, shown := r.b.vote.Cluster(), r.b.endpoints[0].cluster; chosen != 1 || shown != 1 {
			r.t.Errorf("before it has connected, the client is in cluster %d, and its endpoint in %d", chosen, shown)
		}
	})
}

func TestWhereACallGoesWhenNoMemberIsHealthy(t *testing.T) {
	for name, tc := range map[string]struct {
		states []health.State
		route  Route
		avoid  bool
		want   int
	}{
		"a learner serves a serializable read": {[]health.State{health.Silent, health.Learner}, Route{Kind: Read, Serializable: true}, false, 1},
		"but no other":                         {[]health.State{health.Silent, health.Learner}, Route{Kind: Read}, false, 0},
		"a member that answers is an escape":   {[]health.State{health.Sound, health.Stuck}, Route{Kind: Read}, true, 1},
		"a silent one is not":                  {[]health.State{health.Sound, health.Silent}, Route{Kind: Read}, true, 0},
	} {
		p := &picker{b: new(balancer)}
		var choices []choice
		for _, state := range tc.states {
			choices = append(choices, choice{new(Conn), health.Rating{State: state}})
		}
		p.setChoices(choices)
		if tc.avoid {
			tc.route.Avoid = choices[0].Conn
		}
		k := pick{picker: p, call: NewCall(t.Context())}
		k.call.Steer(tc.route, time.Now())
		if got := slices.Index(choices, k.route()); got != tc.want {
			t.Errorf("%s: it went to member %d", name, got)
		}
	}
}

// A review looks at every late call, and in an overload thousands miss their deadlines.
func TestOnlyTheFirstMissedDeadlineWakesTheReviewer(t *testing.T) {
	b := &balancer{wake: make(chan struct{}, 10)} // with no reviewer, to count the requests for one
	conn, call := &Conn{balancer: b, member: health.NewMember(time.Now(), ms)}, NewCall(t.Context())
	call.picked(conn, time.Now().Add(-time.Second))
	for range cap(b.wake) {
		call.failedOn(conn, status.FromContextError(context.DeadlineExceeded).Err())
	}
	if len(b.wake) != 1 {
		t.Errorf("it was woken %d times", len(b.wake))
	}
}
