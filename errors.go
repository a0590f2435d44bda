package etcdx

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
)

// fate is what an error proves about the write that failed with it.
type fate bool

const (
	notApplied   fate = false
	maybeApplied fate = true
)

// knownError is a row of the table of known errors.
type knownError struct {
	text   string
	class  Class
	fate   fate
	status *status.Status

	// fromServer marks the errors that etcd sends, as opposed to those that
	// gRPC, clientv3 or a context make up on this side.
	fromServer bool
	// sentinel is what clientv3 returns for this error: an EtcdError, or the
	// ErrGRPC value where rpctypes has no other. It is nil for the rest.
	sentinel error
}

var (
	// errConnClosing is gRPC's error for a call on a closed connection.
	errConnClosing = status.Error(codes.Canceled, "grpc: the client connection is closing")
	// errWatcherClosed has the text of clientv3's error for the same case.
	errWatcherClosed = errors.New("no stream found for context")
	// errNotAcknowledged is the failure of renewals that only went unanswered.
	errNotAcknowledged = errors.New("no renewal was acknowledged in time")
)

// knownErrors is the one table behind Classify, StatusOf, Wrap and the
// predicates. Rows are found by text, because that is all that survives every
// route an error takes, and because some travel under a misleading code.
var knownErrors = []knownError{
	server(rpctypes.ErrGRPCNoLeader, ClassLeaderChange, notApplied),
	server(rpctypes.ErrGRPCNotLeader, ClassLeaderChange, notApplied),
	server(rpctypes.ErrGRPCLeaderChanged, ClassLeaderChange, notApplied),
	server(rpctypes.ErrGRPCTimeoutDueToLeaderFail, ClassLeaderChange, maybeApplied),
	unnamed("raft proposal dropped", codes.Unavailable, ClassLeaderChange),
	unnamed("not a primary lessor", codes.Unavailable, ClassLeaderChange),

	server(rpctypes.ErrGRPCTimeout, ClassUnavailable, maybeApplied),
	server(rpctypes.ErrGRPCTimeoutDueToConnectionLost, ClassUnavailable, maybeApplied),
	server(rpctypes.ErrGRPCTimeoutWaitAppliedIndex, ClassUnavailable, maybeApplied),
	server(rpctypes.ErrGRPCStopped, ClassUnavailable, maybeApplied),
	server(rpctypes.ErrGRPCNotSupportedForLearner, ClassUnavailable, notApplied),

	server(rpctypes.ErrGRPCRequestTooManyRequests, ClassOverloaded, notApplied),

	server(rpctypes.ErrGRPCLearnerNotReady, ClassNotReady, notApplied),
	server(rpctypes.ErrGRPCMemberNotEnoughStarted, ClassNotReady, notApplied),
	server(rpctypes.ErrGRPCUnhealthy, ClassNotReady, notApplied),
	server(rpctypes.ErrGRPCNotCapable, ClassNotReady, notApplied),
	server(rpctypes.ErrGRPCClusterVersionUnavailable, ClassNotReady, notApplied),

	server(rpctypes.ErrGRPCInvalidAuthToken, ClassStaleToken, notApplied),
	server(rpctypes.ErrGRPCAuthOldRevision, ClassStaleToken, notApplied),

	server(rpctypes.ErrGRPCAuthFailed, ClassDenied, notApplied),
	server(rpctypes.ErrGRPCPermissionDenied, ClassDenied, notApplied),
	server(rpctypes.ErrGRPCUserEmpty, ClassDenied, notApplied),

	server(rpctypes.ErrGRPCCompacted, ClassCompacted, notApplied),
	server(rpctypes.ErrGRPCFutureRev, ClassFutureRevision, notApplied),
	server(rpctypes.ErrGRPCLeaseNotFound, ClassLeaseNotFound, notApplied),

	server(rpctypes.ErrGRPCLeaseExist, ClassAlreadyExists, notApplied),
	server(rpctypes.ErrGRPCMemberExist, ClassAlreadyExists, notApplied),
	server(rpctypes.ErrGRPCPeerURLExist, ClassAlreadyExists, notApplied),
	server(rpctypes.ErrGRPCUserAlreadyExist, ClassAlreadyExists, notApplied),
	server(rpctypes.ErrGRPCRoleAlreadyExist, ClassAlreadyExists, notApplied),

	server(rpctypes.ErrGRPCKeyNotFound, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCMemberNotFound, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCUserNotFound, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCRoleNotFound, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCRootUserNotExist, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCRootRoleNotExist, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCRoleNotGranted, ClassNotFound, notApplied),
	server(rpctypes.ErrGRPCPermissionNotGranted, ClassNotFound, notApplied),

	server(rpctypes.ErrGRPCEmptyKey, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCValueProvided, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCLeaseProvided, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCTooManyOps, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCDuplicateKey, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCInvalidClientAPIVersion, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCInvalidSortOption, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCLeaseTTLTooLarge, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCRequestTooLarge, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCMemberBadURLs, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCMemberNotLearner, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCTooManyLearners, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCClusterIDMismatch, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCBadLeaderTransferee, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCRoleEmpty, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCPermissionNotGiven, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCAuthNotEnabled, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCInvalidAuthMgmt, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCWrongDowngradeVersionFormat, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCInvalidDowngradeTargetVersion, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCDowngradeInProcess, ClassInvalid, notApplied),
	server(rpctypes.ErrGRPCNoInflightDowngrade, ClassInvalid, notApplied),
	unnamed("mvcc: watcher range is empty", codes.InvalidArgument, ClassInvalid),

	// The quota check applies a write and then reports no space.
	server(rpctypes.ErrGRPCNoSpace, ClassNoSpace, maybeApplied),
	server(rpctypes.ErrGRPCCorrupt, ClassCorrupt, maybeApplied),
	server(rpctypes.ErrGRPCDeadlineExceeded, ClassDeadlineExceeded, maybeApplied),
	server(rpctypes.ErrGRPCCanceled, ClassCanceled, maybeApplied),
	server(rpctypes.ErrGRPCWatchCanceled, ClassCanceled, maybeApplied),

	local(context.DeadlineExceeded.Error(), codes.DeadlineExceeded, ClassDeadlineExceeded, maybeApplied),
	local(context.Canceled.Error(), codes.Canceled, ClassCanceled, maybeApplied),
	local(rpctypes.ErrorDesc(errConnClosing), codes.Canceled, ClassClosed, maybeApplied),
	local(clientv3.ErrKeepAliveHalted{}.Error(), codes.Canceled, ClassClosed, maybeApplied),
	local(errWatcherClosed.Error(), codes.Canceled, ClassClosed, maybeApplied),
	local(cause.ErrNoAnswer.Error(), codes.Unavailable, ClassUnavailable, maybeApplied),
	local(errNotAcknowledged.Error(), codes.Unavailable, ClassUnavailable, maybeApplied),
	local(clientv3.ErrNoAvailableEndpoints.Error(), codes.InvalidArgument, ClassInvalid, notApplied),
	local(clientv3.ErrMutuallyExclusiveCfg.Error(), codes.InvalidArgument, ClassInvalid, notApplied),
	local(clientv3.ErrOldCluster.Error(), codes.FailedPrecondition, ClassInvalid, notApplied),
	local("trying to send message larger than max", codes.ResourceExhausted, ClassInvalid, notApplied),
	// This one may be about the reply to a write that went through.
	local("received message larger than max", codes.ResourceExhausted, ClassInvalid, maybeApplied),
	local("RST_STREAM with error code: REFUSED_STREAM", codes.Unavailable, ClassUnavailable, notApplied),
}

var knownByText = func() map[string]*knownError {
	m := make(map[string]*knownError, len(knownErrors))
	for i := range knownErrors {
		m[knownErrors[i].text] = &knownErrors[i]
	}
	return m
}()

func server(err error, class Class, f fate) knownError {
	st := status.Convert(err)
	return knownError{text: st.Message(), class: class, fate: f, status: st, fromServer: true, sentinel: rpctypes.Error(err)}
}

// unnamed is a refusal that etcd sends and rpctypes has no value for.
func unnamed(text string, code codes.Code, class Class) knownError {
	k := local(text, code, class, notApplied)
	k.fromServer = true
	return k
}

func local(text string, code codes.Code, class Class, f fate) knownError {
	return knownError{text: text, class: class, fate: f, status: status.New(code, text)}
}
