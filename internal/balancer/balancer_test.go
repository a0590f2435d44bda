package balancer

import (
	"testing"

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
