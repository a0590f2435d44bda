package diagnose

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestDiagnoseWarnsOnceOfACAThatExpiresUnlessItWasRenewed(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	lasting := func(d time.Duration) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: "ca\x1b"}, NotAfter: now.Add(d)}
	}
	server := lasting(expiryWarningPeriod + time.Second)
	old := []*x509.Certificate{server, lasting(expiryWarningPeriod)}
	renewed := []*x509.Certificate{server, lasting(10 * expiryWarningPeriod)}

	want := []Warning{{Cause: `the CA certificate (CN=ca\x1b) expires on 2030-01-15 00:00:00 UTC`, Hint: "renew it before then"}}
	if got := warningsOf([]*endpointCheck{{serverChain: old}, {serverChain: old}}, now); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := warningsOf([]*endpointCheck{{serverChain: longestLived([][]*x509.Certificate{old, renewed})}}, now); got != nil {
		t.Errorf("with a renewed CA: %q", got)
	}
}

func TestOnlyAnEndpointOutsideAMajorityIsAStray(t *testing.T) {
	for ids, want := range map[string][]string{
		"a,a,a":     nil,
		"a,0,,a":    nil,
		"a,b":       {""},
		"a,a,b,c":   {""},
		"b,a,a":     {"", "0"},
		"a,,b,,a":   {"", "2"},
		"a,b,a,c,a": {"", "1", "3"},
	} {
		var checks []*endpointCheck
		for i, id := range strings.Split(ids, ",") {
			checks = append(checks, &endpointCheck{report: EndpointReport{Endpoint: strconv.Itoa(i), ClusterID: id}})
		}
		if got := mixedClusters(checks); !slices.EqualFunc(got, want, func(w Warning, endpoint string) bool { return w.Endpoint == endpoint }) {
			t.Errorf("%s: got %q, want warnings about %q", ids, got, want)
		}
	}
}
