// Package event carries news from inside a client to its log and its observer.
package event

import "github.com/etcdx/etcdx/internal/health"

// Kind says what happened.
type Kind int

// The kinds up to EventsDropped are public: the root package documents each, and
// declares the same values in the same order. The rest only go to the log.
const (
	MemberChanged Kind = iota
	CallRetried
	StreamMoved
	StreamResumed
	LeaseLost
	ClusterChanged
	EventsDropped

	// StreamInterrupted is the first failure of a stream that had worked. The
	// failures that follow it until StreamResumed are not reported.
	StreamInterrupted
)

var kindLabels = [...]string{
	"member_changed", "call_retried", "stream_moved", "stream_resumed", "lease_lost", "cluster_changed", "events_dropped",
}

func (k Kind) String() string {
	if k < 0 || int(k) >= len(kindLabels) {
		return "unknown"
	}
	return kindLabels[k]
}

// An Event is one piece of news. Fields that do not apply are zero.
type Event struct {
	Kind     Kind
	Endpoint string
	// State is the member's new state, and Was the one before.
	State, Was health.State
	Method     string
	// Leases were lost together. The log gets one line for all of them, and the
	// observer an event for each.
	Leases []int64
	Err    error
}

// PerLease returns an observer that gives f an event for each lease that was lost.
func PerLease(f func(Event)) func(Event) {
	return func(e Event) {
		leases := e.Leases
		if len(leases) == 0 {
			f(e)
		}
		for i := range leases {
			e.Leases = leases[i : i+1]
			f(e)
		}
	}
}
