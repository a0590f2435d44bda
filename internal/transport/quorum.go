package transport

import (
	"context"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

// A quorum check asks again while it waits, since its first read may be on a member that
// hangs. The gaps grow between these limits.
const minQuorumGap, maxQuorumGap = 100 * time.Millisecond, time.Second

// readQuorum is the one proof of a quorum, for probes, CheckQuorum and leases alike. It
// needs no permission: etcd checks that after the quorum read, so a refusal proves as
// much as a result. A refusal has no header, so a second request follows it.
func (p *prober) readQuorum(ctx context.Context) (*pb.ResponseHeader, error) {
	header, err := p.readLinearizable(ctx)
	// exact is set if the header is from the very member that proved the quorum. A
	// second request may reach one that lags, or a deposed leader.
	exact, provesTerm := true, header.GetRevision() > 0
	switch proved := err == nil || errclass.RefusedForAuth(err); {
	case !proved:
		return nil, err
	case header.GetRevision() > 0:
	case p.forLease && err != nil:
		header, err = p.readExactly(ctx)
	case !p.forLease:
		header, err = p.touchBackend(ctx)
		exact = p.route.Only != nil && !p.route.Only.Gateway()
	}
	if err == nil {
		reading := readingOf(header, p.began, exact)
		reading.ProvesTerm = provesTerm
		p.c.noteReading(reading)
	}
	return header, err
}

// readLinearizable counts a range that is empty, and as a rule sends no token. But under a
// client certificate such a request runs as the user that the certificate names, and etcd
// logs an error if there is none. There it lists the members, or else sends the token.
func (p *prober) readLinearizable(ctx context.Context) (*pb.ResponseHeader, error) {
	route, t := p.route, p.c.tokens.load()
	if route.Anonymous && p.c.hasTwoIdentities() {
		if p.c.tokens.logins.Load() == 0 {
			return p.listMembers(ctx, route) // only the login in New waits for this
		}
		if listsWithQuorum(route.Only) {
			if header, err := p.listMembers(ctx, route); header != nil || err != nil {
				return header, err
			}
		}
		route.Anonymous = false
	}
	var resp pb.RangeResponse
	err := p.send(ctx, route, compat.MethodRange, errclass.ProbeRequest(), &resp)
	// A refusal of no token at all means that auth has been turned on.
	needsToken := p.c.needsLogin(err) || errclass.RefusedForAuth(err) && !t.isSet()
	if !route.Anonymous && needsToken {
		p.c.renewInBackground(t)
	}
	return resp.Header, err
}

func (c *Client) renewInBackground(refused *token) {
	if news := c.tokens.expire(refused); news {
		go func() { _ = c.ensureToken(c.lifetime, login{name: refused.name, password: refused.password}) }()
	}
}

// hasTwoIdentities reports whether the client has a password, and may show a certificate.
func (c *Client) hasTwoIdentities() bool {
	if c.cfg.Password == "" || !c.pool.Secured() {
		return false
	}
	tls := c.cfg.TLS
	if tls == nil {
		return len(c.cfg.DialOptions) > 0 // which may hold credentials
	}
	return len(tls.Certificates) > 0 || tls.GetClientCertificate != nil
}

// listMembers needs no permission, but grpc-proxy answers it itself, with no header.
func (p *prober) listMembers(ctx context.Context, route balancer.Route) (*pb.ResponseHeader, error) {
	var resp pb.MemberListResponse
	err := p.send(ctx, route, compat.MethodMemberList, &pb.MemberListRequest{Linearizable: true}, &resp)
	return resp.Header, err
}

// listsWithQuorum reports whether conn's member is known to ask a quorum for a
// linearizable MemberList, which etcd 3.4 does not. conn may be nil.
func listsWithQuorum(conn *balancer.Conn) bool {
	return conn != nil && compat.AtLeast(conn.Version(), 3, 5, 0)
}

// touchBackend goes as far as a read would have, so that a locked backend shows.
func (p *prober) touchBackend(ctx context.Context) (*pb.ResponseHeader, error) {
	header, err := p.emptyTxn(ctx, p.route)
	if errclass.Of(err) == errclass.Denied || errclass.RefusedForAuth(err) {
		return nil, nil // Config.Token is stale, or a gateway forbids transactions
	}
	return header, err
}

// readExactly gets a header from a request that proves a quorum by itself, because a
// lease's deadline rests on its term. A MemberList does. On etcd 3.4 it counts only
// because a read has just been refused on the same connection, provided that this leads
// to one member.
//
// Where that cannot be trusted, is forbidden or has no header, it sends a Txn that holds
// only an empty Txn. That needs no permission and changes nothing, but etcd takes it for
// a write, so it is committed on every version and through any proxy.
func (p *prober) readExactly(ctx context.Context) (*pb.ResponseHeader, error) {
	route := balancer.Route{Only: p.conn, RequireLeader: true}
	if p.conn != nil && (!p.conn.Gateway() || listsWithQuorum(p.conn)) {
		header, err := p.listMembers(ctx, route)
		p.c.listsFirst.Store(header != nil && listsWithQuorum(p.conn))
		if header != nil || err != nil && !p.c.refusedForGood(err) {
			return header, err
		}
	}
	var resp pb.TxnResponse
	nested := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: new(pb.TxnRequest)}}
	err := p.send(ctx, route, compat.MethodTxn, &pb.TxnRequest{Success: []*pb.RequestOp{nested}}, &resp)
	return resp.Header, err
}

func (c *Client) refusedForGood(err error) bool {
	return stream.ActionFor(err, c.needsLogin(err)) == stream.Fatal
}

func readingOf(h *pb.ResponseHeader, sent time.Time, exact bool) stream.Cluster {
	return stream.Cluster{ID: h.GetClusterId(), Term: h.GetRaftTerm(), Revision: h.GetRevision(), ReadAt: sent, Linearizable: exact}
}

// noteReading keeps r if it is the latest from the client's cluster.
func (c *Client) noteReading(r stream.Cluster) {
	if r.Revision == 0 || r.ID != c.pool.Cluster() { // MemberList gives no revision
		return
	}
	if old := c.reading.Load(); old == nil || r.ReadAt.After(old.ReadAt) {
		c.reading.CompareAndSwap(old, &r)
	}
}

// Cluster implements stream.Opener.
func (c *Client) Cluster() stream.Cluster {
	id := c.pool.Cluster()
	if r := c.reading.Load(); r != nil && r.ID == id {
		return *r
	}
	return stream.Cluster{ID: id}
}

// QuorumRead makes one quorum read now, on any good member, and is for leases. The error
// matches stream.ErrReadRefused if another attempt would fail in the same way.
func (c *Client) QuorumRead(ctx context.Context) (stream.Cluster, error) {
	p := &prober{c: c, route: balancer.Route{Kind: balancer.Read, RequireLeader: true}, forLease: true, began: time.Now()}
	header, err := p.readForLease(ctx)
	switch {
	case err == nil && !admits(c.pool.Cluster(), header.GetClusterId()):
		return stream.Cluster{}, errStrayMember
	case err == nil:
		return readingOf(header, p.began, true), nil
	case c.refusedForGood(err):
		return stream.Cluster{}, fmt.Errorf("%w: %w", stream.ErrReadRefused, err)
	default:
		return stream.Cluster{}, err
	}
}

// readForLease is readQuorum, but skips the Range that a user is likely to be refused.
// A second round trip would halve the delay that a lease survives.
func (p *prober) readForLease(ctx context.Context) (*pb.ResponseHeader, error) {
	if p.c.listsFirst.Load() {
		header, err := p.listMembers(ctx, p.route)
		if header != nil && listsWithQuorum(p.conn) || memberFailed(err) {
			return header, err
		}
		p.c.listsFirst.Store(false)
		p.conn = nil
	}
	return p.readQuorum(ctx)
}

// CheckQuorum returns nil once a member has completed a quorum read that began
// after it was called.
func (c *Client) CheckQuorum(ctx context.Context) error {
	if c.conn.Load() == nil {
		return checkEmbedded(ctx, c.cli.Load())
	}
	c.takeBackToken()
	var last error
	_, err := retry.Race(ctx, retry.Policy{
		Gap:     func(elapsed time.Duration) time.Duration { return min(max(elapsed, minQuorumGap), maxQuorumGap) },
		Backoff: retry.Backoff{Min: minQuorumGap, Max: maxQuorumGap},
		Retryable: func(err error) bool {
			if !errclass.Inspect(err).Expired {
				last = err
			}
			return errclass.Of(err) != errclass.Closed
		},
	}, func(ctx context.Context) (*pb.ResponseHeader, error) {
		p := &prober{c: c, route: balancer.Route{Kind: balancer.Read, Anonymous: true, RequireLeader: true}, began: time.Now()}
		return p.readQuorum(ctx)
	})
	switch {
	case err == nil:
		return nil
	case errclass.Of(err) == errclass.Closed:
		return c.quorumError(errclass.Heading{Stopped: errclass.ErrClientClosed}, nil)
	default:
		return c.quorumError(errclass.Heading{Stopped: ctx.Err()}, last)
	}
}

// checkEmbedded is CheckQuorum for a client that calls its server directly.
func checkEmbedded(ctx context.Context, cli *clientv3.Client) error {
	_, err := cli.Get(ctx, string(errclass.ProbeRequest().Key), clientv3.WithCountOnly())
	if errclass.RefusedForAuth(err) {
		return nil
	}
	return errclass.Wrap(err)
}
