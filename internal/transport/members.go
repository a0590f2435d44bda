package transport

import (
	"errors"
	"fmt"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
)

// A Member is what is known of one endpoint. The root package documents it.
type Member struct {
	Endpoint string
	health.Status
}

// Members returns the state of each endpoint, with no I/O.
func (c *Client) Members() []Member {
	if c.conn.Load() == nil {
		return nil // a client that is embedded in a server has no endpoints
	}
	names := c.endpoints()
	eps, _ := c.pool.Endpoints()
	members := make([]Member, len(names))
	for i, name := range names {
		members[i].Endpoint = displayName(name)
		if len(eps) == len(names) { // else there is no balancer, or SetEndpoints came between
			members[i].Status = c.statusOf(name, eps[i])
		}
	}
	return members
}

func (c *Client) statusOf(name string, ep balancer.Endpoint) health.Status {
	s := ep.Status
	if s.State == health.Unreachable {
		why := c.endpointError(name, ep)
		s.Err = &safeError{why.Text(), why.Err}
	}
	s.Err = c.sanitize(s.Err)
	return s
}

// quorumError describes each member. last is the latest failure of a quorum read,
// or nil. It stands for each member that has no cause of its own.
func (c *Client) quorumError(h errclass.Heading, last error) error {
	members := c.Members()
	closed := errors.Is(h.Stopped, errclass.ErrClientClosed)
	if closed {
		last = h.Stopped
	} else if last = errclass.Sentinel(last); !c.balanced {
		if down := latestFailure(c.conn.Load()); down != nil {
			last = &safeError{cause.Escape(cause.Describe(down)), down}
		}
	}
	if last != nil && !closed && len(members) > 1 {
		last = fmt.Errorf("%w; %s", last, sharedCauseHint)
	}
	last = c.sanitize(last)
	for i := range members {
		if members[i].Err == nil {
			members[i].Err = last
		}
	}
	h.Subject = errclass.NoQuorum
	return c.errors.Quorum(h, members)
}
