package stream

import (
	"errors"
	"io"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx/internal/errclass"
)

// An Action is what to do about a stream that has failed.
type Action int

// The actions.
const (
	// Retry means that another stream may work.
	Retry Action = iota
	// Login is Retry for a stale token: the next stream logs in again. It only
	// concerns new requests, so running watches need not leave their stream.
	Login
	// NoLeader is Retry for a member that has no leader.
	NoLeader
	// Closed means that the client has been closed.
	Closed
	// Fatal means that another stream is likely to fail in the same way. clientv3 ends its
	// watches on such an error too. Leases try again all the same.
	Fatal
)

// Retries reports whether a calls for another stream.
func (a Action) Retries() bool { return a < Closed }

// MayPass reports whether err is a failure of the member or the link, and says nothing against
// the request. It is false for nil.
func MayPass(err error) bool { return err != nil && ActionFor(err, false).Retries() }

// ActionFor returns the action for err. The same answer holds on opening and in
// mid-stream. needsLogin says whether a new login could mend err.
func ActionFor(err error, needsLogin bool) Action {
	v := errclass.Inspect(err)
	switch {
	case needsLogin:
		return Login
	case v.Class == errclass.Closed:
		return Closed
	case v.Class == errclass.StaleToken:
		return Fatal
	case errclass.Is(err, rpctypes.ErrNoLeader):
		return NoLeader
	case v.Class == errclass.Canceled, v.Class == errclass.DeadlineExceeded:
		return Retry // from a server that is stopping, or from an interceptor
	case v.Class.Transient(), errors.Is(err, io.EOF), errors.Is(err, ErrMove):
		return Retry
	case v.Code == codes.Unavailable, v.Code == codes.Internal:
		return Retry // as in clientv3, whatever the text
	default:
		return Fatal
	}
}
