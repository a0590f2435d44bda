package cause

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
)

// A Failure is why there is no connection, with what helps to interpret that.
type Failure struct {
	Err error
	// TLS is set if this side speaks TLS.
	TLS bool
	// HasWorked is set if the same settings have connected there before.
	HasWorked bool
	// CustomDialer is set if the caller dials, and so may give an endpoint any
	// meaning.
	CustomDialer bool
	// WrongScheme is set if the other kind of handshake, with TLS in place of
	// plain text or the reverse, got an answer there.
	WrongScheme bool
	// Shared is set if Err is the client's latest failure, which may be another endpoint's.
	Shared bool
}

// SharedHint goes with an error that may be about another endpoint.
const SharedHint = "this is the latest failure of any endpoint, and may not be this one's"

// FailedTLS reports whether TLS is what failed. If only one side speaks TLS, all
// that the client sees is a closed connection, and a proxy whose backend is down
// looks the same. Only the other handshake tells them apart.
func (f Failure) FailedTLS() bool {
	reason := ReasonOf(f.Err)
	return reason.TLS() || reason == HungUp && f.WrongScheme
}

// Hint says what to check, or nothing. The endpoint is as the caller wrote it.
// droppedTLS is set if clientv3 ignored a wish for TLS because the first
// endpoint is an http:// URL.
func (f Failure) Hint(endpoint string, droppedTLS bool) string {
	if f.Shared {
		return SharedHint
	}
	return cmp.Or(f.typoHint(endpoint), f.proxyHint(endpoint), f.reasonHint(droppedTLS))
}

// typoHint blames the way the endpoint is written, unless a server was reached there.
func (f Failure) typoHint(endpoint string) string {
	reason := ReasonOf(f.Err)
	reachedServer := reason.TLS() || f.HasWorked
	// A custom dialer may accept any text, so only its own complaint shows a typo.
	mayHaveMeaning := f.CustomDialer && reason != BadAddress
	if reachedServer || mayHaveMeaning {
		return ""
	}
	return addressHint(endpoint)
}

// fixedHints has the reasons whose hint depends on nothing else.
var fixedHints = map[Reason]string{
	BadAddress:  "write the endpoint as host:port, with an IPv6 address in brackets",
	UnknownHost: "check the host name and DNS",
	Refused:     "check that etcd is running and listens for clients there",
	NoAnswer:    "check the address, firewalls on the way, and that the member is not hung or still starting",
	NotGRPC:     "check that this is etcd's client port, not its metrics or peer port",
	NotTLS:      "the port likely serves plain text: use http://, or turn TLS on in etcd",
	ClientCert:  "check that a client certificate is configured, has not expired, and is signed by a CA that etcd trusts",
	Handshake:   "check that both sides allow the same TLS versions and ciphers",
}

func (f Failure) reasonHint(droppedTLS bool) string {
	switch reason := ReasonOf(f.Err); reason {
	case ServerCert:
		return certificateHint(f.Err)
	case HungUp:
		return f.hungUpHint(droppedTLS)
	default:
		return fixedHints[reason]
	}
}

func (f Failure) hungUpHint(droppedTLS bool) string {
	switch {
	case !f.WrongScheme && f.TLS && !f.HasWorked:
		return "check that etcd is running behind any proxy on the way, and that it accepts the client certificate"
	case !f.WrongScheme:
		return "check that etcd is running behind any proxy on the way"
	case f.TLS:
		return "the port likely serves plain text, not TLS: use http://, or turn TLS on in etcd"
	case droppedTLS:
		return "the port likely expects TLS, and an http:// first endpoint turns TLS off for all endpoints: use https://"
	default:
		return "the port likely expects TLS: use https:// and a TLS config"
	}
}

func certificateHint(err error) string {
	invalid, _ := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case is[x509.HostnameError](err):
		return "dial a name that it holds, or reissue it with this one"
	case is[x509.UnknownAuthorityError](err):
		return "check that the client trusts the CA that signed it, which may have been regenerated"
	case invalid.Reason == x509.Expired:
		return "renew it, or check this machine's clock"
	default:
		return "check the server certificate and the client's CA"
	}
}

// addressHint points out a typo in an endpoint, or returns "".
func addressHint(endpoint string) string {
	if IsSocket(endpoint) {
		return ""
	}
	if strayBrackets(endpoint) {
		return "brackets go around an IPv6 address only, and the port follows them: write host:2379 or [::1]:2379"
	}
	if strings.Contains(endpoint, ",") {
		return "this looks like a comma-joined list: give each endpoint as an entry of its own"
	}
	host := endpoint
	if scheme, rest, found := strings.Cut(endpoint, "://"); found {
		if s := strings.ToLower(scheme); s != "http" && s != "https" {
			return fmt.Sprintf("unknown scheme %q: use http, https, unix or unixs", scheme)
		}
		host, _, _ = strings.Cut(rest, "/")
	}
	_, port, err := net.SplitHostPort(host)
	endsInColon := err == nil && port == ""
	hasNoColon := err != nil && strings.Contains(err.Error(), "missing port")
	if endsInColon || hasNoColon {
		return "the endpoint has no port: etcd's client port is usually 2379"
	}
	return ""
}

// strayBrackets reports whether brackets enclose the port too, as in
// [127.0.0.1:2379]. It is how Go and YAML print a list.
func strayBrackets(endpoint string) bool {
	_, rest, opened := strings.Cut(endpoint, "[")
	inside, after, closed := strings.Cut(rest, "]")
	_, err := netip.ParseAddr(inside)
	return opened && closed && err != nil && !strings.HasPrefix(after, ":")
}

// IsSocket reports whether endpoint names a Unix socket.
func IsSocket(endpoint string) bool {
	return strings.HasPrefix(endpoint, "unix:") || strings.HasPrefix(endpoint, "unixs:")
}

// HasScheme reports whether endpoint is a URL with this scheme, in any case.
func HasScheme(endpoint, scheme string) bool {
	return strings.HasPrefix(strings.ToLower(endpoint), scheme+"://")
}
