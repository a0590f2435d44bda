package balancer

import (
	"crypto/tls"
	"crypto/x509"
	"math/bits"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/etcdx/etcdx/internal/cause"
)

// checkScheme finds out why an endpoint that has never worked closes connections
// at once. It tries TLS in place of plain text or the reverse, through the
// caller's dialer, with no client certificate and no request.
func (b *balancer) checkScheme(e *endpoint) {
	schemeKnown := e.HasWorked || e.WrongScheme
	if schemeKnown || e.schemeCheck != nil || cause.ReasonOf(e.Err) != cause.HungUp {
		return
	}
	e.hangUps++
	if bits.OnesCount(uint(e.hangUps)) != 1 {
		return // check only on hang-ups 1, 2, 4, 8 and so on, since a proxy's backend may just be down
	}
	other := insecure.NewCredentials()
	if !e.TLS {
		other = credentials.NewTLS(&tls.Config{RootCAs: x509.NewCertPool()}) // trusts nobody: a certificate error shows that the server speaks TLS
	}
	done := false
	sc, err := b.prepare(e.addrs[e.main.current], other, func(s gbalancer.SubConnState) {
		if done || s.ConnectivityState == connectivity.Connecting {
			return
		}
		done = true
		go e.schemeCheck.Shutdown()
		e.WrongScheme, e.schemeCheck = !e.HasWorked && e.speaksOtherScheme(s), nil
		b.broadcast()
	})
	if err == nil { // it fails only on a connection that is closing
		e.schemeCheck = sc
		sc.Connect()
	}
}

func (e *endpoint) speaksOtherScheme(s gbalancer.SubConnState) bool {
	reason := cause.ReasonOf(cause.Original(s.ConnectionError))
	switch {
	case s.ConnectivityState == connectivity.Ready:
		return true
	case e.TLS:
		return false // a proxy that speaks TLS may answer plain text in HTTP/1.1, which proves nothing
	default:
		return reason == cause.NotGRPC || reason.TLS() && reason != cause.NotTLS
	}
}
