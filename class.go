package etcdx

// Class is a kind of failure, for use in a switch or as a metric label. Later
// releases may add classes, so give such a switch a default case.
type Class int

// The classes. [IsTransient] and [MaybeApplied] answer for the error itself,
// which is more precise than its class.
const (
	// ClassUnknown is any error that fits no other class. No error that
	// rpctypes defines is unknown.
	ClassUnknown Class = iota
	// ClassOK is the class of nil.
	ClassOK
	// ClassLeaderChange means that the cluster has no leader, or changed
	// leader during the request.
	ClassLeaderChange
	// ClassUnavailable means that no member could be reached, or that the one
	// reached did not finish the request.
	ClassUnavailable
	// ClassTLS means that a certificate was refused by either side, or that
	// only one side speaks TLS.
	ClassTLS
	// ClassOverloaded means that the server is shedding load.
	ClassOverloaded
	// ClassNotReady means that the cluster cannot make this change yet.
	ClassNotReady
	// ClassStaleToken means that the login has to be repeated.
	ClassStaleToken
	// ClassDenied means that the login failed or the user lacks permission.
	ClassDenied
	// ClassCompacted means that the revision is no longer stored.
	ClassCompacted
	// ClassFutureRevision means that the revision does not exist yet.
	ClassFutureRevision
	// ClassLeaseNotFound means that the lease expired, was revoked or never
	// existed.
	ClassLeaseNotFound
	// ClassAlreadyExists means that the member, user, role or lease exists.
	ClassAlreadyExists
	// ClassNotFound means that the member, user, role or key does not exist.
	ClassNotFound
	// ClassInvalid means that the request or configuration is wrong as it is.
	ClassInvalid
	// ClassNoSpace means that the database has outgrown its quota.
	ClassNoSpace
	// ClassCorrupt means that the cluster has raised its corruption alarm.
	ClassCorrupt
	// ClassDeadlineExceeded means that the context's deadline passed.
	ClassDeadlineExceeded
	// ClassCanceled means that the context was canceled.
	ClassCanceled
	// ClassClosed means that the client was closed.
	ClassClosed
)

var classLabels = [...]string{
	ClassUnknown:          "unknown",
	ClassOK:               "ok",
	ClassLeaderChange:     "leader_change",
	ClassUnavailable:      "unavailable",
	ClassTLS:              "tls",
	ClassOverloaded:       "overloaded",
	ClassNotReady:         "not_ready",
	ClassStaleToken:       "stale_token",
	ClassDenied:           "denied",
	ClassCompacted:        "compacted",
	ClassFutureRevision:   "future_revision",
	ClassLeaseNotFound:    "lease_not_found",
	ClassAlreadyExists:    "already_exists",
	ClassNotFound:         "not_found",
	ClassInvalid:          "invalid",
	ClassNoSpace:          "no_space",
	ClassCorrupt:          "corrupt",
	ClassDeadlineExceeded: "deadline_exceeded",
	ClassCanceled:         "canceled",
	ClassClosed:           "closed",
}

// String returns the class's label, such as "leader_change". Labels never
// change.
func (c Class) String() string {
	if c < 0 || int(c) >= len(classLabels) {
		c = ClassUnknown
	}
	return classLabels[c]
}

func (c Class) transient() bool {
	switch c {
	case ClassLeaderChange, ClassUnavailable, ClassOverloaded, ClassNotReady, ClassStaleToken:
		return true
	default:
		return false
	}
}

// weight orders the classes by how much they explain, for an error with
// several parts: why a call could not finish says more than that time ran out.
func (c Class) weight() int {
	switch c {
	case ClassOK:
		return 0
	case ClassUnknown:
		return 1
	case ClassDeadlineExceeded, ClassCanceled:
		return 2
	default:
		return 3
	}
}
