package pool

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/resolver"
)

// A rig is a balancer over members named a, b and c, with gRPC and the network
// played on synctest's clock.
type rig struct {
	balancer.ClientConn
	t    *testing.T
	pool *Pool

	mu      sync.Mutex
	picker  balancer.Picker
	answers map[string]answer
	probes  map[string]int
	conns   []*fakeConn
	reports []string
}

// answer is how a member answers the probes that are sent from now on.
type answer struct {
	condition Condition
	after     time.Duration
	thaw      chan struct{} // if set, it answers when this is closed
}

type fakeConn struct {
	balancer.SubConn
	r        *rig
	addr     string
	listener func(balancer.SubConnState)
	dark     bool
	shutDown bool
}

func (c *fakeConn) Connect() {
	go c.listener(balancer.SubConnState{ConnectivityState: connectivity.Ready})
}

func (c *fakeConn) Shutdown() { c.r.locked(func() { c.shutDown = true }) }

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *rig) NewSubConn(addrs []resolver.Address, opts balancer.NewSubConnOptions) (balancer.SubConn, error) {
	c := &fakeConn{r: r, addr: addrs[0].Addr, listener: opts.StateListener}
	r.locked(func() { r.conns = append(r.conns, c) })
	return c, nil
}

func (r *rig) UpdateState(s balancer.State) { r.locked(func() { r.picker = s.Picker }) }

func withRig(t *testing.T, interval time.Duration, addrs string, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, answers: make(map[string]answer), probes: make(map[string]int)}
		r.pool = New(Config{Interval: interval, Probe: r.probe, Changed: func(addr string, now Condition, _ error) {
			r.locked(func() { r.reports = append(r.reports, fmt.Sprint(addr, " is ", now)) })
		}})
		defer r.pool.Release()
		b := builder{}.Build(r, balancer.BuildOptions{})
		defer b.Close()
		var state resolver.State
		for _, addr := range addrs {
			r.set(string(addr), answer{condition: Healthy})
			state.Endpoints = append(state.Endpoints, resolver.Endpoint{Addresses: []resolver.Address{{Addr: string(addr)}}})
		}
		if err := b.UpdateClientConnState(balancer.ClientConnState{ResolverState: state, BalancerConfig: policyConfig{Pool: r.pool.id}}); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		test(r)
	})
}

func (r *rig) set(addr string, a answer) { r.locked(func() { r.answers[addr] = a }) }

func (r *rig) freeze(addr string) (thaw func()) {
	ch := make(chan struct{})
	r.set(addr, answer{condition: Healthy, thaw: ch})
	return func() { close(ch) }
}

func (r *rig) probe(ctx context.Context) Condition {
	conn := r.pick(ctx)
	var a answer
	r.locked(func() {
		r.probes[conn.addr]++
		if a = r.answers[conn.addr]; conn.dark {
			a.thaw = make(chan struct{})
		}
	})
	answered := time.After(a.after)
	if a.thaw != nil {
		answered = nil
	}
	select {
	case <-answered:
	case <-a.thaw:
	case <-ctx.Done():
		return Silent
	}
	return a.condition
}

func (r *rig) pick(ctx context.Context) *fakeConn {
	var picker balancer.Picker
	r.locked(func() { picker = r.picker })
	result, err := picker.Pick(balancer.PickInfo{Ctx: ctx})
	if err != nil {
		r.t.Error(err)
	}
	return result.SubConn.(*fakeConn)
}

// call makes ten calls a second for d, and returns the members that got them.
func (r *rig) call(d time.Duration, tookLeader bool) string {
	used := make(map[string]bool)
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		call := NewCall(r.t.Context(), Route{})
		r.pool.Vet(call, nil)
		synctest.Wait()
		used[r.pick(call).addr] = true
		if tookLeader {
			call.Answered(true)
		}
	}
	return fmt.Sprint(slices.Sorted(maps.Keys(used)))
}

func (r *rig) expectCalls(d time.Duration, want string) {
	r.t.Helper()
	if got := r.call(d, false); got != want {
		r.t.Errorf("calls went to %s, want %s", got, want)
	}
}

// stream opens a stream on the first member.
func (r *rig) stream(needsLeader bool) context.Context {
	call := NewCall(r.t.Context(), Route{Only: r.pool.current.Load().list[0], NeedsLeader: needsLeader})
	ctx, _ := r.pool.Tether(call, call)
	r.pick(ctx)
	synctest.Wait()
	return ctx
}

// probesIn counts the probes that are sent while f runs.
func (r *rig) probesIn(f func()) (n map[string]int) {
	synctest.Wait()
	r.locked(func() { clear(r.probes) })
	f()
	synctest.Wait()
	r.locked(func() { n = maps.Clone(r.probes) })
	return n
}

func (r *rig) expectEnd(stream context.Context, within time.Duration, want error) {
	r.t.Helper()
	select {
	case <-stream.Done():
	case <-time.After(within):
	}
	if got := context.Cause(stream); !errors.Is(got, want) {
		r.t.Errorf("after %v at most, the stream's end is %v, want %v", within, got, want)
	}
}

func aMinute() { time.Sleep(time.Minute) }

func TestProbesCostLittle(t *testing.T) {
	withRig(t, time.Second, "abc", func(r *rig) {
		if n := r.probesIn(aMinute); len(n) != 0 {
			r.t.Errorf("an idle client sent %v", n)
		}
		if n := r.probesIn(func() { r.call(time.Minute, true) }); n["a"]+n["b"]+n["c"] > 3 {
			r.t.Errorf("a client whose calls prove its members sent %v", n)
		}
		r.set("c", answer{condition: Learner})
		if n := r.probesIn(func() { r.call(time.Minute, false) }); n["a"] < 55 || n["a"] > 61 || n["c"] > 5 {
			r.t.Errorf("a client whose calls prove nothing sent %v, with c a learner", n)
		}
		time.Sleep(time.Second)
		if n := r.probesIn(aMinute); len(n) != 0 {
			r.t.Errorf("a client that is idle again sent %v", n)
		}
		r.stream(false)
		if n := r.probesIn(aMinute); len(n) != 1 || n["a"] < 55 || n["a"] > 60 {
			r.t.Errorf("a client with one stream sent %v", n)
		}
	})
}

func TestAnIntervalOfZeroTurnsHealthOff(t *testing.T) {
	withRig(t, 0, "abc", func(r *rig) {
		r.freeze("a")
		if n := r.probesIn(func() {
			stream := r.stream(true)
			r.expectCalls(time.Minute, "[a b c]")
			r.expectEnd(stream, time.Minute, nil)
		}); len(n) != 0 {
			r.t.Errorf("got the probes %v", n)
		}
	})
}

func TestCallsAndStreamsLeaveABadMember(t *testing.T) {
	for _, condition := range []Condition{Silent, Leaderless, Learner, NotServing} {
		withRig(t, time.Second, "abc", func(r *rig) {
			stream := r.stream(false)
			r.expectCalls(5*time.Second, "[a b c]")
			thaw := func() {}
			if condition == Silent {
				thaw = r.freeze("a")
			} else {
				r.set("a", answer{condition: condition})
			}
			r.expectEnd(stream, 2200*time.Millisecond, ErrMoved)
			r.expectCalls(10*time.Second, "[b c]")

			thaw()
			r.set("a", answer{condition: Healthy})
			r.call(20*time.Second, false)
			r.expectCalls(time.Second, "[a b c]")
			r.locked(func() {
				if want := []string{"a is " + condition.String(), "a is healthy"}; !slices.Equal(r.reports, want) {
					r.t.Errorf("got the reports %q, want %q", r.reports, want)
				}
			})
		})
	}
}

func TestTheFirstCallAfterAPauseAvoidsAMemberThatFrozeMeanwhile(t *testing.T) {
	withRig(t, time.Second, "abc", func(r *rig) {
		r.expectCalls(time.Second, "[a b c]")
		r.freeze("b")
		aMinute()
		r.expectCalls(time.Second, "[a c]")
	})
}

func TestAMemberThatComesAndGoesStaysOut(t *testing.T) {
	withRig(t, time.Second, "abc", func(r *rig) {
		r.set("a", answer{condition: Leaderless})
		for range 10 {
			r.expectCalls(2*time.Second, "[b c]")
			r.set("a", answer{condition: Healthy})
			r.expectCalls(1500*time.Millisecond, "[b c]")
			r.set("a", answer{condition: Leaderless})
		}
	})
}

func TestIfNoMemberLooksHealthyAllAreUsedAndNothingMoves(t *testing.T) {
	withRig(t, time.Second, "abc", func(r *rig) {
		r.freeze("a")
		r.set("b", answer{condition: Leaderless})
		r.set("c", answer{condition: NotServing})
		lenient, strict := r.stream(false), r.stream(true)
		r.expectEnd(strict, 3*time.Second, nil)
		r.expectEnd(strict, time.Second, ErrLeaderless)
		r.expectCalls(10*time.Second, "[a b c]")
		r.expectEnd(lenient, time.Minute, nil)
	})
}

func TestAnElectionMovesNothing(t *testing.T) {
	for lasting := 100 * time.Millisecond; lasting < 2500*time.Millisecond; lasting += 100 * time.Millisecond {
		withRig(t, time.Second, "abc", func(r *rig) {
			stream := r.stream(true)
			for _, c := range []Condition{Leaderless, Healthy} {
				for i, addr := range []string{"a", "b", "c"} {
					r.set(addr, answer{condition: c, after: time.Duration(3-i) * 10 * time.Millisecond})
				}
				r.call(lasting, false)
			}
			r.expectEnd(stream, time.Minute, nil)
		})
	}
}

func TestSlownessIsNoFault(t *testing.T) {
	t.Run("of one link", func(t *testing.T) {
		withRig(t, time.Second, "abc", func(r *rig) {
			stream := r.stream(false)
			r.set("a", answer{condition: Healthy, after: 800 * time.Millisecond})
			r.expectEnd(stream, time.Minute, nil)
		})
	})
	t.Run("of all members", func(t *testing.T) {
		withRig(t, time.Second, "abc", func(r *rig) {
			stream := r.stream(false)
			for _, addr := range []string{"a", "b", "c"} {
				r.set(addr, answer{condition: Healthy, after: 3 * time.Second})
			}
			r.expectEnd(stream, time.Minute, nil)
		})
	})
	t.Run("of a member that is busy sending", func(t *testing.T) {
		withRig(t, time.Second, "abc", func(r *rig) {
			stream := r.stream(false)
			r.freeze("a")
			for range 100 {
				time.Sleep(500 * time.Millisecond)
				CallOf(stream).Answered(false)
			}
			r.expectEnd(stream, 0, nil)
		})
	})
	t.Run("of this process", func(t *testing.T) {
		withRig(t, time.Second, "abc", func(r *rig) {
			r.freeze("a")
			r.stream(false)
			// The process wakes 10 s on, before it has read the answer.
			b := r.pool.current.Load()
			late := round{members: b, now: time.Now().Add(10 * time.Second), tethers: r.pool.tethersByMember()}
			late.run(true)
			r.locked(func() {
				if len(r.reports) > 0 {
					r.t.Errorf("got the reports %q", r.reports)
				}
			})
		})
	})
}

func TestAStreamThatSilencesEveryMemberIsLeftToFinish(t *testing.T) {
	withRig(t, time.Second, "abc", func(r *rig) {
		// Wherever it goes, a message that takes 20 s holds up the probes.
		for range 10 {
			call := NewCall(r.t.Context(), Route{})
			r.pool.Vet(call, nil)
			stream, _ := r.pool.Tether(call, call)
			addr := r.pick(stream).addr
			thaw := r.freeze(addr)
			select {
			case <-stream.Done():
			case <-time.After(20 * time.Second):
				return
			}
			thaw()
			r.set(addr, answer{condition: Healthy})
			synctest.Wait()
		}
		r.t.Error("the message was started over 10 times")
	})
}

func TestADarkConnectionIsReplacedOnlyByOneThatAnswers(t *testing.T) {
	withRig(t, time.Second, "a", func(r *rig) {
		stream := r.stream(false)
		thaw := r.freeze("a")
		r.expectEnd(stream, 20*time.Second, nil)
		thaw()
		r.set("a", answer{condition: Healthy})
		r.expectEnd(stream, 20*time.Second, nil)
		r.locked(func() {
			if len(r.conns) != 2 || r.conns[0].shutDown || !r.conns[1].shutDown {
				r.t.Error("a member that was only frozen did not keep just its first connection")
			}
			r.conns[0].dark = true
		})

		r.expectEnd(stream, 15*time.Second, ErrMoved)
		synctest.Wait()
		conn := r.pick(r.t.Context())
		r.locked(func() {
			if conn.dark || !r.conns[0].shutDown {
				r.t.Error("the dark connection is still in use")
			}
		})
	})
}

func TestPickingAllocatesNothing(t *testing.T) {
	withRig(t, time.Second, "abc", func(r *rig) {
		r.call(time.Second, true)
		info := balancer.PickInfo{Ctx: NewCall(r.t.Context(), Route{})}
		picker := r.pool.current.Load().picker.Load()
		if n := testing.AllocsPerRun(100, func() { _, _ = picker.Pick(info) }); n != 0 {
			r.t.Errorf("a pick takes %v allocations", n)
		}
	})
}
