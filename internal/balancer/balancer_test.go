package balancer

import (
	"testing"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
)

// A waiter can find the balancer in its Pool just before gRPC closes it.
func TestAClosedBalancerLeavesNobodyWaiting(t *testing.T) {
	b := builder{}.Build(nil, gbalancer.BuildOptions{}).(*group)
	_, before := b.endpoints()
	b.Close()
	select {
	case <-before:
	default:
		t.Error("one who was waiting was not woken")
	}
	if _, after := b.endpoints(); after != nil {
		t.Error("one who came late got a channel that nothing will close")
	}
}

func TestPickingAllocatesNothing(t *testing.T) {
	p := &picker{g: &group{interval: time.Hour}, endpoints: 3}
	for range p.endpoints {
		c := new(Conn)
		c.proved.store(time.Now())
		p.own = append(p.own, choice{Conn: c})
	}
	for _, kind := range []Kind{Read, Write, NewStream} {
		call := NewCall(t.Context())
		call.Steer(Route{Kind: kind})
		if n := testing.AllocsPerRun(100, func() { _, _ = p.Pick(gbalancer.PickInfo{Ctx: call}) }); n != 0 || call.Conn() == nil {
			t.Errorf("a pick for the kind %d takes %v allocations, and gives %v", kind, n, call.Conn())
		}
	}
}

func TestACallMadeWithAnothersContextInheritsNoRoute(t *testing.T) {
	ctx, probe := Claim(NewInternalCall(t.Context()))
	probe.Steer(Route{Only: new(Conn), Anonymous: true, RequireLeader: true})
	if _, nested := Claim(ctx); nested.route != (Route{}) || nested.Internal {
		t.Errorf("the nested call has %+v, and is internal: %t", nested.route, nested.Internal)
	}
}
