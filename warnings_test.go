package etcdx

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/etcdx/etcdx/internal/diagnose"
)

func TestDiagnoseWarnsOnceOfACAThatExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // where it is midnight on 2000-01-01
		lasting := func(d time.Duration) *x509.Certificate {
			return &x509.Certificate{Subject: pkix.Name{CommonName: "ca\x1b"}, NotAfter: time.Now().Add(d)}
		}
		found := diagnose.Findings{Chain: []*x509.Certificate{lasting(expiryWarningPeriod + time.Second), lasting(expiryWarningPeriod)}}
		var report Report
		report.warn(endpointWarnings("a", found, true)...)
		report.warn(endpointWarnings("b", found, true)...)
		want := []Warning{{Cause: `the CA certificate (CN=ca\x1b) expires on 2000-01-15 00:00:00 UTC`, Hint: "renew it before then"}}
		if !slices.Equal(report.Warnings, want) {
			t.Errorf("got %q, want %q", report.Warnings, want)
		}
	})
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
		var reports []EndpointReport
		for i, id := range strings.Split(ids, ",") {
			reports = append(reports, EndpointReport{Endpoint: strconv.Itoa(i), ClusterID: id})
		}
		if got := mixedClusters(reports); !slices.EqualFunc(got, want, func(w Warning, endpoint string) bool { return w.Endpoint == endpoint }) {
			t.Errorf("%s: got %q, want warnings about %q", ids, got, want)
		}
	}
}
