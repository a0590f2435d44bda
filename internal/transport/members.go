package transport

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
)

const (
	// A quorum check asks again while it waits, since its first read may be on a
	// member that hangs. The gaps double between these limits.
	firstQuorumGap = 100 * time.Millisecond
	maxQuorumGap   = time.Second
	// maxQuorumReads is how many of those may be out at once.
	maxQuorumReads = 5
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

// CheckQuorum returns nil once a member has completed a quorum read that began
// after it was called.
func (c *Client) CheckQuorum(ctx context.Context) error {
	if c.conn.Load() == nil {
		return checkEmbedded(ctx, c.cli.Load())
	}
	p := &prober{
		c:     c,
		route: balancer.Route{Kind: balancer.LightRead, Anonymous: true, RequireLeader: true},
		opts:  []grpc.CallOption{grpc.WaitForReady(true)},
	}
	readCtx, stop := context.WithCancel(ctx)
	defer stop()
	if !c.balanced {
		readCtx = clientv3.WithRequireLeader(readCtx)
	}

	results := make(chan error)
	var last error
	timer, gap, out := time.NewTimer(0), firstQuorumGap, 0
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
			if out < maxQuorumReads {
				out++
				go func() {
					_, err := p.readQuorum(readCtx)
					select {
					case results <- err:
					case <-readCtx.Done():
					}
				}()
			}
			timer.Reset(gap)
			gap = min(2*gap, maxQuorumGap)
		case err := <-results:
			switch out--; {
			case err == nil:
				return nil
			case errclass.Of(err) == errclass.Closed:
				return c.quorumError(errclass.Heading{Stopped: errclass.ErrClientClosed}, nil)
			case !errclass.Inspect(err).Expired:
				last = err
			}
		case <-ctx.Done():
			return c.quorumError(errclass.Heading{Stopped: ctx.Err()}, last)
		}
	}
}

// checkEmbedded is CheckQuorum for a client that calls its server directly.
func checkEmbedded(ctx context.Context, cli *clientv3.Client) error {
	_, err := cli.Get(ctx, string(errclass.ProbeRequest().Key), clientv3.WithCountOnly())
	if refusedForAuth(err) {
		return nil
	}
	return errclass.Wrap(err)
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
