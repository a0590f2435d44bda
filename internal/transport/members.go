package transport

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
)

// EndpointStates returns the state of each endpoint, in the order given. It does no I/O.
func (c *Client) EndpointStates() []balancer.Endpoint {
	if c.conn.Load() == nil {
		return nil // a client that is embedded in a server has no endpoints
	}
	names := c.endpoints()
	eps, _ := c.pool.Endpoints()
	if len(eps) != len(names) { // there is no balancer, or SetEndpoints came between
		eps = make([]balancer.Endpoint, len(names))
	}
	return withNames(eps, names)
}

// withNames gives eps the program's names. The balancer learns those only some time after
// SetEndpoints, and never on a connection that clientv3 makes for one call.
func withNames(eps []balancer.Endpoint, names []string) []balancer.Endpoint {
	if len(eps) == len(names) {
		for i, name := range names {
			eps[i].Name = name
		}
	}
	return eps
}

// CheckQuorum returns nil once a member has completed a quorum read that began
// after it was called.
func (c *Client) CheckQuorum(ctx context.Context) error {
	if c.conn.Load() == nil {
		return checkEmbedded(ctx, c.cli.Load())
	}
	switch proved, last := c.AwaitQuorum(ctx); {
	case proved:
		return nil
	case errclass.Of(last) == errclass.Closed:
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

// quorumError describes each member. last is the latest failure of a quorum read, or nil. It is
// given as the cause for each member that has none of its own.
func (c *Client) quorumError(h errclass.Heading, last error) error {
	eps := c.EndpointStates()
	last = errclass.Sentinel(last)
	if !c.balanced {
		if down := latestFailure(c.conn.Load()); down != nil {
			last = cause.Reword(down, cause.Describe(down))
		}
	}
	switch {
	case errors.Is(h.Stopped, errclass.ErrClientClosed):
		last = h.Stopped
	case last != nil && len(eps) > 1:
		last = fmt.Errorf("%w; %s", last, cause.SharedHint)
	}
	for i := range eps {
		if eps[i].Report.Err == nil {
			eps[i].Report.Err = last
		}
	}
	return c.front.QuorumError(h, eps)
}
