package lease

import (
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/errclass"
)

var errClusterGone = fmt.Errorf("%w: the lease belongs to one that the client no longer uses", errclass.ErrClusterChanged)

// differ reports whether two cluster IDs are both known, and are not the same.
func differ(a, b uint64) bool { return a != 0 && b != 0 && a != b }

// clusterOf returns the cluster of a lease that was granted or first renewed with
// this header. It is unknown while the client is in the middle of a change.
func (c *Config) clusterOf(header *pb.ResponseHeader) uint64 {
	if differ(header.GetClusterId(), c.Opener.Cluster().ID) {
		return 0
	}
	return header.GetClusterId()
}

// leaveCluster ends the leases of the cluster that the client has left, and
// starts over for those that were granted since.
func (r *renewer) leaveCluster() {
	current := r.Opener.Cluster().ID
	for _, l := range r.leases {
		if l.acknowledged || differ(l.cluster, current) {
			r.lose(l, errClusterGone)
		}
	}
	r.drainAll()
	r.cancelChecks()
	r.prev = nil
}

// wrongCluster takes an answer about l from another cluster than its own.
func (r *renewer) wrongCluster(s *renewalStream, l *lease) {
	switch {
	case s == r.primary:
		r.lose(l, errClusterGone)
	case !s.draining:
		r.removeHedge(s)
		s.drain()
	}
}
