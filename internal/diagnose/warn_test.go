package diagnose

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"testing"
	"time"
)

func TestDiagnoseWarnsOnceOfACAThatExpiresUnlessItWasRenewed(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	lasting := func(d time.Duration) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: "ca\x1b"}, NotAfter: now.Add(d)}
	}
	server := lasting(expiryNotice + time.Second)
	old := []*x509.Certificate{server, lasting(expiryNotice)}
	renewed := []*x509.Certificate{server, lasting(10 * expiryNotice)}

	want := []Warning{{Cause: `the CA certificate (CN=ca\x1b) expires on 2030-01-15 00:00:00 UTC`, Hint: "renew it before then"}}
	if got := warningsOf([]*exam{{serverChain: old}, {serverChain: old}}, now); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := warningsOf([]*exam{{serverChain: longestLived([][]*x509.Certificate{old, renewed})}}, now); got != nil {
		t.Errorf("with a renewed CA: %q", got)
	}
}
