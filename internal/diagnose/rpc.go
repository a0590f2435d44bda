package diagnose

import (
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

	unanswered = "the server took the connection, but did not answer a request"
	memberHint = "check the member's load and its log, and any proxy on the way"
	quorumHint = "check that most members are running and that this one reaches their peer ports; an election takes a few seconds"
)

// An interview is the part of an exam that asks etcd questions. It asks through
// the bare stubs, since clientv3's Status dials a connection of its own.
type interview struct {
	*exam
	conn   *grpc.ClientConn
	status *pb.StatusResponse // nil until it could be read
	token  string             // from the login
}

func (v *interview) run(ctx context.Context) {
	if !v.checkEtcd(ctx) {
		return
	}
	readErr := v.read(ctx)
	if v.report.Stages[stageEtcd].Result == StageNotChecked && served(readErr) {
		v.pass(stageEtcd)
	}
	if !v.checkLeader(ctx, readErr) || v.learner { // a learner refuses logins
		return
	}
	if v.cfg.Username != "" && v.cfg.Password != "" {
		v.checkPassword(ctx)
	} else {
		v.checkOtherLogin(readErr)
	}
}

// served reports whether etcd took up a request, if only to find that this user
// may not make it.
func served(err error) bool {
	class := errclass.Of(err)
	return class == errclass.OK || class == errclass.StaleToken || class == errclass.Denied && errclass.Inspect(err).ServerText() != ""
}

// checkEtcd reports whether further questions are of any use.
func (v *interview) checkEtcd(ctx context.Context) bool {
	var p peer.Peer
	began := time.Now()
	resp, err := v.askStatus(ctx, grpc.Peer(&p))
	took := time.Since(began)
	v.checkTLS(&p)
	switch {
	case served(err):
		v.report.RoundTrip = took
		v.pass(stageEtcd)
		v.noteStatus(resp)
		return true
	case errclass.Of(err) == errclass.Denied:
		return true // a gateway may hide the status and pass all else
	case status.Code(err) == codes.Unimplemented:
		v.fail(stageEtcd, "the server speaks HTTP/2, but does not serve etcd's API",
			"check that this is etcd's client port, and that any proxy on the way passes gRPC")
	default:
		v.failCall(ctx, stageEtcd, err, unanswered, memberHint)
	}
	return false
}

func (v *interview) askStatus(ctx context.Context, opts ...grpc.CallOption) (*pb.StatusResponse, error) {
	return pb.NewMaintenanceClient(v.conn).Status(ctx, &pb.StatusRequest{}, opts...)
}

// alarmText finds an alarm in the status, which has them only as text. The
// Alarm call would not do: it needs a quorum, and goes into the raft log.
var alarmText = regexp.MustCompile(`alarm:\s*([A-Z]{1,20})`)

func (v *interview) noteStatus(resp *pb.StatusResponse) {
	if resp == nil {
		return
	}
	v.status = resp
	v.noteHeader(resp.Header)
	v.learner = resp.IsLearner
	v.report.Version = cause.Escape(clipQuote(resp.Version))
	for _, line := range resp.Errors {
		if m := alarmText.FindStringSubmatch(line); m != nil {
			v.report.Alarms = append(v.report.Alarms, m[1])
		}
	}
	slices.Sort(v.report.Alarms)
	v.report.Alarms = slices.Compact(v.report.Alarms) // each member may have raised it

	switch alarms := v.report.Alarms; {
	case len(alarms) > 0:
		v.fail(stageEtcd, "the cluster has raised an alarm: "+clipQuote(strings.Join(alarms, ", ")), alarmHint(alarms))
	case v.cfg.RejectOldCluster && compat.CheckVersion(resp.Version) != nil:
		v.fail(stageEtcd, "the member is too old for RejectOldCluster", "upgrade etcd, or unset RejectOldCluster")
	}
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

func (v *interview) noteHeader(h *pb.ResponseHeader) {
	if h.GetMemberId() != 0 && v.report.MemberID == "" {
		v.report.MemberID = strconv.FormatUint(h.GetMemberId(), 16)
		v.report.ClusterID = strconv.FormatUint(h.GetClusterId(), 16)
	}
}

// read makes a request that only a member with a leader serves. It is
// linearizable, because a member that is cut off believes in its leader for a
// while.
func (v *interview) read(ctx context.Context) error {
	if v.status != nil && v.status.Leader == 0 {
		return rpctypes.ErrNoLeader // grpc-proxy would let the request wait
	}
	ctx = clientv3.WithRequireLeader(ctx)
	resp, err := pb.NewKVClient(v.conn).Range(ctx, &pb.RangeRequest{Key: []byte(healthKey), CountOnly: true})
	v.noteHeader(resp.GetHeader())
	if errclass.Is(err, rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner)) {
		v.learner = true
		_, err = v.askStatus(ctx)
	}
	return err
}

// checkLeader reports whether the member has a leader.
func (v *interview) checkLeader(ctx context.Context, readErr error) bool {
	switch {
	case served(readErr):
		v.pass(stageLeader)
		return true
	case errclass.Of(readErr) == errclass.LeaderChange:
		v.fail(stageLeader, "the member has no leader", quorumHint)
	case errclass.Of(readErr) == errclass.Denied:
		v.fail(stageLogin, "the request was refused, and not by etcd: "+v.quoteError(readErr, ""),
			"check the credentials that a gateway on the way expects")
	default:
		v.failCall(ctx, stageLeader, readErr, "the member did not hear from a leader in time", quorumHint)
	}
	return false
}

func (v *interview) checkPassword(ctx context.Context) {
	req := &pb.AuthenticateRequest{Name: v.cfg.Username, Password: v.cfg.Password}
	resp, err := pb.NewAuthClient(v.conn).Authenticate(clientv3.WithRequireLeader(ctx), req)
	switch {
	case err == nil:
		v.pass(stageLogin)
		v.token = resp.Token
		v.noteHeader(resp.Header)
		if v.status == nil {
			v.retryStatus(metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, v.token))
		}
	case errclass.Is(err, rpctypes.ErrAuthNotEnabled):
		v.record(stageLogin, StageNotChecked, "auth is off, so etcd ignores the user and password", "")
	case errclass.Is(err, rpctypes.ErrAuthFailed):
		hint := "check both; etcd does not say which is wrong"
		if strings.Contains(v.cfg.Username, ":") {
			hint = "the user name holds a colon, and a password was given apart from it: give the password only once"
		}
		v.fail(stageLogin, "etcd refused the user name or password", hint)
	default:
		v.failCall(ctx, stageLogin, err, "the login got no answer in time", memberHint)
	}
}

// retryStatus asks for the status as the user, who may not be allowed to see it.
func (v *interview) retryStatus(ctx context.Context) {
	resp, err := v.askStatus(ctx)
	if !served(err) && errclass.Of(err) != errclass.Denied {
		v.failCall(ctx, stageEtcd, err, unanswered, memberHint)
	}
	v.noteStatus(resp)
}

// checkOtherLogin judges a token, a certificate's name or the lack of any login
// by how etcd took the read.
func (v *interview) checkOtherLogin(readErr error) {
	switch {
	case errclass.Is(readErr, rpctypes.ErrUserEmpty):
		v.fail(stageLogin, "auth is on, and the client has no login",
			"give a user and a password, or a client certificate whose common name is a user")
	case errclass.Of(readErr) == errclass.StaleToken:
		v.fail(stageLogin, "etcd refused the token", "get a new one: it may have expired, or be older than a change to users or roles")
	case v.cfg.Token != "":
		v.pass(stageLogin)
	}
}

// failCall reports an error that has no wording of its own. silence is the
// cause if the call timed out.
func (v *interview) failCall(ctx context.Context, id stageID, err error, silence, hint string) {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		v.abandon(id, ctx.Err())
	case errclass.Of(err) == errclass.DeadlineExceeded, errclass.Is(err, rpctypes.ErrTimeout):
		v.fail(id, silence, hint)
	default:
		v.fail(id, "the request failed: "+v.quoteError(err, v.token), hint)
	}
}
