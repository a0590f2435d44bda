package transport

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

// tokenTimeout is how long a request with a token may take, on top of twice the
// connection's handshake, before the token is suspected of holding it up.
const tokenTimeout = time.Second

var errNotRouted = errors.New("an interceptor kept the probe from its member")

// A prober makes the requests of one probe or quorum read.
type prober struct {
	c     *Client
	route balancer.Route
	// forLease is set if a lease's deadline will rest on the result.
	forLease bool

	began time.Time
	took  time.Duration  // until the first answer
	conn  *balancer.Conn // that got the first request, or nil
}

// probe implements balancer.Config.Probe.
func (c *Client) probe(ctx context.Context, conn *balancer.Conn, q balancer.Question) health.Result {
	select {
	case <-c.dialed:
	case <-ctx.Done():
		return health.Result{}
	}
	c.takeBackToken()
	p := &prober{c: c, route: balancer.Route{Only: conn, Anonymous: true, RequireLeader: q == balancer.ReadQuorum}, began: time.Now()}
	switch q {
	case balancer.Status:
		return p.status(ctx)
	case balancer.Echo:
		err := p.send(ctx, p.route, healthpb.Health_Check_FullMethodName, new(healthpb.HealthCheckRequest), new(healthpb.HealthCheckResponse))
		if p.conn == nil || errclass.Inspect(err).Expired {
			return health.Result{}
		}
		return health.Result{Outcome: health.Answered} // a refusal is an answer too
	default:
		header, err := p.readQuorum(ctx)
		return p.result(health.Quorum, header, err)
	}
}

func (p *prober) send(ctx context.Context, route balancer.Route, method string, req, reply any) (err error) {
	c := p.c
	if route.RequireLeader && !c.balanced {
		ctx = clientv3.WithRequireLeader(ctx) // there is no picker to add it
	}
	call := balancer.NewInternalCall(ctx)
	if p.forLease && c.auth != nil { // a plain clientv3 client would log in for each stream
		err = c.invokeAsStream(call, route, method, req, reply)
	} else {
		err = c.invoke(call, route, method, req, reply, grpc.WaitForReady(true))
	}
	if p.conn == nil {
		p.took, p.conn = time.Since(p.began), call.Conn()
	}
	if route.Only != nil && call.Conn() != route.Only && (err == nil || errclass.RefusedForAuth(err)) {
		return errNotRouted
	}
	return err
}

// emptyTxn gets a response header, with no permission and no quorum.
func (p *prober) emptyTxn(ctx context.Context, route balancer.Route) (*pb.ResponseHeader, error) {
	var resp pb.TxnResponse
	err := p.send(ctx, route, compat.MethodTxn, new(pb.TxnRequest), &resp)
	return resp.Header, err
}

// status finds out the member's cluster, and whether it leads. It asks for the status
// first, because a learner refuses all else, and etcd's standard alert counts those refusals.
func (p *prober) status(ctx context.Context) health.Result {
	c, conn, t := p.c, p.route.Only, p.c.tokens.load()
	if c.tokens.logins.Load() == 0 && c.cfg.Password != "" {
		// The status would be refused, and the first login is waiting for the cluster's ID.
		c.statusOwed.Store(true)
		header, err := p.emptyTxn(ctx, p.route)
		return p.result(health.Answered, header, err)
	}

	var resp pb.StatusResponse
	hung, err := p.withToken(ctx, t, func(ctx context.Context, route balancer.Route) error {
		return p.send(ctx, route, compat.MethodStatus, new(pb.StatusRequest), &resp)
	})
	if err != nil {
		if c.needsLogin(err) {
			c.statusOwed.Store(true)
			c.tokens.expire(t)
		}
		if hung {
			p.replaceIfHanging(ctx, t)
		}
		header, err := p.emptyTxn(ctx, p.route)
		return p.result(health.Answered, header, err)
	}

	member, isNew := resp.GetHeader().GetMemberId(), conn.Version() == ""
	conn.SetVersion(resp.Version)
	if resp.IsLearner {
		return p.result(health.NotVoter, resp.Header, nil)
	}
	// Older servers give their status whatever the token.
	if isNew && t.isSet() && !compat.AtLeast(resp.Version, 3, 6, 0) {
		hung = p.hangs(ctx, t)
	}
	if hung {
		p.replaceIfHanging(ctx, t)
	}
	result := p.result(health.Answered, resp.Header, nil)
	result.Leads = member != 0 && member == resp.Leader
	return result
}

// replaceIfHanging logs in again if t hangs on a member that is up to date. A simple token
// names a raft index, and a member waits until it has reached that. After a restore it
// would hold every call.
func (p *prober) replaceIfHanging(ctx context.Context, t *token) {
	var backoff retry.Backoff
	header, err := p.readQuorum(ctx)
	for errclass.Of(err) == errclass.LeaderChange && retry.Sleep(ctx, backoff.Next()) {
		header, err = p.readQuorum(ctx)
	}
	// The password goes only to the cluster that has had it before.
	if err != nil || !admits(t.cluster, header.GetClusterId()) {
		return
	}
	if hung := p.hangs(ctx, t); !hung {
		return
	}
	_, _, err = p.c.authenticate(balancer.NewInternalCall(ctx), balancer.Route{Only: p.route.Only}, t.name, t.password)
	if unlessAuthIsOff(err) != nil {
		p.c.tokens.void(t)
	}
}

func (p *prober) hangs(ctx context.Context, t *token) bool {
	hung, _ := p.withToken(ctx, t, func(ctx context.Context, route balancer.Route) error {
		_, err := p.emptyTxn(ctx, route)
		return err
	})
	return hung
}

// withToken makes a request with the client's token, and cancels it if it hangs.
func (p *prober) withToken(ctx context.Context, t *token, send func(context.Context, balancer.Route) error) (hung bool, err error) {
	if !t.isSet() || t.needsRenewal() && !t.expires.IsZero() { // a JWT cannot hang
		return false, send(ctx, p.route)
	}
	brief, cancel := retry.CancelAfter(ctx, tokenTimeout+2*p.route.Only.Handshake())
	defer cancel()
	err = send(brief, balancer.Route{Only: p.route.Only})
	return err != nil && brief.Err() != nil && ctx.Err() == nil, err
}

// result reads the answer to a probe. success is the outcome if there is no error.
func (p *prober) result(success health.Outcome, header *pb.ResponseHeader, err error) health.Result {
	r := health.Result{Outcome: success, Sent: p.began, Took: p.took}
	if err == nil {
		r.Header = senderOf(header)
		return r
	}
	r.Outcome, r.Err = outcomeOf(err), errclass.Sentinel(err)
	if r.Outcome == health.NoAnswer && p.conn == nil {
		r.Outcome = health.Unsupported // an interceptor did not let it out
	}
	return r
}

// outcomeOf returns what the failure of a probe says about its member.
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
