package transport

import (
	"fmt"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/health"
)

// A Front is the side of a client that the program sees. The root package is one, since
// only it can build the public errors and events. No method blocks.
type Front interface {
	// DialError says why none of eps is connected.
	DialError(h errclass.Heading, eps []balancer.Endpoint) error
	// QuorumError says why none of eps has shown a quorum.
	QuorumError(h errclass.Heading, eps []balancer.Endpoint) error
	// MemberChanged tells the log and the observer of an endpoint's new state.
	MemberChanged(ep balancer.Endpoint, was health.Label)
	// Publish tells them of any other event. What does not apply is zero.
	Publish(kind event.Kind, endpoint, method string, err error)
}

// quiet is a Front that publishes nothing.
type quiet struct{ Front }

func (quiet) MemberChanged(balancer.Endpoint, health.Label) {}
func (quiet) Publish(event.Kind, string, string, error)     {}

// memberChanged implements balancer.Config.MemberChanged.
func (c *Client) memberChanged(ep balancer.Endpoint, was health.Label) {
	ending := c.cli.Load() == nil || c.Closing()
	if ep.Removed && ending {
		return // it goes with the whole client
	}
	c.front.MemberChanged(ep, was)
}

// clusterChanged implements balancer.Config.ClusterChanged.
func (c *Client) clusterChanged(from, to uint64) {
	c.front.Publish(event.ClusterChanged, "", "", errLeftCluster(from, to))
}

func errLeftCluster(from, to uint64) error {
	return fmt.Errorf("%w: the endpoints now lead to cluster %x, and no longer to %x; list again", errclass.ErrClusterChanged, to, from)
}

// endpointOf returns the name of conn's endpoint. conn may be nil.
func endpointOf(conn *balancer.Conn) string {
	if conn == nil {
		return ""
	}
	return conn.Name()
}
