package diagnose

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/etcdx/etcdx/internal/cause"
)

// expiryNotice is how long before its end a certificate draws a warning.
const expiryNotice = 14 * 24 * time.Hour

// warningsOf returns the warnings that finished exams call for, each once.
func warningsOf(exams []*exam, now time.Time) []Warning {
	var all []Warning
	for _, e := range exams {
		all = append(all, e.warnings(now)...)
	}
	all = append(all, mixedClusters(exams)...)

	var distinct []Warning
	for _, w := range all {
		w.Cause = cause.Escape(w.Cause)
		if !slices.Contains(distinct, w) {
			distinct = append(distinct, w)
		}
	}
	return distinct
}

func (e *exam) warnings(now time.Time) []Warning {
	var ws []Warning
	name := e.report.Endpoint
	if e.learner {
		ws = append(ws, Warning{name, "the member is a learner, which refuses logins, writes, watches and most reads",
			"promote it, or leave it out of the endpoints"})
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
	case end.Sub(now) <= expiryNotice:
		return []Warning{{endpoint, whose + " expires on " + cause.Date(end), "renew it before then"}}
	default:
		return nil
	}
}

// longestLived returns the chain that stays valid longest. While a CA is being
// renewed, both the old and the new one may vouch for a server.
func longestLived(chains [][]*x509.Certificate) []*x509.Certificate {
	byExpiry := func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }
	return slices.MaxFunc(chains, func(a, b []*x509.Certificate) int {
		return byExpiry(slices.MinFunc(a, byExpiry), slices.MinFunc(b, byExpiry))
	})
}

func mixedClusters(exams []*exam) []Warning {
	var ids []string
	endpoints := make(map[string][]string)
	for _, e := range exams {
		id := e.report.ClusterID
		if id == "" {
			continue
		}
		if endpoints[id] == nil {
			ids = append(ids, id)
		}
		endpoints[id] = append(endpoints[id], e.report.Endpoint)
	}
	if len(ids) < 2 {
		return nil
	}
	groups := make([]string, len(ids))
	for i, id := range ids {
		groups[i] = id + " at " + strings.Join(endpoints[id], ", ")
	}
	return []Warning{{
		Cause: "the endpoints belong to different clusters: " + strings.Join(groups, "; "),
		Hint:  "a client would spread its calls over all of them: keep the endpoints of one",
	}}
}
