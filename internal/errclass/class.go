// Package errclass holds the one table of errors that etcdx knows, and all that
// is concluded from an error: its class, its status, and whether a write that
// failed with it may have been applied.
package errclass

// Class is a kind of failure. The root package publishes and documents each,
// so a new one goes last.
type Class int

// The classes.
const (
	Unknown Class = iota
	OK
	LeaderChange
	Unavailable
	TLS
	Overloaded
	NotReady
	StaleToken
	Denied
	Compacted
	FutureRevision
	LeaseNotFound
	AlreadyExists
	NotFound
	Invalid
	NoSpace
	Corrupt
	DeadlineExceeded
	Canceled
	Closed
	ClusterChanged
)

var classLabels = [...]string{
	Unknown:          "unknown",
	OK:               "ok",
	LeaderChange:     "leader_change",
	Unavailable:      "unavailable",
	TLS:              "tls",
	Overloaded:       "overloaded",
	NotReady:         "not_ready",
	StaleToken:       "stale_token",
	Denied:           "denied",
	Compacted:        "compacted",
	FutureRevision:   "future_revision",
	LeaseNotFound:    "lease_not_found",
	AlreadyExists:    "already_exists",
	NotFound:         "not_found",
	Invalid:          "invalid",
	NoSpace:          "no_space",
	Corrupt:          "corrupt",
	DeadlineExceeded: "deadline_exceeded",
	Canceled:         "canceled",
	Closed:           "closed",
	ClusterChanged:   "cluster_changed",
}

// String returns the class's label.
func (c Class) String() string {
	if c < 0 || int(c) >= len(classLabels) {
		c = Unknown
	}
	return classLabels[c]
}

// Transient reports whether the condition may pass by itself.
func (c Class) Transient() bool {
	switch c {
	case LeaderChange, Unavailable, Overloaded, NotReady, StaleToken:
		return true
	default:
		return false
	}
}

// weight orders the classes by how much they explain. An error with several parts gets the
// class of the heaviest, so a cause such as "no leader" outweighs "deadline exceeded".
func (c Class) weight() int {
	switch c {
	case OK:
		return 0
	case Unknown:
		return 1
	case DeadlineExceeded, Canceled:
		return 2
	default:
		return 3
	}
}
