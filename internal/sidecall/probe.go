package sidecall

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/login"
	"github.com/etcdx/etcdx/internal/stream"
)

// tokenTimeout is how long a request with a token may take, on top of twice the
// connection's handshake, before the token is suspected.
const tokenTimeout = time.Second

// Probe puts a question to the member behind conn.
func (c *Caller) Probe(ctx context.Context, conn *balancer.Conn, question health.Question) health.Result {
	c.cfg.Logins.TakeBack()
	q := c.newInquiry(balancer.Route{Only: conn, Anonymous: true, RequireLeader: question == health.ReadQuorum})
	switch question {
	case health.AskStatus:
		return q.identify(ctx)
	case health.Echo:
		err := q.send(ctx, q.route, healthpb.Health_Check_FullMethodName, new(healthpb.HealthCheckRequest), new(healthpb.HealthCheckResponse))
		if q.conn == nil || errclass.Inspect(err).Expired {
			return health.Result{}
		}
		return health.Result{Outcome: health.Answered} // a refusal is an answer too
	default:
		header, _, err := q.readQuorum(ctx)
		return q.result(health.Quorum, header, err)
	}
}

// TakeStatusOwed reports whether a member could not be asked for its status, for want of
// a token, since the last call.
func (c *Caller) TakeStatusOwed() bool { return c.statusOwed.Swap(false) }

// identify finds out the member's cluster, and whether it leads. It asks for the status
// first, because a learner refuses all else, and etcd's standard alert counts those refusals.
//
// It also replaces the client's token if that hangs on this member, as a token from before a
// restore does.
func (q *inquiry) identify(ctx context.Context) health.Result {
	conn, logins := q.route.Only, q.c.cfg.Logins
	if logins.AwaitsFirstLogin() {
		// The status would be refused, and the first login is waiting for the cluster's ID.
		header, err := q.emptyTxn(ctx, q.route)
		return q.result(health.Answered, header, err)
	}

	var resp pb.StatusResponse
	t := logins.Token()
	err := q.sendWithToken(ctx, t, compat.MethodStatus, new(pb.StatusRequest), &resp)
	if logins.NeedsLogin(err) {
		q.c.statusOwed.Store(true)
		logins.Expire(t.Serial())
	}
	header, missing := resp.Header, err != nil && !errclass.RefusedForAuth(err)
	if err != nil {
		header, err = q.emptyTxn(ctx, q.route)
	} else {
		conn.SetVersion(resp.Version)
		if resp.IsLearner {
			return q.result(health.NotVoter, header, nil)
		}
		// Servers before 3.6 do not check the token of a Status, so send a Txn to find out
		// whether it hangs. If it does and cannot be replaced, the member is asked again.
		if t.MayHang(conn.Opened()) && !compat.AtLeast(resp.Version, 3, 6, 0) {
			missing = stream.MayPass(q.sendWithToken(ctx, t, compat.MethodTxn, new(pb.TxnRequest), new(pb.TxnResponse)))
		}
	}
	result := q.result(health.Answered, header, err)
	result.StatusMissing = missing
	result.Leads = resp.Leader != 0 && resp.Leader == header.GetMemberId()
	return result
}

// sendWithToken makes a request with t, the client's token. If the request is late and t may be
// what hangs, it checks that the member answers without a token, and if so logs in again. It
// cancels the request only after that.
func (q *inquiry) sendWithToken(ctx context.Context, t *login.Token, method string, req, reply any) error {
	conn := q.route.Only
	if !t.MayHang(conn.Opened()) {
		// Leave out a stale token, for which etcd would log a warning.
		return q.send(ctx, balancer.Route{Only: conn, Anonymous: t.IsStale()}, method, req, reply)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(tokenTimeout+2*conn.Handshake(), func() {
		defer cancel()
		if header, err := q.c.newInquiry(q.route).emptyTxn(ctx, q.route); err == nil {
			q.c.cfg.Logins.Replace(ctx, t, conn, header.GetClusterId())
		}
	}).Stop()
	return q.send(ctx, balancer.Route{Only: conn}, method, req, reply)
}

// result reads the answer to a probe. success is the outcome if there is no error.
func (q *inquiry) result(success health.Outcome, h *pb.ResponseHeader, err error) health.Result {
	r := health.Result{Outcome: success, Sent: q.began, Took: q.took}
	if err == nil {
		r.Header = health.Header{Cluster: h.GetClusterId(), Member: h.GetMemberId(), Term: h.GetRaftTerm()}
		return r
	}
	r.Outcome, r.Err = outcomeOf(err), errclass.Sentinel(err)
	if r.Outcome == health.NoAnswer && q.conn == nil {
		r.Outcome = health.Unsupported // an interceptor did not let it out
	}
	return r
}

// outcomeOf returns what the failure of a probe says about its member. An error that has no case
// here gives Unsupported, which does not count against the member.
func outcomeOf(err error) health.Outcome {
	switch v := errclass.Inspect(err); {
	case errclass.Is(err, compat.ErrGRPCNotSupportedForLearner):
		return health.NotVoter
	case errclass.Is(err, rpctypes.ErrNoLeader):
		return health.Leaderless
	case v.Class == errclass.LeaderChange:
		return health.NewLeader
	case v.Expired, v.Class == errclass.Closed, errclass.Is(err, rpctypes.ErrTimeout):
		return health.NoAnswer
	case v.Class.Transient() && v.Class != errclass.StaleToken, v.Code == codes.Internal:
		return health.Failed
	default:
		return health.Unsupported
	}
}
