package etcdx

import "github.com/etcdx/etcdx/internal/errclass"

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
	// ClassClusterChanged is the class of [ErrClusterChanged].
	ClassClusterChanged
)

// String returns the class's label, such as "leader_change". Labels never
// change.
func (c Class) String() string { return errclass.Class(c).String() }

// Classify returns the class of err, which may come from any etcd client.
//
// Every form of an error gets the same answer: rpctypes' ErrGRPC and Err
// values, the errors of this package, and any of those wrapped or flattened to
// text. A deadline that passed with no connection takes the class of its
// cause. Joined errors take the class of the first part that is neither unknown
// nor a context's error, if there is one. Classify(nil) is [ClassOK].
func Classify(err error) Class {
	return Class(errclass.Of(err))
}

// ErrClusterChanged ends a watch or a lease whose cluster has been replaced by
// another, and a watch whose history has been rolled back, as by a restore from
// backup. The revisions and leases that the program holds no longer mean what
// they did, so it must list again. Match it with errors.Is.
var ErrClusterChanged = errclass.ErrClusterChanged
