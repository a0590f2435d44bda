package diagnose

import "time"

// A Report is the result of Run. The root package documents its parts.
type Report struct {
	Healthy   bool
	Endpoints []EndpointReport
	Warnings  []Warning
}

// An EndpointReport is what was found at one endpoint.
type EndpointReport struct {
	Endpoint string
	Healthy  bool
	Stages   []Stage

	MemberID, ClusterID string
	Version             string
	RoundTrip           time.Duration
	Alarms              []string
	CertNames           []string
	CertExpiry          time.Time
}

// A Stage is one step on the way to a working client.
type Stage struct {
	Name        string
	Result      StageResult
	Cause, Hint string
}

// StageResult is the outcome of a Stage.
type StageResult string

// The outcomes.
const (
	StagePassed     StageResult = "passed"
	StageFailed     StageResult = "failed"
	StageNotChecked StageResult = "not_checked"
)

// A Warning is about something that works now, but needs attention.
type Warning struct {
	Endpoint, Cause, Hint string
}
