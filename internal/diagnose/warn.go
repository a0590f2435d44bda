package diagnose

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

// warningsOf returns the warnings that finished checks call for, each once.
func warningsOf(checks []*endpointCheck, now time.Time) []Warning {
	var all []Warning
	for _, e := range checks {
		all = append(all, e.warnings(now)...)
	}
	all = append(all, mixedClusters(checks)...)

	var distinct []Warning
	for _, w := range all {
		w.Cause = cause.Escape(w.Cause)
		if !slices.Contains(distinct, w) {
			distinct = append(distinct, w)
		}
	}
	return distinct
}

func (e *endpointCheck) warnings(now time.Time) []Warning {
	var ws []Warning
	name := e.report.Endpoint
	if e.learner {
		ws = append(ws, Warning{name, "the member is a learner, which refuses logins, writes, watches and most reads",
			"promote it, or leave it out of the endpoints"})
	}
	if e.alarmsErr != "" {
		ws = append(ws, Warning{name, "the cluster's alarms could not be read: " + e.alarmsErr, `run "etcdctl alarm list" as root`})
	}
	if e.plain && (e.cfg.TLS != nil || cause.HasScheme(e.endpoint, "https")) {
		ws = append(ws, Warning{name, "TLS was asked for, but the connection is in plain text",
			"the first endpoint decides on TLS for all: make it an https:// URL"})
	}
	for i, cert := range e.serverChain {
		if i == 0 {
			ws = append(ws, expiryWarning(name, "the server certificate", cert, now)...)
		} else {
			ws = append(ws, expiryWarning("", fmt.Sprintf("the CA certificate (%s)", cert.Subject), cert, now)...)
		}
	}
	if cert := e.clientCert.Load(); cert != nil {
		ws = append(ws, expiryWarning("", "the client certificate", cert, now)...)
	}
	return ws
}

func expiryWarning(endpoint, whose string, cert *x509.Certificate, now time.Time) []Warning {
	switch end := cert.NotAfter; {
	case end.Before(now):
		return []Warning{{endpoint, whose + " expired on " + cause.Date(end), "renew it, or check this machine's clock"}}
	case end.Sub(now) <= expiryWarningPeriod:
		return []Warning{{endpoint, whose + " expires on " + cause.Date(end), "renew it before then"}}
	default:
		return nil
	}
}

// longestLived returns the chain that stays valid longest. While a CA is being
// renewed, both the old and the new one may verify a server.
func longestLived(chains [][]*x509.Certificate) []*x509.Certificate {
	byExpiry := func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }
	return slices.MaxFunc(chains, func(a, b []*x509.Certificate) int {
		return byExpiry(slices.MinFunc(a, byExpiry), slices.MinFunc(b, byExpiry))
	})
}

// mixedClusters warns if the endpoints belong to more than one cluster. If most
// of those that told their cluster agree, it also names each of the others.
func mixedClusters(checks []*endpointCheck) []Warning {
	var ids []string
	endpoints := make(map[string][]string)
	total := 0
	for _, e := range checks {
		id := e.report.ClusterID
		if id == "" || id == "0" { // grpc-proxy leaves some headers without one
			continue
		}
		if endpoints[id] == nil {
			ids = append(ids, id)
		}
		endpoints[id] = append(endpoints[id], e.report.Endpoint)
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
