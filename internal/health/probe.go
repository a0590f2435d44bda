package health

import "time"

// Question is what a probe asks.
type Question int

// The questions.
const (
	// NoQuestion means that no probe is due.
	NoQuestion Question = iota
	// AskStatus asks which cluster the member is in, and whether it leads or is a learner.
	AskStatus
	// ReadQuorum is a linearizable read, refused at once if there is no leader.
	ReadQuorum
	// AwaitLeader is a linearizable read that waits if there is no leader. It returns as soon as
	// a leader is elected, which spares polling for one.
	AwaitLeader
	// Echo is a gRPC health check, which needs neither quorum nor storage. If it is answered
	// while an earlier quorum read on the same connection is not, the link works and the delay
	// is in the cluster.
	Echo
)

// Outcome is what a probe found.
type Outcome int

// The outcomes.
const (
	// NoAnswer is a probe that timed out, at either end.
	NoAnswer Outcome = iota
	// Answered is the success of a request that takes no quorum.
	Answered
	// Quorum is the success of a quorum read.
	Quorum
	// NewLeader means that an election interrupted the read.
	NewLeader
	// Leaderless means that the member knows of no leader.
	Leaderless
	// NotVoter means that the member is a learner.
	NotVoter
	// Failed means that the member, or a proxy before it, is not serving.
	Failed
	// Unsupported means that probes cannot work here, as when a gateway forbids them.
	// It says nothing about the member.
	Unsupported
	// closing means that the connection takes no more probes.
	closing
)

func (o Outcome) refuses() bool {
	switch o {
	case Leaderless, NotVoter, Failed, closing:
		return true
	default:
		return false
	}
}

// A Result is the answer to a probe.
type Result struct {
	Outcome Outcome
	Err     error
	Header
	// Leads is set if the member's status names it as the leader.
	Leads bool
	// StatusMissing is set if the member was asked for its status, and did not give it for a
	// reason that may pass.
	StatusMissing bool
	// Sent is when the probe began, and Took how long its first request took.
	Sent time.Time
	Took time.Duration
}
