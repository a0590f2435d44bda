package transport

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var seeds = flag.Uint64("seeds", 20, "histories for TestNoHistoryOfFaultsLeavesTheClientStuck")

// disturb makes a random history of faults, elections and calls, and returns its steps.
func disturb(r *rig, random *rand.Rand) (steps []string) {
	changes := []struct {
		name   string
		change func(*member)
	}{
		{"freeze", freeze}, {"stick", stick}, {"depose", loseLeader}, {"heal", heal}, {"heal", heal},
		{"slow", slow(40 * time.Millisecond)}, {"very slow", slow(1500 * time.Millisecond)},
		{"half-open", func(m *member) { m.halfOpen = m.dials }},
		{"fail probes", refuseProbes(status.Error(codes.Unavailable, "from a gateway"))},
	}
	for range 12 {
		names, step := []string{"a", "b", "c", "ab", "abc"}[random.IntN(5)], "elect"
		switch i := random.IntN(len(changes) + 2); {
		case i < len(changes):
			r.set(names, changes[i].change)
			step = changes[i].name
		case i == len(changes):
			r.disconnect()
			step = "disconnect"
		default:
			r.elect(names)
		}
		for range random.IntN(4) {
			r.start(r.t.Context(), []op{get, put, scan}[random.IntN(3)], time.Duration(random.IntN(3))*time.Second)
		}
		pause := 10 * time.Millisecond << random.IntN(12)
		steps = append(steps, fmt.Sprint(step, " ", names, " ", pause))
		time.Sleep(pause)
	}
	return steps
}

func TestNoHistoryOfFaultsLeavesTheClientStuck(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			withRig(t, "abc", func(r *rig) {
				random := rand.New(rand.NewPCG(seed, 0))
				r.load(put, time.Second)
				ctx, cancel := context.WithCancel(r.t.Context())
				if seed%2 == 1 {
					r.watch(ctx, "a")
				}
				r.t.Log(disturb(r, random))
				keepCalling := func(d time.Duration) {
					for range d / (100 * time.Millisecond) {
						r.start(r.t.Context(), get, time.Second)
						time.Sleep(100 * time.Millisecond)
					}
				}
				restore := func(m *member) { heal(m); m.halfOpen = 0 }

				r.set("b", restore)
				keepCalling(10 * time.Second)
				r.load(get, 2*time.Second)
				r.load(put, 2*time.Second)

				r.set("abc", restore)
				keepCalling(15 * time.Second)
				r.elect("c")
				keepCalling(time.Second)
				r.expectLoad(get, time.Second, "abc")
				r.share("a", put, threeZones)
				r.expectLoad(put, time.Second, "abc")

				cancel()
				time.Sleep(5 * time.Second)
				if probes := tally(r.during(aMinute), true); probes != "" {
					r.t.Errorf("an idle client probed %q", probes)
				}
			})
		})
	}
}
