package transport

import (
	"cmp"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// resendDroppedFor is how long a write that raft drops unread is sent again. raft drops
	// writes during a leadership transfer, and gives a transfer up after one election timeout.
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
func (x *invocation) run() error {
	var r resender
	for {
		err := x.attempt()
		switch {
		case err == nil || !x.watched() || x.abandoned || x.ctx.Err() != nil:
			return err
		case x.route.Serializable && errclass.Is(err, rpctypes.ErrFutureRev):
			return x.awaitRevision(err)
		}
		if again := r.prepare(x, err); !again {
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
func (r *resender) prepare(x *invocation, err error) bool {
	r.attempts++
	_, bounded := x.ctx.Deadline()
	switch {
	case !bounded && time.Since(x.began) >= resendFor:
		return false
	case errclass.Is(err, rpctypes.ErrNoLeader) && stream.RequiresLeader(x.ctx):
		return false
	case x.route.Kind.IsWrite():
		return r.prepareWrite(x, err)
	case x.route.Kind == balancer.MoveLeader && errclass.Is(err, rpctypes.ErrNotLeader):
		x.c.pool.AskStatus() // the leader is not known yet, or has changed
		return r.attempts < moveLeaderAttempts && len(x.c.endpoints()) > 1
	case x.method == compat.MethodTxn && memberFailed(err), x.method == compat.MethodRange && proxiedElection(err):
		// clientv3 would not repeat these reads. It takes every Txn for a write, and repeats a
		// Get only by its status code, which grpc-proxy loses.
		return r.attempts < cmp.Or(x.c.cfg.MaxUnaryRetries, defaultReadAttempts)
	default:
		return false
	}
}

// prepareWrite is prepare for a write, which is sent again only if it was refused unread.
func (r *resender) prepareWrite(x *invocation, err error) bool {
	switch {
	case errclass.Is(err, rpctypes.ErrNoLeader) && x.call.AddedLeader():
		return true
	case errclass.ProposalDropped(err):
		if r.firstDropped.IsZero() {
			r.firstDropped = time.Now()
		}
		return time.Since(r.firstDropped) < resendDroppedFor
	default:
		return false
	}
}

// awaitRevision repeats a serializable read as a linearizable one, which waits for its member to
// catch up. The revision may have come from another member. If the member cannot serve that
// read, as without a quorum, it returns the original refusal.
func (x *invocation) awaitRevision(refusal error) error {
	req := x.originalRequest()
	for r := range rangesIn(req) {
		if r != nil {
			r.Serializable = false
		}
	}
	x.reportRetry(x.call.Conn(), refusal)
	x.req, x.route.Serializable, x.route.RequireLeader = req, false, true
	if err := x.attempt(); !memberFailed(err) {
		return err
	}
	return refusal
}

// memberFailed reports whether err is about the member, so that another one, or
// the same one later, may answer.
func memberFailed(err error) bool {
	v := errclass.Inspect(err)
	return (v.Class == errclass.Unavailable || v.Class == errclass.LeaderChange) && !v.Expired
}

// proxiedElection reports whether err is about an election, but has lost its code, as all
// errors do in grpc-proxy.
func proxiedElection(err error) bool {
	return errclass.Of(err) == errclass.LeaderChange && status.Code(err) == codes.Unknown
}

func (x *invocation) reportRetry(from *balancer.Conn, err error) {
	if !x.call.Internal {
		x.c.front.Publish(event.CallRetried, endpointOf(from), x.method, err)
	}
}
