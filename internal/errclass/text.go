package errclass

import (
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx/internal/cause"
)

// This file holds all searching of error text. That is fragile by nature, so it
// comes last, after types and exact messages. Text that it does not recognize
// counts as maybe applied.

// inspectLine classifies one line of an error that arrived with code.
func inspectLine(code codes.Code, line string) Classification {
	if flattened, ok := statusCodeIn(line); ok {
		code = flattened
	}
	known := knownIn(line)
	if namesCause := known.Class.weight() > DeadlineExceeded.weight(); namesCause {
		return known
	}
	byCode := inspectCode(code)
	if v, ok := inspectNetworkText(line); ok {
		v.Expired = byCode.Expired || known.Expired
		return v
	}
	if known.Class == OK || byCode.Class == Unavailable { // which explains more than a context's error
		return byCode
	}
	return known
}

// knownIn joins the classifications of the known errors in line, from left to
// right. If one is a prefix of another, the longer counts.
func knownIn(line string) Classification {
	v := noError
	for {
		var first *knownError
		at := len(line)
		for i := range knownErrors {
			k := &knownErrors[i]
			j := strings.Index(line, k.text)
			isEarlier := j >= 0 && j < at
			isLonger := j == at && len(k.text) > len(first.text)
			if isEarlier || isLonger {
				first, at = k, j
			}
		}
		if first == nil {
			return v
		}
		v = v.join(first.classification())
		line = line[at+len(first.text):]
	}
}

// statusCodeIn finds the code of a flattened gRPC status.
func statusCodeIn(line string) (codes.Code, bool) {
	_, rest, found := strings.Cut(line, "rpc error: code = ")
	if !found {
		return 0, false
	}
	name, _, _ := strings.Cut(rest, " ")
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		if code.String() == name {
			return code, true
		}
	}
	return 0, false
}

// inspectNetworkText recognizes failures to connect, as net, crypto/tls and
// gRPC word them.
func inspectNetworkText(line string) (Classification, bool) {
	// gRPC uses these words only for a connection that carried no request.
	neverSent := cause.ContainsAny(line, "transport: Error while dialing", "transport: authentication handshake failed",
		"error reading server preface", "transport: failed to write client preface")

	aboutCertificate := strings.Contains(line, "certificate")
	refusedHandshake := strings.Contains(line, cause.AlertText) && (neverSent || aboutCertificate)

	v := Classification{Class: Unavailable, effect: effect(!neverSent), Code: codes.Unavailable}
	switch {
	case cause.ContainsAny(line, "x509: ", cause.NotTLSText, "server gave HTTP response to HTTPS client"), refusedHandshake:
		v.Class = TLS
	case neverSent, cause.ContainsAny(line, "connection refused", "no such host", "dial tcp", "dial unix"): // stays Unavailable
	default:
		return Classification{}, false
	}
	return v, true
}
