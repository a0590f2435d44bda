package etcdx

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/etcdx/etcdx/internal/cause"
)

// expiryWarningPeriod is how long before a certificate expires the warning starts.
const expiryWarningPeriod = 14 * 24 * time.Hour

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

// mixedClusters warns if the endpoints belong to more than one cluster. If most
// of those that told their cluster agree, it also names each of the others.
func mixedClusters(reports []EndpointReport) []Warning {
	var ids []string
	endpoints := make(map[string][]string)
	total := 0
	for _, ep := range reports {
		id := ep.ClusterID
		if id == "" || id == "0" { // grpc-proxy leaves some headers without one
			continue
		}
		if endpoints[id] == nil {
			ids = append(ids, id)
		}
		endpoints[id] = append(endpoints[id], ep.Endpoint)
		total++
	}
	if len(ids) < 2 {
		return nil
	}
	groups := make([]string, len(ids))
	for i, id := range ids {
		groups[i] = id + " at " + strings.Join(endpoints[id], ", ")
	}
	ws := []Warning{{
		Cause: "the endpoints belong to different clusters: " + strings.Join(groups, "; "),
		Hint:  "a client that does not check would spread its calls over all of them: keep the endpoints of one",
	}}

	i := slices.IndexFunc(ids, func(id string) bool { return 2*len(endpoints[id]) > total })
	if i < 0 {
		return ws
	}
	majority := ids[i]
	for _, id := range slices.Delete(ids, i, i+1) {
		for _, stray := range endpoints[id] {
			ws = append(ws, Warning{stray, fmt.Sprintf("the member is a stray: it belongs to cluster %s, and the majority to cluster %s", id, majority),
				"if it lost its data and started a cluster of its own, stop it, wipe it and add it again; otherwise leave it out of the endpoints"})
		}
	}
	return ws
}
