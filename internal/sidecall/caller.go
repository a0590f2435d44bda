// Package sidecall makes the requests with which etcdx finds out about the cluster: the
// probes of each member, and the quorum read. One that fails or is late ends nothing. It
// is only reported to whoever asked.
//
// A quorum read gives a reading: the cluster's ID, term and revision, and when the read was
// sent. Probes, leases, recipes and CheckQuorum share readings. Each caller says how recent a
// reading it needs. It gets the latest if that is recent enough, and otherwise joins a read in
// flight or starts one. While a stream is open its probes give a reading every two seconds,
// which is enough for most.
//
// The balancer decides when to probe, and package health what the answers mean.
package sidecall

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/login"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

// An Invoker makes one attempt at a call.
type Invoker func(ctx context.Context, route balancer.Route, method string, req, reply any) error

// Config connects a Caller to the rest of the client.
type Config struct {
	// Invoke waits for a connection. InvokeAsStream also logs in if the token is stale,
	// and passes by the program's unary interceptors.
	Invoke, InvokeAsStream Invoker
	Logins                 *login.Keeper
	// Cluster returns the ID of the client's cluster, or zero.
	Cluster func() uint64
	// Serves reports whether cli is the Caller's client.
	Serves func(cli *clientv3.Client) bool
}

// A Caller makes one client's side calls.
type Caller struct {
	cfg Config
	// latest is the reading with a revision that was sent last, or nil.
	latest atomic.Pointer[stream.Reading]
	reads  retry.Shared[stream.Reading]
	// statusOwed is set while a member may have gone unasked for its status, for want of a token.
	statusOwed  atomic.Bool
	certificate certificateCheck
	// listsFirst is set while QuorumRead should start with a MemberList, because the user is
	// likely to be refused a Range.
	listsFirst atomic.Bool
}

// New returns a Caller that has no reading yet.
func New(cfg Config) *Caller {
	c := &Caller{cfg: cfg, reads: retry.Shared[stream.Reading]{Spacing: readSpacing}}
	c.statusOwed.Store(cfg.Logins.HasPassword())
	c.listsFirst.Store(cfg.Logins.HasPassword())
	return c
}

type callerKey struct{}

// NewContext returns the context for the Caller's client, in which Of finds it.
func (c *Caller) NewContext(ctx context.Context) context.Context {
	return context.WithValue(ctx, callerKey{}, c)
}

// Of returns the Caller of a client that etcdx has made.
func Of(cli *clientv3.Client) (*Caller, bool) {
	if cli.Ctx() == nil {
		return nil, false
	}
	// Another client may have been given this one's context.
	if c, ok := cli.Ctx().Value(callerKey{}).(*Caller); ok && c.cfg.Serves(cli) {
		return c, true
	}
	return nil, false
}

// ClusterID asks any member which cluster it is in. That takes no permission and no quorum.
func (c *Caller) ClusterID(ctx context.Context) (uint64, error) {
	header, err := c.newInquiry(balancer.Route{}).emptyTxn(ctx, balancer.Route{})
	return header.GetClusterId(), err
}

var errNotRouted = errors.New("an interceptor kept the probe from its member")

// An inquiry is the requests of one probe or quorum read.
type inquiry struct {
	c      *Caller
	invoke Invoker
	route  balancer.Route
	began  time.Time

	// These are zero until a request has reached a connection.
	conn *balancer.Conn
	took time.Duration // until that request returned
}

func (c *Caller) newInquiry(route balancer.Route) *inquiry {
	return &inquiry{c: c, invoke: c.cfg.Invoke, route: route, began: time.Now()}
}

func (q *inquiry) send(ctx context.Context, route balancer.Route, method string, req, reply any) error {
	call := balancer.NewInternalCall(ctx)
	err := q.invoke(call, route, method, req, reply)
	if q.conn == nil {
		q.took, q.conn = time.Since(q.began), call.Conn()
	}
	astray := route.Only != nil && call.Conn() != route.Only
	if astray && wasServed(err) {
		return errNotRouted
	}
	return err
}

// wasServed reports whether etcd has worked on a request. It checks permissions last, so
// a refusal of the user proves as much as a result.
func wasServed(err error) bool { return err == nil || errclass.RefusedForAuth(err) }

// emptyTxn gets a response header, with no permission and no quorum.
func (q *inquiry) emptyTxn(ctx context.Context, route balancer.Route) (*pb.ResponseHeader, error) {
	var resp pb.TxnResponse
	err := q.send(ctx, route, compat.MethodTxn, new(pb.TxnRequest), &resp)
	return resp.Header, err
}
