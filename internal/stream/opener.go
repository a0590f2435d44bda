package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/event"
)

// An Opener opens streams to etcd. It chooses the member and handles the login.
// No method blocks.
type Opener interface {
	// NewAttempt prepares to open one stream. prev is the attempt that this one
	// replaces or runs beside, or nil. The new attempt stays in prev's cluster,
	// and goes to another member if that could help.
	NewAttempt(prev Attempt, req Request) Attempt
	// AllowHedge takes one stream from the client's budget for streams that are
	// opened beside one that is only late. It reports false if none is left.
	AllowHedge() bool
	// Cluster returns the latest reading from the cluster that the client uses.
	Cluster() Reading
	// Report publishes an event. If a is not nil, its endpoint and method are filled in.
	Report(a Attempt, kind event.Kind, err error)
}

// A Request describes a stream to open.
type Request struct {
	// Method is the full gRPC name.
	Method string
	// Notify is told of trouble that does not end the attempt. It is called
	// under no lock, from any goroutine, and must not block. It gets:
	//
	//   - ErrMove, at growing intervals, for as long as that holds;
	//   - the error of each login that failed inside Open and will be retried,
	//     and nil when a login has succeeded, which takes a leader.
	Notify func(error)
}

// ErrMove means that a stream's member looks bad and another is healthy. The
// stream is left open, since it may still work.
var ErrMove = errors.New("etcdx: moving to a healthy member")

// ErrSilent is ErrMove for a member that sends nothing at all. The other may have no leader.
var ErrSilent = fmt.Errorf("%w, from one that is silent", ErrMove)

// An Attempt is one gRPC stream, from before it opens until it has ended. Its
// methods are safe for concurrent use.
type Attempt interface {
	// Open waits for a connection, logs in if the client has no usable token, and
	// opens the stream. Call it once. The stream has ctx's metadata, and ends with
	// ctx, which the caller must cancel in the end.
	//
	// Open and RecvMsg fail with an error that matches errclass.ErrClusterChanged
	// once the client has left the cluster in which this attempt or an earlier
	// one got a response. To go on in the new cluster, start over with no prev.
	Open(ctx context.Context) (grpc.ClientStream, error)
	// Waiting reports whether Open is still waiting for a connection.
	Waiting() bool
	// Receiving reports whether a large message is arriving on the stream's
	// connection, so that silence says nothing against the stream.
	Receiving() bool
	// Version returns the release of etcd that the stream's member runs, or "" if that
	// is unknown.
	Version() string
	// Failed returns what to do about err, which is from Open, from the stream, or the
	// reason for which the server refused one request on it. After Login the next attempt
	// logs in again, and after NoLeader it waits for a member that has one.
	Failed(err error) Action
	// Call makes a unary call on the open stream's connection, with the client's
	// token, which it renews once if that is stale. Behind a gateway, another member than
	// the stream's may answer.
	Call(ctx context.Context, method string, req, reply any) error
}

// A Reading is what a quorum read has shown. While a stream is open there is
// one about every two seconds, and one on each new connection. With member
// health off, and on a plain clientv3 client, all fields stay zero.
type Reading struct {
	// ID is the cluster's ID. Unlike the rest, it may be known before any read.
	ID uint64
	// Term is the raft term in the read's header.
	Term uint64
	// Revision is one that the store had reached when the read returned.
	Revision int64
	// ReadAt is when the read was sent.
	ReadAt time.Time
	// Linearizable is set if Revision covers all that was committed before
	// ReadAt. Only then can it prove that history was rolled back.
	Linearizable bool
	// ProvesTerm is set if Term is from the very request that took the quorum, so that
	// nothing had been committed in a later term at ReadAt. A second request may reach
	// a deposed leader, behind a gateway that has not been recognized yet.
	ProvesTerm bool
}

// ErrReadRefused means that a quorum read cannot be had at all, as when a gateway
// forbids it.
var ErrReadRefused = errors.New("etcdx: the quorum read was refused")
