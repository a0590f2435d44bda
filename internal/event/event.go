// Package event names what can happen in a client, and has the queue in which
// events wait for the log or the observer.
package event

// Kind says what happened.
type Kind int

// The root package publishes and documents the kinds up to EventsDropped. The rest
// only go to the log.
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
