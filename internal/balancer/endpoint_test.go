package balancer

import (
	"errors"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

var errRefused = errors.New("connection refused")

func TestTheAddressesOfAnEndpointAreTriedInTurn(t *testing.T) {
	withRig(t, []string{"ab"}, func(r *rig) {
		r.fail("a", errRefused)
		if _, err := r.pick(Read); r.sub("b").connects != 1 || strings.Contains(err.Error(), "refused") {
			r.t.Errorf("after the first has failed, the second was dialed %d times, and a call got %v", r.sub("b").connects, err)
		}
		r.fail("b", errRefused)
		if _, err := r.pick(Read); r.sub("a").connects != 2 || !strings.Contains(err.Error(), "refused") {
			r.t.Errorf("after both have failed, the first was dialed %d times, and a call got %v", r.sub("a").connects, err)
		}
		r.fail("a", errRefused)
		r.connect("b")
		if addr, err := r.pick(Read); addr != "b" {
			r.t.Errorf("a call went to %q: %v", addr, err)
		}
	})
}

func TestCloseShutsDownEverySubConn(t *testing.T) {
	withRig(t, []string{"ab", "c"}, func(r *rig) {
		r.connect("c")
		r.b.Close()
		for _, addr := range []string{"a", "b", "c"} {
			if !r.sub(addr).shutDown {
				r.t.Errorf("%s is still open", addr)
			}
		}
	})
}

func TestAnEndpointThatHasLongBeenDownIsRedialedRarelyWhileAnotherServes(t *testing.T) {
	withRig(t, []string{"a", "b"}, func(r *rig) {
		expectDials := func(when string, want int) {
			r.t.Helper()
			if got := r.sub("b").connects; got != want {
				r.t.Errorf("%s, it has been dialed %d times, want %d", when, got, want)
			}
		}
		r.connect("a")
		r.fail("b", errRefused)
		expectDials("after a first failure", 2)
		time.Sleep(longDown)
		r.fail("b", errRefused)
		expectDials("after a late one", 2)
		time.Sleep(slowRedial)
		expectDials("after the pause", 3)
		r.fail("b", errRefused)
		r.tell("a", connectivity.Idle, nil)
		expectDials("with no member left", 4)
	})
}

// The connection may have been the leader's, and a write to a follower would then be lost.
func TestALostConnectionHasTheOtherMembersCheckedWhileCallsAreMade(t *testing.T) {
	for calling, want := range map[bool]int{true: 2, false: 0} {
		withRig(t, []string{"a", "b", "c"}, func(r *rig) {
			r.connect("a", "b", "c")
			if calling {
				_, err := r.pick(Write)
				etcdtest.Check(r.t, err)
			}
			r.takeProbes()
			r.tell("a", connectivity.Idle, nil)
			if probes := r.takeProbes(); len(probes) != want {
				r.t.Errorf("with calling %t, probes went to %q", calling, probes)
			}
		})
	}
}
