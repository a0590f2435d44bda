package etcdx

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestDiagnoseWarnsOnceOfACAThatExpires(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) { // where it is midnight on 2000-01-01
		lasting := func(d time.Duration) *x509.Certificate {
			return &x509.Certificate{Subject: pkix.Name{CommonName: "ca\x1b"}, NotAfter: time.Now().Add(d)}
		}
		chain := []*x509.Certificate{lasting(expiryWarningPeriod + time.Second), lasting(expiryWarningPeriod)}
		var report Report
		for _, endpoint := range []string{"a", "b"} {
			e := endpointCheck{report: EndpointReport{Endpoint: endpoint, Stages: make([]Stage, len(stageNames))}}
			e.checkTLS(&peer.Peer{AuthInfo: credentials.TLSInfo{State: tls.ConnectionState{PeerCertificates: chain}}})
			report.warn(e.warnings...)
		}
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
