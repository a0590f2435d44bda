package etcdx

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
)

const (
	// expiryWarningPeriod is how long before a certificate expires the warning starts.
	expiryWarningPeriod = 14 * 24 * time.Hour
	defaultQuota        = 2 << 30 // etcd's
	fullPercent         = 80
	slowRead            = 200 * time.Millisecond // twice what etcd logs as slow
	farBehind           = 1000                   // a fifth of the backlog at which etcd refuses writes
)

// warn adds the warnings that r does not have yet.
func (r *Report) warn(warnings ...Warning) {
	for _, w := range warnings {
		w.Cause = cause.Escape(w.Cause)
		if !slices.Contains(r.Warnings, w) {
			r.Warnings = append(r.Warnings, w)
		}
	}
}

// warnOfExpiry is given no endpoint for a certificate that all of them share.
func (e *endpointCheck) warnOfExpiry(endpoint, whose string, cert *x509.Certificate) {
	switch end := cert.NotAfter; {
	case time.Now().After(end):
		e.warnings = append(e.warnings, Warning{endpoint, whose + " expired on " + cause.Date(end), "renew it, or check this machine's clock"})
	case time.Until(end) <= expiryWarningPeriod:
		e.warnings = append(e.warnings, Warning{endpoint, whose + " expires on " + cause.Date(end), "renew it before then"})
	}
}

// recordDatabase reports the database's sizes, and warns if it is near its quota.
func (e *endpointCheck) recordDatabase(status *pb.StatusResponse) {
	r, quota, whose := &e.report, compat.Quota(status), "its quota"
	if quota == 0 && e.isMember() {
		quota, r.DBQuotaAssumed, whose = defaultQuota, true, "etcd's default quota, which is assumed since the member does not give its own"
	}
	r.DBSize, r.DBInUse, r.DBQuota = status.DbSize, status.DbSizeInUse, max(quota, 0) // a negative one is turned off
	if quota > 0 && r.DBSize > quota/100*fullPercent {
		e.warn(fmt.Sprintf("the database is at %.0f%% of %s (%d MiB)", 100*float64(r.DBSize)/float64(quota), whose, quota>>20),
			`writes stop at 100%: compact, then run "etcdctl defrag" on one member at a time; or delete keys, or raise --quota-backend-bytes`)
	}
}

// warnOfSlowReads first repeats a slow read, since one hiccup means nothing.
func (e *endpointCheck) warnOfSlowReads(ctx context.Context) {
	for try := 1; try < 3 && e.report.QuorumRead > slowRead; try++ {
		_ = e.read(ctx)
	}
	if took := e.report.QuorumRead; took > slowRead {
		e.warn(fmt.Sprintf("a quorum read is slow: it took %d ms", took.Milliseconds()),
			"check the members' disks, their load and the network between them; if the round trip is as slow, check the way to this one")
	}
}

// warnOfLag compares what the member has applied with what its cluster has committed. A
// quick quorum read proves that it is current, and that any gap is from asking it earlier.
func (e *endpointCheck) warnOfLag(all []*endpointCheck) {
	r, committed := e.report, uint64(0)
	for _, other := range all {
		if other.report.ClusterID == r.ClusterID {
			committed = max(committed, other.status.GetRaftIndex())
		}
	}
	isCurrent := r.QuorumRead > 0 && r.QuorumRead <= slowRead
	if !isCurrent && r.AppliedIndex > 0 && committed > r.AppliedIndex+farBehind {
		e.warn(fmt.Sprintf("the member is far behind: it has yet to apply %d entries", committed-r.AppliedIndex),
			"check its disk, its load and its way to the leader; one that has just started may only need time")
	}
}

// mixedClusters warns if the endpoints belong to more than one cluster. If most
// of those that told their cluster agree, it also names each of the others.
func mixedClusters(reports []EndpointReport) []Warning {
	// grpc-proxy leaves some headers without a cluster ID.
	reports = slices.DeleteFunc(slices.Clone(reports), func(ep EndpointReport) bool { return ep.ClusterID == "" || ep.ClusterID == "0" })
	endpoints := make(map[string][]string)
	for _, ep := range reports {
		endpoints[ep.ClusterID] = append(endpoints[ep.ClusterID], ep.Endpoint)
	}
	if len(endpoints) < 2 {
		return nil
	}
	var groups []string
	var majority string
	for _, ep := range reports {
		peers := endpoints[ep.ClusterID]
		if group := ep.ClusterID + " at " + strings.Join(peers, ", "); !slices.Contains(groups, group) {
			groups = append(groups, group)
		}
		if 2*len(peers) > len(reports) {
			majority = ep.ClusterID
		}
	}
	ws := []Warning{{"", "the endpoints belong to different clusters: " + strings.Join(groups, "; "),
		"a client that does not check would spread its calls over all of them: keep the endpoints of one"}}
	for _, ep := range reports {
		if majority != "" && ep.ClusterID != majority {
			ws = append(ws, Warning{ep.Endpoint, fmt.Sprintf("the member is a stray: it belongs to cluster %s, and the majority to cluster %s", ep.ClusterID, majority),
				"if it lost its data and started a cluster of its own, stop it, wipe it and add it again; otherwise leave it out of the endpoints"})
		}
	}
	return ws
}
