package balancer

import (
	"testing"
	"time"

	gbalancer "google.golang.org/grpc/balancer"

	"github.com/etcdx/etcdx/internal/health"
)

// A waiter can find the balancer in its Pool just before gRPC closes it.
func TestAClosedBalancerLeavesNobodyWaiting(t *testing.T) {
	b := builder{}.Build(nil, gbalancer.BuildOptions{}).(*balancer)
	_, before := b.describe()
	b.Close()
	select {
	case <-before:
	default:
		t.Error("one who was waiting was not woken")
	}
	if _, after := b.describe(); after != nil {
		t.Error("one who came late got a channel that nothing will close")
	}
}

func TestPickingAllocatesNothing(t *testing.T) {
	b := &balancer{interval: time.Hour, pool: new(Pool)}
	p := &picker{b: b, endpoints: 3}
	var choices []choice
	for i := range p.endpoints {
		c := &Conn{balancer: b, meter: new(meter)}
		c.proved.store(time.Now())
		choices = append(choices, choice{c, health.Rating{Leads: i == 0}})
	}
	p.setChoices(choices)
	for kind := range kinds {
		call, timer := NewCall(t.Context()), new(Timer)
		call.Steer(Route{Kind: kind}, time.Now())
		n := testing.AllocsPerRun(100, func() {
			timer.Start(call, nil)
			_, _ = p.Pick(gbalancer.PickInfo{Ctx: call})
			timer.Stop()
		})
		if n != 0 || call.Conn() == nil {
			t.Errorf("a pick for the kind %d takes %v allocations, and gives %v", kind, n, call.Conn())
		}
	}
}

func TestACallMadeWithAnothersContextInheritsNoRoute(t *testing.T) {
	ctx, probe := Claim(NewInternalCall(t.Context()))
	probe.Steer(Route{Only: new(Conn), Anonymous: true, RequireLeader: true}, time.Now())
	if _, nested := Claim(ctx); nested.route != (Route{}) || nested.Internal {
		t.Errorf("the nested call has %+v, and is internal: %t", nested.route, nested.Internal)
	}
}
