package transport

import (
	"cmp"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// resendDroppedFor is how long a write that raft drops unread is sent again. A
	// leadership transfer is given up after one election timeout.
	resendDroppedFor = 3 * time.Second
	// resendFor is how long a call that has no deadline is sent again. Its last
	// attempt may take 7 s more.
	resendFor = 10 * time.Second
	// moveLeaderAttempts leaves the members about half a second to say who leads.
	moveLeaderAttempts = 6
	// defaultReadAttempts is clientv3's default for MaxUnaryRetries.
	defaultReadAttempts = 100
)

// run makes the attempts that etcdx itself adds to one of clientv3's.
func (x *exchange) run() error {
	var r resender
	for {
		err := x.attempt()
		if err == nil || !x.watched() || x.abandoned || x.ctx.Err() != nil || !r.prepare(x, err) {
			return err
		}
		x.reportRetry(x.call.Conn(), err)
		if !retry.Sleep(x.ctx, r.backoff.Next()) {
			return status.FromContextError(x.ctx.Err()).Err()
		}
	}
}

// A resender has the rules for sending a call again that has failed.
type resender struct {
	backoff      retry.Backoff
	attempts     uint
	firstDropped time.Time
}

// prepare readies x for another attempt, and reports whether there is to be one.
func (r *resender) prepare(x *exchange, err error) bool {
	r.attempts++
	writes := x.route.Kind == balancer.Write || x.route.Kind == balancer.Grant
	noLeader := errclass.Is(err, rpctypes.ErrNoLeader)
	_, bounded := x.ctx.Deadline()
	switch {
	case !bounded && time.Since(x.began) >= resendFor, noLeader && stream.RequiresLeader(x.ctx):
		return false
	case writes && noLeader && x.call.AddedLeader():
		x.call.Refused()
		return true
	case writes && errclass.ProposalDropped(err):
		if r.firstDropped.IsZero() {
			r.firstDropped = time.Now()
		}
		x.call.Refused()
		return time.Since(r.firstDropped) < resendDroppedFor
	case x.route.Kind == balancer.MoveLeader && errclass.Is(err, rpctypes.ErrNotLeader):
		x.c.pool.AskStatus() // the leader is not known yet, or has changed
		return r.attempts < moveLeaderAttempts && len(x.c.endpoints()) > 1
	case writes:
		return false
	case errclass.Is(err, rpctypes.ErrFutureRev):
		return x.makeLinearizable()
	case x.method == compat.MethodTxn && memberFailed(err):
		// clientv3 repeats a Get, but takes every Txn for a write.
		return r.attempts < cmp.Or(x.c.cfg.MaxUnaryRetries, defaultReadAttempts)
	default:
		return false
	}
}

// makeLinearizable has a serializable read wait for its member to catch up. Its
// revision may have come from another member. It reports whether x was such a read.
func (x *exchange) makeLinearizable() bool {
	req, ok := x.original.restore()
	ranges := rangesIn(req)
	if !ok || !slices.ContainsFunc(ranges, (*pb.RangeRequest).GetSerializable) {
		return false
	}
	for _, r := range ranges {
		r.Serializable = false
	}
	x.req, x.route.Kind = req, kindOf(x.method, req)
	return true
}

// memberFailed reports whether err is about the member, so that another one, or
// the same one later, may answer.
func memberFailed(err error) bool {
	v := errclass.Inspect(err)
	return (v.Class == errclass.Unavailable || v.Class == errclass.LeaderChange) && !v.Expired
}

func (r *request) reportRetry(from *balancer.Conn, err error) {
	if !r.call.Internal {
		r.c.report(event.Event{Kind: event.CallRetried, Endpoint: endpointOf(from), Method: r.method, Err: err})
	}
}
