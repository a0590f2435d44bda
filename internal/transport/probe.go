package transport

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/mem"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/stream"
)

// tokenTimeout is how long a request with a token may take, on top of twice the
// connection's handshake, before the token is suspected of holding it up.
const tokenTimeout = time.Second

// quickHandshake is the longest for which one more round trip does not matter.
const quickHandshake = 100 * time.Millisecond

// probe implements balancer.Config.Probe.
func (c *Client) probe(ctx context.Context, conn *balancer.Conn, kind health.ProbeKind, sent func()) health.Result {
	select {
	case <-c.dialed:
	case <-ctx.Done():
		return health.Result{Outcome: health.NoAnswer}
	}
	p := &prober{c: c, conn: conn, route: balancer.Route{Only: conn, Anonymous: true}}
	p.opts = []grpc.CallOption{grpc.ForceCodecV2(sendNotifier{encoding.GetCodecV2(proto.Name), sent})}
	switch kind {
	case health.Identify:
		return p.identify(ctx)
	case health.Echo:
		err := p.send(ctx, p.route, healthpb.Health_Check_FullMethodName, new(healthpb.HealthCheckRequest), new(healthpb.HealthCheckResponse))
		if errclass.Inspect(err).Expired {
			return health.Result{Outcome: health.NoAnswer}
		}
		return health.Result{Outcome: health.Answered}
	default:
		p.route.RequireLeader = kind == health.ReadQuorum
		header, err := p.readQuorum(ctx)
		if err == nil && c.tokens.value() != "" && c.tokens.suspect.Swap(false) {
			// Behind a gateway, a restore brings no new connection to identify.
			go (&prober{c: c, conn: conn}).checkToken(c.lifetime, c.tokens.load(), header)
		}
		return p.result(health.Quorum, header, err)
	}
}

// A sendNotifier is the usual codec. gRPC marshals a request once it has a stream
// for it, which is the only sign that a call is not waiting for a free one.
type sendNotifier struct {
	encoding.CodecV2
	sent func()
}

func (n sendNotifier) Marshal(v any) (mem.BufferSlice, error) {
	n.sent()
	return n.CodecV2.Marshal(v)
}

// Name is empty so that the content type stays as on any other call.
func (sendNotifier) Name() string { return "" }

// A prober makes the requests of one probe.
type prober struct {
	c     *Client
	conn  *balancer.Conn // nil if any member will do
	route balancer.Route
	opts  []grpc.CallOption
}

var errNotRouted = errors.New("an interceptor kept the probe from its member")

func (p *prober) send(ctx context.Context, route balancer.Route, method string, req, reply any) error {
	call := balancer.NewInternalCall(ctx)
	err := p.c.invoke(call, route, method, req, reply, slices.Clip(p.opts)...)
	if p.conn != nil && call.Conn() != p.conn && (err == nil || refusedForAuth(err)) {
		return errNotRouted
	}
	return err
}

// readQuorum succeeds once the member has completed a quorum read and has touched
// its backend. It needs no token: etcd checks permission after the quorum read, so
// a refusal proves as much as a result. A refusal stops short of the backend and
// has no header, so an empty transaction follows it.
func (p *prober) readQuorum(ctx context.Context) (*pb.ResponseHeader, error) {
	began := time.Now()
	var resp pb.RangeResponse
	err := p.send(ctx, p.route, compat.MethodRange, errclass.ProbeRequest(), &resp)
	header, oneRequest := resp.Header, err == nil
	if refusedForAuth(err) {
		if header, err = p.emptyTxn(ctx, p.route); errclass.Of(err) == errclass.Denied || refusedForAuth(err) {
			err = nil // Config.Token is stale, or a gateway forbids transactions
		}
	}
	if err == nil && p.conn != nil && header.GetRevision() > 0 && header.GetClusterId() == p.c.pool.Cluster() {
		// A gateway may have sent the transaction to a member that lags.
		direct := !p.conn.Gateway()
		p.c.noteReading(stream.Cluster{
			ID: header.ClusterId, Term: header.RaftTerm, Revision: header.Revision, ReadAt: began, Linearizable: oneRequest || direct,
		})
	}
	return header, err
}

func (c *Client) noteReading(r stream.Cluster) {
	if old := c.reading.Load(); old == nil || r.ReadAt.After(old.ReadAt) {
		c.reading.CompareAndSwap(old, &r)
	}
}

func refusedForAuth(err error) bool {
	v := errclass.Inspect(err)
	return (v.Class == errclass.Denied || v.Class == errclass.StaleToken) && v.ServerText() != ""
}

// emptyTxn gets a response header, with no permission and no quorum.
func (p *prober) emptyTxn(ctx context.Context, route balancer.Route) (*pb.ResponseHeader, error) {
	var resp pb.TxnResponse
	err := p.send(ctx, route, compat.MethodTxn, new(pb.TxnRequest), &resp)
	return resp.Header, err
}

// identify finds out the member's cluster. It asks for the status first, because a
// learner refuses all else, and etcd's standard alert counts those refusals.
//
// It also checks the client's token. A simple token names a raft index, and a member
// waits until it has reached that. After a restore it would hold every call.
func (p *prober) identify(ctx context.Context) health.Result {
	t := p.c.tokens.load()
	var resp pb.StatusResponse
	hung, err := p.withToken(ctx, t, func(ctx context.Context, route balancer.Route) error {
		return p.send(ctx, route, compat.MethodStatus, new(pb.StatusRequest), &resp)
	})
	header := resp.Header
	if err == nil {
		p.conn.Server.Store(&balancer.Server{Member: header.GetMemberId(), Version: resp.Version})
		if resp.IsLearner {
			return p.result(health.NotVoter, header, nil)
		}
	}
	if err == nil && t != nil && t.value != "" {
		// Older servers give their status whatever the token.
		if p.conn.Handshake() > quickHandshake {
			p.c.tokens.suspect.Store(true) // for later, so as not to hold up writes
		} else {
			hung = p.tokenHangs(ctx, t)
		}
	}
	if hung {
		// Only a member that is up to date can tell a token from its future.
		var backoff stream.Backoff
		for header, err = p.readQuorum(ctx); errclass.Of(err) == errclass.LeaderChange; {
			if !stream.Sleep(ctx, backoff.Next(err, 0, maxResendBackoff)) {
				break
			}
			header, err = p.readQuorum(ctx)
		}
		if err == nil {
			p.checkToken(ctx, t, header)
		}
	} else if err != nil && ctx.Err() == nil {
		header, err = p.emptyTxn(ctx, p.route)
	}
	return p.result(health.Answered, header, err)
}

// checkToken replaces t if it hangs on a member that has just completed a quorum
// read, with this header.
func (p *prober) checkToken(ctx context.Context, t *token, header *pb.ResponseHeader) {
	if t == nil || t.value == "" || t.cluster != 0 && t.cluster != cmp.Or(header.GetClusterId(), t.cluster) {
		return
	}
	if p.tokenHangs(ctx, t) {
		login := &pb.AuthenticateRequest{Name: t.name, Password: t.password}
		if p.send(ctx, balancer.Route{Only: p.conn}, compat.MethodAuthenticate, login, new(pb.AuthenticateResponse)) != nil {
			p.c.tokens.void(t)
		}
	}
}

func (p *prober) tokenHangs(ctx context.Context, t *token) bool {
	hung, _ := p.withToken(ctx, t, func(ctx context.Context, route balancer.Route) error {
		_, err := p.emptyTxn(ctx, route)
		return err
	})
	return hung
}

// withToken makes a request with the client's token, and cancels it if it hangs.
func (p *prober) withToken(ctx context.Context, t *token, send func(context.Context, balancer.Route) error) (hung bool, err error) {
	if t == nil || t.value == "" {
		return false, send(ctx, p.route)
	}
	// A deadline would reach the server, which counts it as a failure.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	timer := time.AfterFunc(tokenTimeout+2*p.conn.Handshake(), cancel)
	err = send(ctx, balancer.Route{Only: p.conn})
	return !timer.Stop() && err != nil, err
}

// result reads the answer to a probe. success is the outcome if there is no error.
func (p *prober) result(success health.Outcome, header *pb.ResponseHeader, err error) health.Result {
	if errors.Is(err, errNotRouted) {
		header = nil // it may be another member's
	}
	r := health.Result{Cluster: header.GetClusterId(), Member: header.GetMemberId(), Err: errclass.Sentinel(err)}
	switch v := errclass.Inspect(err); {
	case err == nil:
		r.Outcome = success
	case errclass.Is(err, compat.ErrGRPCNotSupportedForLearner):
		r.Outcome = health.NotVoter
	case errclass.Is(err, rpctypes.ErrNoLeader):
		r.Outcome = health.Leaderless
	case v.Class == errclass.LeaderChange:
		r.Outcome = health.NewLeader
	case errclass.Is(err, rpctypes.ErrTimeout):
		r.Outcome = health.TimedOut
	case v.Expired || v.Class == errclass.Closed:
		r.Outcome = health.NoAnswer
	case v.Class.Transient() && v.Class != errclass.StaleToken:
		r.Outcome = health.Failed
	default:
		r.Outcome = health.Unsupported
	}
	return r
}
