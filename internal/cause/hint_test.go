package cause

import (
	"io"
	"strings"
	"testing"
)

const (
	noPort   = "the endpoint has no port: etcd's client port is usually 2379"
	brackets = "brackets go around an IPv6 address only, and the port follows them: write host:2379 or [::1]:2379"
	joined   = "this looks like a comma-joined list: give each endpoint as an entry of its own"
)

var addressHints = map[string]string{
	"etcd-0:2379":                 "",
	"HTTPS://etcd-0:2379/":        "",
	"[::1]:2379":                  "",
	"unix:///run/a,b.sock":        "",
	"unixs:etcd.sock":             "",
	"etcd-0":                      noPort,
	"etcd-0:":                     noPort,
	"[::1]":                       noPort,
	"https://etcd-0/path:1":       noPort,
	"[fe80::1%eth0]:2379":         "",
	"[127.0.0.1:2379]":            brackets,
	"http://[etcd-0:2379]":        brackets,
	"[http://a:2379]":             brackets,
	"[a:2379, b:2379]":            brackets,
	"[::1]:2379,[::2]:2379":       joined,
	"a:2379,b:2379":               joined,
	"http://a:2379,http://b:2379": joined,
	"grpc://etcd-0:2379":          `unknown scheme "grpc": use http, https, unix or unixs`,
}

func TestASlipInTheEndpointIsPointedOut(t *testing.T) {
	for endpoint, want := range addressHints {
		if got := (Failure{Err: io.ErrShortWrite}).Hint(endpoint, false); got != want {
			t.Errorf("%s: got %q, want %q", endpoint, got, want)
		}
	}
}

func TestAnEndpointThatReachedAServerIsNotBlamed(t *testing.T) {
	for _, a := range []Failure{{Err: errRefused, HasWorked: true}, {Err: errClientCert}} {
		if got, want := a.Hint("etcd-0", false), a.Hint("etcd-0:2379", false); got != want {
			t.Errorf("%+v: got %q, want %q", a, got, want)
		}
	}
}

func TestAHangUpIsBlamedOnTLSOnlyIfTheOtherHandshakeWorks(t *testing.T) {
	for _, tc := range []struct {
		attempt               Failure
		droppedTLS, failedTLS bool
		hint                  string
	}{
		{Failure{Err: io.EOF, HasWorked: true}, true, false, "check that etcd is running behind any proxy on the way"},
		{Failure{Err: io.EOF}, false, false, "check that etcd is running behind any proxy on the way"},
		{Failure{Err: io.EOF, TLS: true, WrongScheme: true}, false, true,
			"the port likely serves plain text, not TLS: use http://, or turn TLS on in etcd"},
		{Failure{Err: io.EOF, WrongScheme: true}, true, true,
			"the port likely expects TLS, and an http:// first endpoint turns TLS off for all endpoints: use https://"},
	} {
		if hint := tc.attempt.Hint("etcd-0:2379", tc.droppedTLS); hint != tc.hint || tc.attempt.FailedTLS() != tc.failedTLS {
			t.Errorf("%+v: FailedTLS is %t, and the hint %q", tc.attempt, tc.attempt.FailedTLS(), hint)
		}
	}
}

func FuzzEndpoint(f *testing.F) {
	for endpoint := range addressHints {
		f.Add(endpoint, "pass")
	}
	f.Add("\x1b[2J\xff://\n", "p@ss:/")
	f.Fuzz(func(t *testing.T, endpoint, password string) {
		hint := Failure{Err: errRefused}.Hint(endpoint, false)
		if hint == "" || strings.ContainsAny(hint, "\r\n") {
			t.Errorf("the hint for %q is %q", endpoint, hint)
		}
		checkEscaped(t, endpoint)
		if redacted := Redact(endpoint, endpoint); !strings.Contains(endpoint, "@") && redacted != endpoint {
			t.Errorf("%q has no password, but became %q", endpoint, redacted)
		}

		// The marks show whether either end of the password survives.
		url := "https://app:BEGIN" + password + "END@etcd-0:2379"
		if got := Redact("dial "+url+": refused", url); strings.Contains(got, "BEGIN") || strings.Contains(got, "END") {
			t.Errorf("%q became %q", url, got)
		}
	})
}
