package transport

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/health"
)

// report queues e for the log and the observer.
func (c *Client) report(e event.Event) {
	e.Err = c.sanitize(e.Err)
	c.logged.Push(e)
	if c.observed != nil && e.Kind <= event.EventsDropped {
		c.observed.Push(e)
	}
}

func (c *Client) log(e event.Event) {
	if c.lifetime.Err() != nil {
		return // the program may have closed the log too
	}
	lg, endpoint, method := c.Logger(), zap.String("endpoint", e.Endpoint), zap.String("method", e.Method)
	switch e.Kind {
	case event.MemberChanged:
		logMember(lg, e)
	case event.CallRetried:
		lg.Debug("etcdx: sending a call again", endpoint, method, zap.Error(e.Err))
	case event.StreamInterrupted:
		lg.Info("etcdx: stream interrupted, retrying", endpoint, method, zap.Error(e.Err))
	case event.StreamResumed:
		lg.Info("etcdx: stream resumed", endpoint, method)
	case event.StreamMoved:
		lg.Info("etcdx: stream moved", endpoint, method)
	case event.LeaseLost:
		lg.Warn("etcdx: leases were lost", zap.Int("leases", len(e.Leases)), zap.Error(e.Err))
	case event.ClusterChanged:
		lg.Warn("etcdx: the cluster has changed", zap.Error(e.Err))
	case event.EventsDropped:
		lg.Warn("etcdx: the log fell behind", zap.Error(e.Err))
	}
}

var stateInLog = map[health.State]string{
	health.Unreachable:  "unreachable",
	health.Unresponsive: "unresponsive",
	health.NoLeader:     "without a leader",
	health.Learner:      "a learner",
	health.OtherCluster: "in another cluster",
}

func logMember(lg *zap.Logger, e event.Event) {
	address := zap.String("address", e.Endpoint)
	switch bad := stateInLog[e.State]; {
	case bad != "" && e.Err != nil:
		lg.Warn("etcdx: member is "+bad, address, zap.String("cause", e.Err.Error()))
	case bad != "":
		lg.Warn("etcdx: member is "+bad, address)
	case e.Was == health.Unreachable, e.State == health.Healthy && e.Was != health.Unknown:
		lg.Info("etcdx: member is back", address)
	}
}

// memberChanged implements balancer.Config.MemberChanged.
func (c *Client) memberChanged(ep balancer.Endpoint, was health.State) {
	if ep.Removed {
		if c.cli.Load() == nil || c.Closing() {
			return
		}
		was = health.Unknown // so that the log does not call it back
	}
	s := c.statusOf(ep.Name, ep)
	c.report(event.Event{Kind: event.MemberChanged, Endpoint: displayName(ep.Name), State: s.State, Was: was, Err: s.Err})
}

// clusterChanged implements balancer.Config.ClusterChanged.
func (c *Client) clusterChanged(from, to uint64) {
	c.report(event.Event{Kind: event.ClusterChanged, Err: errLeftCluster(from, to)})
}

func errLeftCluster(from, to uint64) error {
	return fmt.Errorf("%w: the endpoints now lead to cluster %x, and no longer to %x; list again", errclass.ErrClusterChanged, to, from)
}

// endpointOf returns the name of conn's endpoint. conn may be nil.
func endpointOf(conn *balancer.Conn) string {
	if conn == nil {
		return ""
	}
	return displayName(conn.Name())
}

// displayName returns an endpoint for a Member or an Event. Auto-sync takes
// endpoints from the server, so they are escaped too.
func displayName(endpoint string) string { return cause.Escape(redact(endpoint)) }
