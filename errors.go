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
	ClassUnknown Class = Class(errclass.Unknown)
	// ClassOK is the class of nil.
	ClassOK Class = Class(errclass.OK)
	// ClassLeaderChange means that the cluster has no leader, or changed
	// leader during the request.
	ClassLeaderChange Class = Class(errclass.LeaderChange)
	// ClassUnavailable means that no member could be reached, or that the one
	// reached did not finish the request.
	ClassUnavailable Class = Class(errclass.Unavailable)
	// ClassTLS means that a certificate was refused by either side, or that
	// only one side speaks TLS.
	ClassTLS Class = Class(errclass.TLS)
	// ClassOverloaded means that the server is shedding load.
	ClassOverloaded Class = Class(errclass.Overloaded)
	// ClassNotReady means that the cluster cannot make this change yet.
	ClassNotReady Class = Class(errclass.NotReady)
	// ClassStaleToken means that the login has to be repeated.
	ClassStaleToken Class = Class(errclass.StaleToken)
	// ClassDenied means that the login failed or the user lacks permission.
	ClassDenied Class = Class(errclass.Denied)
	// ClassCompacted means that the revision is no longer stored.
	ClassCompacted Class = Class(errclass.Compacted)
	// ClassFutureRevision means that the revision does not exist yet.
	ClassFutureRevision Class = Class(errclass.FutureRevision)
	// ClassLeaseNotFound means that the lease expired, was revoked or never
	// existed.
	ClassLeaseNotFound Class = Class(errclass.LeaseNotFound)
	// ClassAlreadyExists means that the member, user, role or lease exists.
	ClassAlreadyExists Class = Class(errclass.AlreadyExists)
	// ClassNotFound means that the member, user, role or key does not exist.
	ClassNotFound Class = Class(errclass.NotFound)
	// ClassInvalid means that the request or configuration is wrong as it is.
	ClassInvalid Class = Class(errclass.Invalid)
	// ClassNoSpace means that the database has outgrown its quota.
	ClassNoSpace Class = Class(errclass.NoSpace)
	// ClassCorrupt means that the cluster has raised its corruption alarm.
	ClassCorrupt Class = Class(errclass.Corrupt)
	// ClassDeadlineExceeded means that the context's deadline passed.
	ClassDeadlineExceeded Class = Class(errclass.DeadlineExceeded)
	// ClassCanceled means that the context was canceled.
	ClassCanceled Class = Class(errclass.Canceled)
	// ClassClosed means that the client was closed.
	ClassClosed Class = Class(errclass.Closed)
	// ClassClusterChanged is the class of [ErrClusterChanged].
	ClassClusterChanged Class = Class(errclass.ClusterChanged)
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
