package etcdx

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
)

// This file holds the stages up to an open connection: address, connection and
// TLS.

// closeTimeout bounds the wait for a connection to close. gRPC waits up to
// 5 s to send its GOAWAY to a server that has stopped reading.
const closeTimeout = 250 * time.Millisecond

// newClient returns the program's client, narrowed to this endpoint. It does not
// log in.
func (e *endpointCheck) newClient(ctx context.Context) (*clientv3.Client, error) {
	cfg := e.cfg
	cfg.Context, cfg.Logger = ctx, zap.NewNop()
	cfg.AutoSyncInterval, cfg.RejectOldCluster = 0, false
	cfg.MaxUnaryRetries = 1 // retrying would hide the cause behind a timeout
	cfg.TLS = e.recordClientCert(cfg.TLS)
	if compat.Token(cfg) == "" { // with a token too, clientv3 must get to refuse the config
		cfg.Username, cfg.Password = "", ""
	}
	return New(cfg, WithLazyDial(), WithHealthInterval(0), func(o *options) { o.Only = e.endpoint })
}

// recordClientCert returns a config that acts as cfg does, and records which
// certificate it presents.
func (e *endpointCheck) recordClientCert(cfg *tls.Config) *tls.Config {
	if cfg == nil {
		return nil
	}
	choose := cfg.GetClientCertificate
	if choose == nil {
		choose = func(req *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			for _, cert := range cfg.Certificates {
				if req.SupportsCertificate(&cert) == nil {
					return &cert, nil
				}
			}
			return new(tls.Certificate), nil
		}
	}
	recording := cfg.Clone()
	recording.GetClientCertificate = func(req *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		cert, err := choose(req)
		if cert != nil && len(cert.Certificate) > 0 {
			leaf, _ := x509.ParseCertificate(cert.Certificate[0])
			e.presented.Store(leaf)
		}
		return cert, err
	}
	return recording
}

func closeWithTimeout(cli *clientv3.Client) {
	ctx, closed := context.WithTimeout(context.Background(), closeTimeout)
	go func() {
		defer closed()
		_ = cli.Close()
	}()
	<-ctx.Done()
}

// failConfig reports why no client can be made.
func (e *endpointCheck) failConfig(err error) {
	_, unparsed := errors.AsType[*url.Error](err)
	switch {
	case err.Error() == compat.TokenAndUserText:
		e.fail(stageLogin, "the config has both a token and a user or password", "give only one of them")
	case unparsed: // its text may hold pieces of a password
		e.fail(stageAddress, "the first endpoint cannot be parsed", "look for a control character or a stray % in it")
	default:
		e.fail(stageConnection, "no client can be made from the config: "+e.quoteError(err), "")
	}
}

// connect waits for a connection as New does, and reports whether there is one.
func (e *endpointCheck) connect(ctx context.Context, cli *clientv3.Client) bool {
	dialCtx, cancel := context.WithTimeout(ctx, clientOf(cli).OpenTimeout())
	defer cancel()
	dialErr, failed := errors.AsType[*DialError](WaitReady(dialCtx, cli))
	if !failed {
		e.pass(stageAddress, stageConnection)
		return true
	}
	ep := EndpointError{Err: cause.ErrNoAnswer} // the caller's resolver may have named none
	if len(dialErr.Endpoints) > 0 {
		ep = dialErr.Endpoints[0]
	}
	if errors.Is(ctx.Err(), context.Canceled) && errors.Is(ep.Err, cause.ErrNoAnswer) {
		e.markCanceled(stageConnection, ctx.Err())
	} else {
		e.failDial(ep, dialErr.heading().TLS)
	}
	return false
}

// failDial fails the stage at which connecting failed, and passes the earlier
// stages that are known to have worked.
func (e *endpointCheck) failDial(ep EndpointError, failedTLS bool) {
	var failed stageID
	switch reason := cause.ReasonOf(ep.Err); {
	case cause.ByProxy(ep.Err, e.endpoint):
		failed = stageConnection
	case reason == cause.BadAddress, reason == cause.UnknownHost:
		failed = stageAddress
	case failedTLS:
		failed = stageTLS
		e.pass(stageAddress, stageConnection)
	case reason == cause.NotGRPC:
		failed = stageEtcd
		e.pass(stageAddress, stageConnection)
	default:
		failed = stageConnection
		// With a host name, a timeout may have been in DNS, so the address stays unchecked.
		if reason == cause.Refused || reason == cause.HungUp || isIPAndPort(e.endpoint) {
			e.pass(stageAddress)
		}
	}
	e.fail(failed, cause.Describe(ep.Err), ep.Hint)

	if refused, ok := errors.AsType[*tls.CertificateVerificationError](ep.Err); ok {
		e.recordServerCert(refused.UnverifiedCertificates)
	}
}

func isIPAndPort(endpoint string) bool {
	if u, err := url.Parse(endpoint); err == nil && strings.Contains(endpoint, "://") {
		endpoint = u.Host
	}
	_, err := netip.ParseAddrPort(endpoint)
	return err == nil
}

// checkTLS looks at the connection that a call was sent on. The config would
// not do, because credentials in DialOptions override it.
func (e *endpointCheck) checkTLS(p *peer.Peer) {
	info, secure := p.AuthInfo.(credentials.TLSInfo)
	if !secure {
		plain := p.AuthInfo != nil && p.AuthInfo.AuthType() == "insecure"
		if plain && asksForTLS(e.cfg, e.endpoint) {
			e.warn("TLS was asked for, but the connection is in plain text", "the first endpoint decides on TLS for all: make it an https:// URL")
		}
		return
	}
	e.pass(stageTLS)
	chain := info.State.PeerCertificates
	if verified := info.State.VerifiedChains; len(verified) > 0 {
		chain = longestLived(verified)
	}
	e.recordServerCert(chain)
	for i, cert := range chain {
		if i == 0 {
			e.warnOfExpiry(e.report.Endpoint, "the server certificate", cert)
		} else {
			e.warnOfExpiry("", fmt.Sprintf("the CA certificate (%s)", cert.Subject), cert)
		}
	}
}

// recordServerCert reports the first of chain, whether or not it was accepted.
func (e *endpointCheck) recordServerCert(chain []*x509.Certificate) {
	if len(chain) == 0 {
		return
	}
	e.report.CertExpiry = chain[0].NotAfter.UTC()
	for _, name := range cause.Names(chain[0]) {
		e.report.CertNames = append(e.report.CertNames, cause.Escape(name))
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
