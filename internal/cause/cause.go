// Package cause puts a failure to connect into plain words: what is wrong, and
// what to check.
package cause

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"time"
)

// ErrNoAnswer is the cause for an endpoint that has neither accepted nor
// refused a connection.
var ErrNoAnswer = errors.New("no answer to the connection attempt")

// Reason is a way in which connecting fails.
type Reason int

// The reasons.
const (
	Other       Reason = iota
	BadAddress         // the dialer cannot make sense of the endpoint
	UnknownHost        // the name does not resolve
	Refused            // nothing listens there
	NoAnswer           // nothing came back in time
	HungUp             // the other side closed the connection before sending anything
	NotGRPC            // the other side speaks HTTP/1.1 or something else
	NotTLS             // the other side answered TLS in plain text
	ServerCert         // this side refused the server's certificate
	ClientCert         // the server refused this side's certificate
	Handshake          // TLS failed for another reason
	NoTunnel           // an HTTP proxy was reached, and opened no tunnel
)

// crypto/tls has no error values for these, and gRPC may flatten its errors to text.
const (
	NotTLSText = "first record does not look like a TLS handshake"
	AlertText  = "remote error: tls: "
)

// Original strips gRPC's wrapping from a connection error.
func Original(err error) error {
	var wrapped interface{ Origin() error }
	if errors.As(err, &wrapped) {
		return wrapped.Origin()
	}
	return err
}

// ReasonOf returns the reason for err. No error at all means that the attempt is still unanswered.
func ReasonOf(err error) Reason {
	if err == nil {
		return NoAnswer
	}
	text := err.Error()
	has := func(parts ...string) bool { return ContainsAny(text, parts...) }
	switch {
	case has(tunnelTexts...): // first, since the proxy's answer may hold any of the words below
		return NoTunnel
	case is[*tls.CertificateVerificationError](err), has("x509: "):
		return ServerCert
	case is[tls.RecordHeaderError](err), has(NotTLSText):
		return NotTLS
	case has("HTTP/1.1", "frame too large", "not a settings frame", "ALPN", "no application protocol"):
		return NotGRPC
	case has(AlertText) && has("certificate"):
		return ClientCert
	case has("tls: "):
		return Handshake
	case is[*net.AddrError](err), has("unknown port"):
		return BadAddress
	case is[*net.DNSError](err), has("no such host"):
		return UnknownHost
	case has("connection refused", "actively refused"), errors.Is(err, os.ErrNotExist):
		return Refused
	case errors.Is(err, ErrNoAnswer), errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded),
		errors.Is(err, net.ErrClosed): // gRPC gives up on a silent server by closing the socket that it reads
		return NoAnswer
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), strings.HasSuffix(text, "EOF"), strings.HasSuffix(text, `EOF"`),
		has("connection reset", "broken pipe", "forcibly closed"):
		return HungUp
	default:
		return Other
	}
}

// ContainsAny reports whether one of parts is in text.
func ContainsAny(text string, parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// Certificate reports whether one side refused the other's certificate, which no retry mends.
func (r Reason) Certificate() bool { return r == ServerCert || r == ClientCert }

// TLS reports whether r is certainly a failure of TLS. HungUp may be one too; see FailedTLS.
func (r Reason) TLS() bool { return r.Certificate() || r == NotTLS || r == Handshake }

// MoreTelling returns the more informative of two successive causes. That is the
// latest, with one exception: under TLS 1.3, a refused client certificate shows
// on some attempts only as a broken connection.
func MoreTelling(earlier, latest error) error {
	if ReasonOf(latest) == HungUp && ReasonOf(earlier) == ClientCert {
		return earlier
	}
	return latest
}

// Describe says what is wrong, on one line.
func Describe(err error) string {
	switch ReasonOf(err) {
	case ServerCert:
		return describeCertificate(err)
	case ClientCert:
		_, alert, _ := strings.Cut(err.Error(), AlertText)
		return fmt.Sprintf("the server rejected the client certificate (%s)", strings.TrimRight(alert, `"`))
	case NoTunnel:
		return describeTunnel(err)
	case NotTLS:
		return "the server did not answer in TLS"
	case NotGRPC:
		if strings.Contains(err.Error(), "HTTP/1.1") {
			return "the server answered in HTTP/1.1, not gRPC"
		}
		return "the server does not speak gRPC (HTTP/2) on this port"
	case UnknownHost:
		if dns, ok := errors.AsType[*net.DNSError](err); ok {
			return fmt.Sprintf("cannot look up %s: %s", dns.Name, dns.Err)
		}
	case Refused:
		if errors.Is(err, os.ErrNotExist) {
			return "no such socket file"
		}
		return "connection refused"
	case NoAnswer:
		return ErrNoAnswer.Error()
	case HungUp:
		return "the server closed the connection before it was set up"
	}
	return err.Error()
}

func describeCertificate(err error) string {
	if e, ok := errors.AsType[x509.HostnameError](err); ok && e.Certificate != nil {
		names := Names(e.Certificate)
		if len(names) == 0 {
			return fmt.Sprintf("the server certificate is not valid for %s: it holds no names or addresses at all", e.Host)
		}
		return fmt.Sprintf("the server certificate is not valid for %s, only for %s", e.Host, strings.Join(names, ", "))
	}
	if e, ok := errors.AsType[x509.UnknownAuthorityError](err); ok && e.Cert != nil {
		return fmt.Sprintf("the server certificate is signed by an unknown authority (%s)", e.Cert.Issuer)
	}
	invalid, _ := errors.AsType[x509.CertificateInvalidError](err)
	if invalid.Reason == x509.Expired && invalid.Cert != nil {
		return describeDates(invalid.Cert)
	}
	text := err.Error()
	if _, detail, found := strings.Cut(text, "x509: "); found {
		text = strings.TrimRight(detail, `"`)
	}
	return "the server certificate is not accepted: " + text
}

func describeDates(cert *x509.Certificate) string {
	whose := "the server certificate"
	if cert.IsCA {
		whose = fmt.Sprintf("the CA certificate (%s)", cert.Subject)
	}
	if time.Now().Before(cert.NotBefore) {
		return fmt.Sprintf("%s is not valid until %s", whose, Date(cert.NotBefore))
	}
	return fmt.Sprintf("%s expired on %s", whose, Date(cert.NotAfter))
}

// Names returns every name and address that cert is valid for.
func Names(cert *x509.Certificate) []string {
	names := append([]string(nil), cert.DNSNames...)
	for _, ip := range cert.IPAddresses {
		names = append(names, ip.String())
	}
	return names
}

// Date formats a certificate's date.
func Date(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 MST") }
