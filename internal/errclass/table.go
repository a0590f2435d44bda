package errclass

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
)

// An effect is what an error proves about the write that failed with it.
type effect bool

const (
	notApplied   effect = false
	maybeApplied effect = true
)

// knownError is a row of the table of known errors.
type knownError struct {
	text   string
	class  Class
	effect effect
	status *status.Status

	// fromServer marks the errors that etcd sends, as opposed to those that
	// gRPC, clientv3 or a context produce.
	fromServer bool
	// sentinel is what clientv3 returns for this error: an EtcdError, or the
	// ErrGRPC value where rpctypes has no other. It is nil for the rest.
	sentinel error
	// preface marks an error that is usually followed by its cause, as in "lease can no
	// longer be relied on: lease not found". A known cause then decides the class.
	preface bool
}

var (
	// ErrConnClosing is gRPC's error for a call on a closed connection.
	ErrConnClosing = status.Error(codes.Canceled, "grpc: the client connection is closing")
	// ErrWatcherClosed has the text of clientv3's error for the same case.
	ErrWatcherClosed = errors.New("no stream found for context")
	// ErrNotAcknowledged is why a lease was lost if its renewals got no answer at all.
	ErrNotAcknowledged = errors.New("no renewal was acknowledged in time")
	// ErrClientClosed ends a wait for a connection.
	ErrClientClosed = errors.New("the client is closed")
	// ErrLeaseUncertain is the root package's value of that name.
	ErrLeaseUncertain = errors.New("etcdx: lease can no longer be relied on")
	// ErrClusterChanged is the root package's value of that name.
	ErrClusterChanged = errors.New("etcdx: the cluster has changed")
)

// NoPasswordText is etcd's refusal of a password for a user that has none.
const NoPasswordText = "auth: authentication failed, password was given for no password user"

// TooLargeText is how gRPC's client refuses to send a request.
const TooLargeText = "trying to send message larger than max"

// knownErrors is the one table behind Classify, StatusOf, Wrap and the
// predicates. Rows are found by text, because the text is all that is left of
// an error after some conversions, and because some errors have a misleading
// code.
//
// A row may say notApplied only if the server returns that error before it
// proposes the write, or from a check that runs before the write is applied.
var knownErrors = []knownError{
	server(rpctypes.ErrGRPCNoLeader, LeaderChange, notApplied),
	server(rpctypes.ErrGRPCNotLeader, LeaderChange, notApplied),
	server(rpctypes.ErrGRPCLeaderChanged, LeaderChange, notApplied),
	server(rpctypes.ErrGRPCTimeoutDueToLeaderFail, LeaderChange, maybeApplied),
	unnamed(proposalDropped, codes.Unavailable, LeaderChange, notApplied),
	unnamed("not a primary lessor", codes.Unavailable, LeaderChange, notApplied),

	server(rpctypes.ErrGRPCTimeout, Unavailable, maybeApplied),
	server(rpctypes.ErrGRPCTimeoutDueToConnectionLost, Unavailable, maybeApplied),
	server(rpctypes.ErrGRPCTimeoutWaitAppliedIndex, Unavailable, maybeApplied),
	server(rpctypes.ErrGRPCStopped, Unavailable, maybeApplied),
	unnamed("raft: stopped", codes.Unavailable, Unavailable, maybeApplied),
	unnamed("etcdserver: request timed out, leader transfer took too long", codes.Unavailable, Unavailable, maybeApplied),
	server(compat.ErrGRPCNotSupportedForLearner, Unavailable, notApplied),

	server(rpctypes.ErrGRPCRequestTooManyRequests, Overloaded, notApplied),

	server(rpctypes.ErrGRPCLearnerNotReady, NotReady, notApplied),
	server(rpctypes.ErrGRPCMemberNotEnoughStarted, NotReady, notApplied),
	server(rpctypes.ErrGRPCUnhealthy, NotReady, notApplied),
	server(rpctypes.ErrGRPCNotCapable, NotReady, notApplied),
	server(rpctypes.ErrGRPCClusterVersionUnavailable, NotReady, notApplied),

	server(rpctypes.ErrGRPCInvalidAuthToken, StaleToken, notApplied),
	server(rpctypes.ErrGRPCAuthOldRevision, StaleToken, notApplied),

	server(rpctypes.ErrGRPCAuthFailed, Denied, notApplied),
	server(rpctypes.ErrGRPCPermissionDenied, Denied, notApplied),
	server(rpctypes.ErrGRPCUserEmpty, Denied, notApplied),
	unnamed(NoPasswordText, codes.InvalidArgument, Denied, notApplied), // the code of any other failed login
	unnamed("auth: token signing attempted with verify-only key", codes.FailedPrecondition, Denied, notApplied),

	server(rpctypes.ErrGRPCCompacted, Compacted, notApplied),
	// A read-only Txn that a compaction overtakes returns the store's own error.
	server(rpctypes.ErrGRPCCompacted, Compacted, notApplied).withText("mvcc: required revision has been compacted"),
	server(rpctypes.ErrGRPCFutureRev, FutureRevision, notApplied),
	server(rpctypes.ErrGRPCLeaseNotFound, LeaseNotFound, notApplied),

	server(rpctypes.ErrGRPCLeaseExist, AlreadyExists, notApplied),
	server(rpctypes.ErrGRPCMemberExist, AlreadyExists, notApplied),
	server(rpctypes.ErrGRPCPeerURLExist, AlreadyExists, notApplied),
	server(rpctypes.ErrGRPCUserAlreadyExist, AlreadyExists, notApplied),
	server(rpctypes.ErrGRPCRoleAlreadyExist, AlreadyExists, notApplied),

	server(rpctypes.ErrGRPCKeyNotFound, NotFound, notApplied),
	server(rpctypes.ErrGRPCMemberNotFound, NotFound, notApplied),
	server(rpctypes.ErrGRPCUserNotFound, NotFound, notApplied),
	server(rpctypes.ErrGRPCRoleNotFound, NotFound, notApplied),
	server(rpctypes.ErrGRPCRootUserNotExist, NotFound, notApplied),
	server(rpctypes.ErrGRPCRootRoleNotExist, NotFound, notApplied),
	server(rpctypes.ErrGRPCRoleNotGranted, NotFound, notApplied),
	server(rpctypes.ErrGRPCPermissionNotGranted, NotFound, notApplied),

	server(rpctypes.ErrGRPCEmptyKey, Invalid, notApplied),
	server(rpctypes.ErrGRPCValueProvided, Invalid, notApplied),
	server(rpctypes.ErrGRPCLeaseProvided, Invalid, notApplied),
	server(rpctypes.ErrGRPCTooManyOps, Invalid, notApplied),
	server(rpctypes.ErrGRPCDuplicateKey, Invalid, notApplied),
	server(compat.ErrGRPCInvalidClientAPIVersion, Invalid, notApplied),
	server(compat.ErrGRPCInvalidSortOption, Invalid, notApplied),
	server(rpctypes.ErrGRPCLeaseTTLTooLarge, Invalid, notApplied),
	server(rpctypes.ErrGRPCRequestTooLarge, Invalid, notApplied),
	server(rpctypes.ErrGRPCMemberBadURLs, Invalid, notApplied),
	server(rpctypes.ErrGRPCMemberNotLearner, Invalid, notApplied),
	server(rpctypes.ErrGRPCTooManyLearners, Invalid, notApplied),
	server(compat.ErrGRPCClusterIDMismatch, Invalid, notApplied),
	server(rpctypes.ErrGRPCBadLeaderTransferee, Invalid, notApplied),
	server(rpctypes.ErrGRPCRoleEmpty, Invalid, notApplied),
	server(rpctypes.ErrGRPCPermissionNotGiven, Invalid, notApplied),
	server(rpctypes.ErrGRPCAuthNotEnabled, Invalid, notApplied),
	server(rpctypes.ErrGRPCInvalidAuthMgmt, Invalid, notApplied),
	server(rpctypes.ErrGRPCWrongDowngradeVersionFormat, Invalid, notApplied),
	server(rpctypes.ErrGRPCInvalidDowngradeTargetVersion, Invalid, notApplied),
	server(rpctypes.ErrGRPCDowngradeInProcess, Invalid, notApplied),
	server(rpctypes.ErrGRPCNoInflightDowngrade, Invalid, notApplied),
	unnamed("mvcc: watcher range is empty", codes.InvalidArgument, Invalid, notApplied),
	unnamed("mvcc: duplicate watch ID provided on the WatchStream", codes.InvalidArgument, Invalid, notApplied),
	unnamed("etcdserver: unknown method", codes.InvalidArgument, Invalid, notApplied),
	unnamed("bcrypt: password length exceeds 72 bytes", codes.InvalidArgument, Invalid, notApplied),
	unnamed(`"leader" field must be provided`, codes.InvalidArgument, Invalid, notApplied),
	unnamed("RangeStream does not support custom sort orders", codes.Unimplemented, Invalid, notApplied),
	unnamed("RangeStream does not support revision filters", codes.Unimplemented, Invalid, notApplied),

	// The quota check applies a write and then reports no space.
	server(rpctypes.ErrGRPCNoSpace, NoSpace, maybeApplied),
	server(rpctypes.ErrGRPCCorrupt, Corrupt, maybeApplied),
	server(rpctypes.ErrGRPCDeadlineExceeded, DeadlineExceeded, maybeApplied),
	server(rpctypes.ErrGRPCCanceled, Canceled, maybeApplied),
	// Servers before 3.7 send their internal error, which is spelled differently.
	server(rpctypes.ErrGRPCCanceled, Canceled, maybeApplied).withText("etcdserver: request cancelled"), //nolint:misspell // etcd's text.
	server(rpctypes.ErrGRPCWatchCanceled, Canceled, maybeApplied),

	local(context.DeadlineExceeded.Error(), codes.DeadlineExceeded, DeadlineExceeded, maybeApplied),
	local(context.Canceled.Error(), codes.Canceled, Canceled, maybeApplied),
	local(rpctypes.ErrorDesc(ErrConnClosing), codes.Canceled, Closed, maybeApplied),
	local(clientv3.ErrKeepAliveHalted{}.Error(), codes.Canceled, Closed, maybeApplied),
	local(ErrWatcherClosed.Error(), codes.Canceled, Closed, maybeApplied),
	local(cause.ErrNoAnswer.Error(), codes.Unavailable, Unavailable, maybeApplied),
	local(ErrNotAcknowledged.Error(), codes.Unavailable, Unavailable, maybeApplied),
	local(ErrLeaseUncertain.Error(), codes.Unavailable, Unavailable, maybeApplied).asPreface(),
	local(ErrClusterChanged.Error(), codes.FailedPrecondition, ClusterChanged, notApplied),
	local(clientv3.ErrNoAvailableEndpoints.Error(), codes.InvalidArgument, Invalid, notApplied),
	local(compat.TokenAndUserText, codes.InvalidArgument, Invalid, notApplied),
	local(clientv3.ErrOldCluster.Error(), codes.FailedPrecondition, Invalid, notApplied),
	local("RST_STREAM with error code: REFUSED_STREAM", codes.Unavailable, Unavailable, notApplied),

	local(TooLargeText, codes.ResourceExhausted, Invalid, notApplied),
	// The rest may be about the reply to a write that was applied. A server that cannot
	// send its reply puts "grpc: " before the text above. Workaround: gRPC 1.85 drops that,
	// so a server's message is also known by the limit that it quotes, etcd's math.MaxInt32.
	local("grpc: trying to send message larger than max", codes.ResourceExhausted, Invalid, maybeApplied),
	local(" vs. 2147483647)", codes.ResourceExhausted, Invalid, maybeApplied),
	local("grpc: message too large", codes.ResourceExhausted, Invalid, maybeApplied),
	local("received message larger than max", codes.ResourceExhausted, Invalid, maybeApplied),
	local("after decompression larger than max", codes.ResourceExhausted, Invalid, maybeApplied),
}

var knownByText = func() map[string]*knownError {
	m := make(map[string]*knownError, len(knownErrors))
	for i := range knownErrors {
		m[knownErrors[i].text] = &knownErrors[i]
	}
	return m
}()

// server is a row for an error that rpctypes defines.
func server(err error, class Class, e effect) knownError {
	st := status.Convert(err)
	return knownError{text: st.Message(), class: class, effect: e, status: st, fromServer: true, sentinel: rpctypes.Error(err)}
}

// withText makes a row for another wording of the same error.
func (k knownError) withText(text string) knownError {
	k.text = text
	return k
}

func (k knownError) asPreface() knownError {
	k.preface = true
	return k
}

// unnamed is a row for an error that etcd sends and rpctypes has no value for.
// Most of them arrive with the code Unknown, which code replaces.
func unnamed(text string, code codes.Code, class Class, e effect) knownError {
	k := local(text, code, class, e)
	k.fromServer = true
	return k
}

// local is a row for an error from gRPC, clientv3, etcdx or a context.
func local(text string, code codes.Code, class Class, e effect) knownError {
	return knownError{text: text, class: class, effect: e, status: status.New(code, text)}
}

const proposalDropped = "raft proposal dropped"

// ProposalDropped reports whether raft refused a write without reading it, as it
// does during a leadership transfer.
func ProposalDropped(err error) bool { return Inspect(err).ServerText() == proposalDropped }
