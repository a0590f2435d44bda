package diagnose

import (
	"context"
	"errors"
	"regexp"
	"slices"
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

// rpcChecks is the part of an endpointCheck that makes requests. It uses the
// generated gRPC clients, since clientv3's Status dials a connection of its own.
type rpcChecks struct {
	*endpointCheck
	conn   *grpc.ClientConn
	status *pb.StatusResponse // nil until it could be read
	token  string             // from the login
}

func (r *rpcChecks) run(ctx context.Context) {
	isEtcd := r.checkEtcd(ctx)
	if !isEtcd {
		return
	}
	readErr := r.read(ctx)
	if r.Outcomes[stageEtcd] == (Outcome{}) && answeredByEtcd(readErr) {
		r.pass(stageEtcd)
	}
	hasLeader := r.checkLeader(ctx, readErr)
	if !hasLeader || r.Learner { // a learner refuses logins
		return
	}
	if r.cfg.Username != "" && r.cfg.Password != "" {
		r.checkPassword(ctx)
	} else {
		r.checkOtherLogin(readErr)
	}
	if r.status == nil && !r.Faulty {
		r.listAlarms(ctx)
	}
}

// withToken adds the login's token to ctx, if there was a login.
func (r *rpcChecks) withToken(ctx context.Context) context.Context {
	if r.token == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, r.token)
}

// answeredByEtcd reports whether etcd handled a request. A refusal of the user or
// token counts, unless it came from a gateway.
func answeredByEtcd(err error) bool {
	switch v := errclass.Inspect(err); v.Class {
	case errclass.OK, errclass.StaleToken:
		return true
	case errclass.Denied:
		return v.ServerText() != ""
	default:
		return false
	}
}

// checkEtcd runs the etcd stage, and reports whether later stages can run.
func (r *rpcChecks) checkEtcd(ctx context.Context) bool {
	var p peer.Peer
	began := time.Now()
	resp, err := r.getStatus(ctx, grpc.Peer(&p))
	took := time.Since(began)
	r.checkTLS(&p)
	switch {
	case answeredByEtcd(err):
		r.RoundTrip = took
		r.pass(stageEtcd)
		r.recordStatus(resp)
		return true
	case errclass.Of(err) == errclass.Denied:
		return true // a gateway may hide the status and pass all else
	case status.Code(err) == codes.Unimplemented:
		r.fail(stageEtcd, "the server speaks HTTP/2, but does not serve etcd's API",
			"check that this is etcd's client port, and that any proxy on the way passes gRPC")
	default:
		r.failCall(ctx, stageEtcd, err, unansweredCause, memberHint)
	}
	return false
}

func (r *rpcChecks) getStatus(ctx context.Context, opts ...grpc.CallOption) (*pb.StatusResponse, error) {
	return pb.NewMaintenanceClient(r.conn).Status(ctx, &pb.StatusRequest{}, opts...)
}

// alarmText finds an alarm in the status, which has them only as text.
var alarmText = regexp.MustCompile(`alarm:\s*([A-Z]{1,20})`)

func (r *rpcChecks) recordStatus(resp *pb.StatusResponse) {
	if resp == nil {
		return
	}
	r.status = resp
	r.recordHeader(resp.Header)
	r.Learner = resp.IsLearner
	r.Version = truncate(resp.Version)
	if r.cfg.RejectOldCluster && compat.CheckVersion(resp.Version) != nil {
		r.fail(stageEtcd, "the member is too old for RejectOldCluster", "upgrade etcd, or unset RejectOldCluster")
	}
	var alarms []string
	for _, line := range resp.Errors {
		if m := alarmText.FindStringSubmatch(line); m != nil {
			alarms = append(alarms, m[1])
		}
	}
	r.recordAlarms(alarms)
}

// listAlarms is for a user who may not read the status. The status is preferred
// because this call needs a quorum, and goes into the raft log.
func (r *rpcChecks) listAlarms(ctx context.Context) {
	resp, err := pb.NewMaintenanceClient(r.conn).Alarm(r.withToken(ctx), &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
	switch {
	case err == nil:
		r.recordHeader(resp.Header)
		var alarms []string
		for _, a := range resp.Alarms {
			alarms = append(alarms, a.Alarm.String())
		}
		r.recordAlarms(alarms)
	case errors.Is(ctx.Err(), context.Canceled):
		r.markCanceled(stageEtcd, ctx.Err())
	default:
		r.AlarmsUnread = r.quoteError(err, r.token)
	}
}

func (r *rpcChecks) recordAlarms(alarms []string) {
	if len(alarms) == 0 {
		return
	}
	slices.Sort(alarms)
	alarms = slices.Compact(alarms) // each member may have raised it
	r.Alarms = alarms
	r.fail(stageEtcd, "the cluster has raised an alarm: "+truncate(strings.Join(alarms, ", ")), alarmHint(alarms))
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

func (r *rpcChecks) recordHeader(h *pb.ResponseHeader) {
	if r.Header == nil && h.GetMemberId() != 0 {
		r.Header = h
	}
}

// read makes a request that only a member with a leader serves. It is
// linearizable, because a member that is cut off believes in its leader for a
// while.
func (r *rpcChecks) read(ctx context.Context) error {
	// kine has no members, and so names neither itself nor a leader.
	isMember := r.status.GetHeader().GetMemberId() != 0
	if isMember && r.status.Leader == 0 {
		return rpctypes.ErrNoLeader // grpc-proxy would let the request wait
	}
	ctx = clientv3.WithRequireLeader(ctx)
	resp, err := pb.NewKVClient(r.conn).Range(ctx, &pb.RangeRequest{Key: []byte(healthKey), CountOnly: true})
	r.recordHeader(resp.GetHeader())
	if errclass.Is(err, rpctypes.Error(compat.ErrGRPCNotSupportedForLearner)) {
		r.Learner = true
		_, err = r.getStatus(ctx)
	}
	return err
}

// checkLeader reports whether the member has a leader.
func (r *rpcChecks) checkLeader(ctx context.Context, readErr error) bool {
	switch {
	case answeredByEtcd(readErr):
		r.pass(stageLeader)
		return true
	case errclass.Of(readErr) == errclass.LeaderChange:
		r.fail(stageLeader, "the member has no leader", quorumHint)
	case errclass.Of(readErr) == errclass.Denied:
		r.fail(stageLogin, "the request was refused, and not by etcd: "+r.quoteError(readErr, ""),
			"check the credentials that a gateway on the way expects")
	default:
		r.failCall(ctx, stageLeader, readErr, "the member did not hear from a leader in time", quorumHint)
	}
	return false
}

func (r *rpcChecks) checkPassword(ctx context.Context) {
	req := &pb.AuthenticateRequest{Name: r.cfg.Username, Password: r.cfg.Password}
	resp, err := pb.NewAuthClient(r.conn).Authenticate(clientv3.WithRequireLeader(ctx), req)
	switch {
	case err == nil:
		r.pass(stageLogin)
		r.token = resp.Token
		r.recordHeader(resp.Header)
		if r.status == nil {
			r.retryStatus(r.withToken(ctx))
		}
	case errclass.Is(err, rpctypes.ErrAuthNotEnabled):
		r.Outcomes[stageLogin].Cause = "auth is off, so etcd ignores the user and password"
	case errclass.Is(err, rpctypes.ErrAuthFailed):
		hint := "check both; etcd does not say which is wrong"
		if strings.Contains(r.cfg.Username, ":") {
			hint = "the user name holds a colon, and a password was given apart from it: give the password only once"
		}
		r.fail(stageLogin, "etcd refused the user name or password", hint)
	case errclass.Inspect(err).ServerText() == errclass.NoPasswordText:
		r.fail(stageLogin, "the user has no password in etcd, so it cannot log in with one",
			"drop the user and password, and give a client certificate whose common name is the user")
	case status.Code(err) == codes.Unimplemented:
		r.fail(stageLogin, "the server has no logins", "drop the user and password; kine, for one, takes only client certificates")
	case errclass.Of(err) == errclass.Denied:
		r.fail(stageLogin, "the login was refused: "+r.quoteError(err, ""), "check the member's --auth-token, and any gateway on the way")
	default:
		r.failCall(ctx, stageLogin, err, "the login got no answer in time", memberHint)
	}
}

// retryStatus asks for the status as the user, who may not be allowed to see it.
func (r *rpcChecks) retryStatus(ctx context.Context) {
	resp, err := r.getStatus(ctx)
	if !answeredByEtcd(err) && errclass.Of(err) != errclass.Denied {
		r.failCall(ctx, stageEtcd, err, unansweredCause, memberHint)
	}
	r.recordStatus(resp)
}

// checkOtherLogin runs the login stage for a token, a client certificate or no
// login at all. etcd's answer to the read shows whether it was accepted.
func (r *rpcChecks) checkOtherLogin(readErr error) {
	switch {
	case errclass.Is(readErr, rpctypes.ErrUserEmpty):
		r.fail(stageLogin, "auth is on, and the client has no login",
			"give a user and a password, or a client certificate whose common name is a user")
	case errclass.Of(readErr) == errclass.StaleToken:
		r.fail(stageLogin, "etcd refused the token", "get a new one: it may have expired, or be older than a change to users or roles")
	case compat.Token(r.cfg) != "":
		r.pass(stageLogin)
	}
}

// failCall reports an error that has no wording of its own. timeoutCause is
// the cause if the call timed out.
func (r *rpcChecks) failCall(ctx context.Context, id stageID, err error, timeoutCause, hint string) {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		r.markCanceled(id, ctx.Err())
	case errclass.Of(err) == errclass.DeadlineExceeded, errclass.Is(err, rpctypes.ErrTimeout):
		r.fail(id, timeoutCause, hint)
	default:
		r.fail(id, "the request failed: "+r.quoteError(err, r.token), hint)
	}
}
