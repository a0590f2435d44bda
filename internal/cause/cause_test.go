package cause

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"
)

func dialFailure(err error) error { return &net.OpError{Op: "dial", Net: "tcp", Err: err} }

func unverified(err error) error {
	return fmt.Errorf("transport: authentication handshake failed: %w", &tls.CertificateVerificationError{Err: err})
}

var (
	errRefused    = dialFailure(os.NewSyscallError("connect", syscall.ECONNREFUSED))
	errClientCert = errors.New("error reading server preface: remote error: tls: certificate required")
)

func TestEachFailureIsPutInPlainWordsWithWhatToCheck(t *testing.T) {
	date := time.Date(2020, 2, 3, 5, 5, 6, 0, time.FixedZone("CET", 3600))
	ca := pkix.Name{CommonName: "etcd-ca"}
	expired := func(cert *x509.Certificate) error {
		return unverified(x509.CertificateInvalidError{Reason: x509.Expired, Cert: cert})
	}
	const (
		reissue = "dial a name that it holds, or reissue it with this one"
		renew   = "renew it, or check this machine's clock"
		running = "check that etcd is running and listens for clients there"
		hung    = "check the address, firewalls on the way, and that the member is not hung or still starting"
		port    = "check that this is etcd's client port, not its metrics or peer port"
		useTLS  = "check that etcd is running behind any proxy on the way"
	)
	for _, tc := range []struct {
		err        error
		reason     Reason
		what, hint string
	}{
		{errRefused, Refused, "connection refused", running},
		{dialFailure(os.NewSyscallError("connect", syscall.ENOENT)), Refused, "no such socket file", running},
		{nil, NoAnswer, "no answer to the connection attempt", hung},
		{dialFailure(context.DeadlineExceeded), NoAnswer, "no answer to the connection attempt", hung},
		{fmt.Errorf("error reading server preface: %w", net.ErrClosed), NoAnswer, "no answer to the connection attempt", hung},
		{dialFailure(&net.DNSError{Name: "etcd-0", Server: "127.0.0.1:53", Err: "no such host"}), UnknownHost,
			"cannot look up etcd-0: no such host", "check the host name and DNS"},
		{dialFailure(&net.AddrError{Addr: "::1:2379", Err: "too many colons in address"}), BadAddress,
			"dial tcp: address ::1:2379: too many colons in address", "write the endpoint as host:port, with an IPv6 address in brackets"},
		{io.EOF, HungUp, "the server closed the connection before it was set up", useTLS},
		{errors.New("read: connection reset by peer"), HungUp, "the server closed the connection before it was set up", useTLS},
		{errors.New("http2: frame too large, note that the frame header looked like an HTTP/1.1 header"), NotGRPC,
			"the server answered in HTTP/1.1, not gRPC", port},
		{errors.New("remote error: tls: no application protocol"), NotGRPC, "the server does not speak gRPC (HTTP/2) on this port", port},
		{tls.RecordHeaderError{Msg: NotTLSText}, NotTLS,
			"the server did not answer in TLS", "the port likely serves plain text: use http://, or turn TLS on in etcd"},
		{errors.New("remote error: tls: protocol version not supported"), Handshake,
			"remote error: tls: protocol version not supported", "check that both sides allow the same TLS versions and ciphers"},
		{errClientCert, ClientCert, "the server rejected the client certificate (certificate required)",
			"check that a client certificate is configured, has not expired, and is signed by a CA that etcd trusts"},
		{unverified(x509.HostnameError{Host: "c", Certificate: &x509.Certificate{DNSNames: []string{"a", "b"}, IPAddresses: []net.IP{net.IPv6loopback}}}),
			ServerCert, "the server certificate is not valid for c, only for a, b, ::1", reissue},
		{unverified(x509.HostnameError{Host: "c", Certificate: &x509.Certificate{}}), ServerCert,
			"the server certificate is not valid for c: it holds no names or addresses at all", reissue},
		{unverified(x509.UnknownAuthorityError{Cert: &x509.Certificate{Issuer: ca}}), ServerCert,
			"the server certificate is signed by an unknown authority (CN=etcd-ca)",
			"check that the client trusts the CA that signed it, which may have been regenerated"},
		{expired(&x509.Certificate{NotAfter: date}), ServerCert, "the server certificate expired on 2020-02-03 04:05:06 UTC", renew},
		{expired(&x509.Certificate{NotAfter: date, IsCA: true, Subject: ca}), ServerCert,
			"the CA certificate (CN=etcd-ca) expired on 2020-02-03 04:05:06 UTC", renew},
		{expired(&x509.Certificate{NotBefore: date.AddDate(200, 0, 0)}), ServerCert,
			"the server certificate is not valid until 2220-02-03 04:05:06 UTC", renew},
		{unverified(x509.CertificateInvalidError{Reason: x509.IncompatibleUsage}), ServerCert,
			"the server certificate is not accepted: certificate specifies an incompatible key usage", "check the server certificate and the client's CA"},
		{errors.New("the tunnel is down"), Other, "the tunnel is down", ""},
	} {
		reason, what, hint := ReasonOf(tc.err), Describe(tc.err), Failure{Err: tc.err}.Hint("etcd-0:2379", false)
		if reason != tc.reason || what != tc.what || hint != tc.hint {
			t.Errorf("%v\n got reason %d: %s; %s\nwant reason %d: %s; %s", tc.err, reason, what, hint, tc.reason, tc.what, tc.hint)
		}
	}
}

func TestARejectedClientCertificateOutlastsOnlyABrokenConnection(t *testing.T) {
	for _, tc := range []struct{ earlier, latest, want error }{
		{errClientCert, io.EOF, errClientCert},
		{errClientCert, errRefused, errRefused},
		{errRefused, io.EOF, io.EOF},
		{io.EOF, errClientCert, errClientCert},
		{nil, io.EOF, io.EOF},
	} {
		if got := MoreTelling(tc.earlier, tc.latest); !errors.Is(got, tc.want) {
			t.Errorf("%v and then %v: kept %v", tc.earlier, tc.latest, got)
		}
	}
}
