package transport

import (
	"errors"
	"fmt"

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

// quorumError describes each member. last is the latest failure of a quorum read,
// or nil. It stands for each member that has no cause of its own.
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
		if eps[i].Status.Err == nil {
			eps[i].Status.Err = last
		}
	}
	return c.front.QuorumError(h, eps)
}
