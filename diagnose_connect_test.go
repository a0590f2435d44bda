package etcdx

import (
	"crypto/x509"
	"slices"
	"testing"
	"time"
)

func TestARenewedCACountsInPlaceOfTheOldOne(t *testing.T) {
	until := func(year int) *x509.Certificate {
		return &x509.Certificate{NotAfter: time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC)}
	}
	server := until(2031)
	old, renewed := []*x509.Certificate{server, until(2030)}, []*x509.Certificate{server, until(2040)}
	for _, chains := range [][][]*x509.Certificate{{old, renewed}, {renewed, old}} {
		if got := longestLived(chains); !slices.Equal(got, renewed) {
			t.Errorf("the CA expires on %v", got[1].NotAfter)
		}
	}
}
