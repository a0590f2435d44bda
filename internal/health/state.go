package health

// State is what a client reports of a member. The root package documents each,
// and declares the same values in the same order.
type State int

// The states.
const (
	Unknown State = iota
	Healthy
	Unreachable
	Unresponsive
	NoLeader
	Learner
	OtherCluster
)

var stateLabels = [...]string{"unknown", "healthy", "unreachable", "unresponsive", "no_leader", "learner", "other_cluster"}

func (s State) String() string {
	if s < 0 || int(s) >= len(stateLabels) {
		s = Unknown
	}
	return stateLabels[s]
}
