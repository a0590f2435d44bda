package etcdx

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// This file holds the stages on an open connection: etcd, leader and login.

const (
	// healthKey is the key that "etcdctl endpoint health" reads.
	healthKey = "health"

	unansweredCause = "the server took the connection, but did not answer a request"
	memberHint      = "check the member's load and its log, and any proxy on the way"
	quorumHint      = "check that most members are running and that this one reaches their peer ports; an election takes a few seconds"
)

// checkMember runs the stages that make requests. They use the generated gRPC clients,
// since clientv3's Status dials a connection of its own.
func (e *endpointCheck) checkMember(ctx context.Context) {
	if isEtcd := e.checkEtcd(ctx); !isEtcd {
		return
	}
	readErr := e.read(ctx)
	if e.report.Stages[stageEtcd].Result == StageNotChecked && answeredByEtcd(readErr) {
		e.pass(stageEtcd)
	}
	hasLeader := e.checkLeader(ctx, readErr)
	if !hasLeader || e.learner { // a learner refuses logins
		return
	}
	if e.cfg.Username != "" && e.cfg.Password != "" {
		e.checkPassword(ctx)
	} else {
		e.checkOtherLogin(readErr)
	}
	if e.token != "" && e.status == nil {
		ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, e.token)
		e.retryStatus(ctx)
	}
	if e.status == nil && e.report.Healthy {
		e.listAlarms(ctx)
	}
	e.warnOfSlowReads(ctx) // last, so that it uses no time that a stage needs
}

// answeredByEtcd reports whether etcd handled a request. A refusal of the user or
// token counts, unless it came from a gateway.
func answeredByEtcd(err error) bool {
	return err == nil || errclass.RefusedForAuth(err)
}

// checkEtcd runs the etcd stage, and reports whether later stages can run.
func (e *endpointCheck) checkEtcd(ctx context.Context) bool {
	var p peer.Peer
	began := time.Now()
	resp, err := e.getStatus(ctx, grpc.Peer(&p))
	took := time.Since(began)
	e.checkTLS(&p)
	switch {
	case answeredByEtcd(err):
		e.report.RoundTrip = took
		e.pass(stageEtcd)
		e.recordStatus(resp)
		return true
	case errclass.Of(err) == errclass.Denied:
		return true // a gateway may hide the status and pass all else
	case status.Code(err) == codes.Unimplemented:
		e.fail(stageEtcd, "the server speaks HTTP/2, but does not serve etcd's API",
			"check that this is etcd's client port, and that any proxy on the way passes gRPC")
	default:
		e.failCall(ctx, stageEtcd, err, unansweredCause, memberHint)
	}
	return false
}

func (e *endpointCheck) getStatus(ctx context.Context, opts ...grpc.CallOption) (*pb.StatusResponse, error) {
	return pb.NewMaintenanceClient(e.conn).Status(ctx, &pb.StatusRequest{}, opts...)
}

// alarmText finds an alarm in the status, which has them only as text.
var alarmText = regexp.MustCompile(`alarm:\s*([A-Z]{1,20})`)

func (e *endpointCheck) recordStatus(resp *pb.StatusResponse) {
	if resp == nil {
		return
	}
	e.status = resp
	e.recordHeader(resp.Header)
	e.recordDatabase(resp)
	e.learner, e.report.AppliedIndex = resp.IsLearner, resp.RaftAppliedIndex
	if resp.Leader != 0 {
		e.report.LeaderID = strconv.FormatUint(resp.Leader, 16)
	}
	e.report.Version = cause.Escape(cause.Truncate(resp.Version, maxQuoteLen))
	if e.cfg.RejectOldCluster && compat.CheckVersion(resp.Version) != nil {
		e.fail(stageEtcd, "the member is too old for RejectOldCluster", "upgrade etcd, or unset RejectOldCluster")
	}
	var alarms []string
	for _, line := range resp.Errors {
		if m := alarmText.FindStringSubmatch(line); m != nil {
			alarms = append(alarms, m[1])
		}
	}
	e.recordAlarms(alarms)
}

// listAlarms is for a user who may not read the status. The status is preferred
// because this call needs a quorum, and goes into the raft log.
func (e *endpointCheck) listAlarms(ctx context.Context) {
	resp, err := pb.NewMaintenanceClient(e.conn).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
	switch {
	case err == nil:
		e.recordHeader(resp.Header)
		var alarms []string
		for _, a := range resp.Alarms {
			alarms = append(alarms, a.Alarm.String())
		}
		e.recordAlarms(alarms)
	case errors.Is(ctx.Err(), context.Canceled):
		e.markCanceled(stageEtcd, ctx.Err())
	default:
		e.warn("the cluster's alarms could not be read: "+e.quoteError(err), `run "etcdctl alarm list" as root`)
	}
}

func (e *endpointCheck) recordAlarms(alarms []string) {
	if len(alarms) == 0 {
		return
	}
	alarms = slices.Compact(slices.Sorted(slices.Values(alarms))) // each member may have raised it
	e.report.Alarms = alarms
	e.fail(stageEtcd, "the cluster has raised an alarm: "+cause.Truncate(strings.Join(alarms, ", "), maxQuoteLen), alarmHint(alarms))
}

func alarmHint(alarms []string) string {
	switch {
	case slices.Contains(alarms, pb.AlarmType_CORRUPT.String()):
		return `a member's data differs from the others': find it with "etcdctl alarm list", replace it, then run "etcdctl alarm disarm"`
	case slices.Contains(alarms, pb.AlarmType_NOSPACE.String()):
		return `writes are refused: compact and defragment, or raise the quota, then run "etcdctl alarm disarm"`
	default:
		return `see "etcdctl alarm list"`
	}
}

func (e *endpointCheck) recordHeader(h *pb.ResponseHeader) {
	if e.report.MemberID == "" && h.GetMemberId() != 0 {
		e.report.MemberID, e.report.ClusterID = strconv.FormatUint(h.MemberId, 16), strconv.FormatUint(h.ClusterId, 16)
	}
}

// isMember is false for kine, which has no member ID, leader or quota.
func (e *endpointCheck) isMember() bool { return e.status.GetHeader().GetMemberId() != 0 }

// read makes and times a request that only a member with a leader serves. It is
// linearizable, because a member that is cut off believes in its leader for a while.
func (e *endpointCheck) read(ctx context.Context) error {
	if e.isMember() && e.status.Leader == 0 {
		return rpctypes.ErrNoLeader // grpc-proxy would let the request wait
	}
	ctx = clientv3.WithRequireLeader(ctx)
	began := time.Now()
	resp, err := pb.NewKVClient(e.conn).Range(ctx, &pb.RangeRequest{Key: []byte(healthKey), CountOnly: true})
	if took := time.Since(began); answeredByEtcd(err) { // etcd asks the quorum before it refuses a user
		e.report.QuorumRead = min(took, cmp.Or(e.report.QuorumRead, took))
	}
	e.recordHeader(resp.GetHeader())
	if errclass.Is(err, rpctypes.Error(compat.ErrGRPCNotSupportedForLearner)) {
		e.learner = true
		_, err = e.getStatus(ctx)
	}
	return err
}

// checkLeader reports whether the member has a leader.
func (e *endpointCheck) checkLeader(ctx context.Context, readErr error) bool {
	switch {
	case answeredByEtcd(readErr):
		e.pass(stageLeader)
		return true
	case errclass.Of(readErr) == errclass.LeaderChange:
		e.fail(stageLeader, "the member has no leader", quorumHint)
	case errclass.Of(readErr) == errclass.Denied:
		e.fail(stageLogin, "the request was refused, and not by etcd: "+e.quoteError(readErr),
			"check the credentials that a gateway on the way expects")
	default:
		e.failCall(ctx, stageLeader, readErr, "the member did not hear from a leader in time", quorumHint)
	}
	return false
}

func (e *endpointCheck) checkPassword(ctx context.Context) {
	req := &pb.AuthenticateRequest{Name: e.cfg.Username, Password: e.cfg.Password}
	resp, err := pb.NewAuthClient(e.conn).Authenticate(clientv3.WithRequireLeader(ctx), req)
	switch {
	case err == nil:
		e.pass(stageLogin)
		e.token = resp.Token
		e.recordHeader(resp.Header)
	case errclass.Is(err, rpctypes.ErrAuthNotEnabled):
		e.record(stageLogin, StageNotChecked, "auth is off, so etcd ignores the user and password", "")
	case errclass.Is(err, rpctypes.ErrAuthFailed):
		hint := "check both, also for blanks or quotes around the password; etcd does not say which is wrong"
		if strings.Contains(e.cfg.Username, ":") {
			hint = "the user name holds a colon, and a password was given apart from it: give the password only once"
		}
		e.fail(stageLogin, "etcd refused the user name or password", hint)
	case errclass.Inspect(err).ServerText() == errclass.NoPasswordText:
		e.fail(stageLogin, "the user has no password in etcd, so it cannot log in with one",
			"drop the user and password, and give a client certificate whose common name is the user")
	case status.Code(err) == codes.Unimplemented:
		e.fail(stageLogin, "the server has no logins", "drop the user and password; kine, for one, takes only client certificates")
	case errclass.Of(err) == errclass.Denied:
		e.fail(stageLogin, "the login was refused: "+e.quoteError(err), "check the member's --auth-token, and any gateway on the way")
	default:
		e.failCall(ctx, stageLogin, err, "the login got no answer in time", memberHint)
	}
}

// retryStatus asks for the status as the user, who may not be allowed to see it.
func (e *endpointCheck) retryStatus(ctx context.Context) {
	resp, err := e.getStatus(ctx)
	if !answeredByEtcd(err) && errclass.Of(err) != errclass.Denied {
		e.failCall(ctx, stageEtcd, err, unansweredCause, memberHint)
	}
	e.recordStatus(resp)
}

// checkOtherLogin runs the login stage for a token, a client certificate or no
// login at all. etcd's answer to the read shows whether it was accepted.
func (e *endpointCheck) checkOtherLogin(readErr error) {
	switch {
	case errclass.Is(readErr, rpctypes.ErrUserEmpty):
		e.fail(stageLogin, "auth is on, and the client has no login",
			"give a user and a password, or a client certificate whose common name is a user")
	case errclass.Of(readErr) == errclass.StaleToken:
		e.fail(stageLogin, "etcd refused the token", "get a new one: it may have expired, or be older than a change to users or roles")
	case compat.Token(e.cfg) != "":
		e.pass(stageLogin)
	}
}

// failCall reports an error that has no wording of its own. timeoutCause is
// the cause if the call timed out.
func (e *endpointCheck) failCall(ctx context.Context, id stageID, err error, timeoutCause, hint string) {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		e.markCanceled(id, ctx.Err())
	case errclass.Of(err) == errclass.DeadlineExceeded, errclass.Is(err, rpctypes.ErrTimeout):
		e.fail(id, timeoutCause, hint)
	default:
		e.fail(id, "the request failed: "+e.quoteError(err), hint)
	}
}
