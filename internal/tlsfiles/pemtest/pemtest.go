// Package pemtest makes PEM files for the quick tests of etcdconfig and the doctor.
package pemtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
)

// NewPair returns a certificate that is valid for an hour, and its key.
func NewPair(t testing.TB, from time.Time) (cert, key string) {
	t.Helper()
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{NotBefore: from, NotAfter: from.Add(time.Hour)}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	if err != nil {
		t.Fatal(err)
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	if err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})),
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
}

// Pool returns a pool of the certificates in text.
func Pool(text string) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(text))
	return pool
}

// Write saves text at path, and returns the path. For no text it returns no path.
func Write(t testing.TB, path, text string) string {
	t.Helper()
	if text == "" {
		return ""
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// Pipe returns the path of a pipe that holds text, as a shell's <(...) does.
func Pipe(t testing.TB, text string) string {
	t.Helper()
	if runtime.GOOS == "windows" {
		t.Skip("there is no /dev/fd")
	}
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = r.Close() })
	if _, err := w.WriteString(text); errors.Join(err, w.Close()) != nil {
		t.Fatal("cannot fill the pipe")
	}
	return fmt.Sprint("/dev/fd/", r.Fd())
}

// Forms are the ways in which people save a PEM file.
var Forms = map[string]struct {
	Save func(string) string
	// EtcdReads is set if etcd's own loader reads two such files, joined.
	EtcdReads bool
}{
	"as is":              {func(s string) string { return s }, true},
	"CRLF":               {func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") }, true},
	"text above":         {func(s string) string { return "Bag Attributes\n  name: caf\xe9\n" + s }, true},
	"byte-order mark":    {func(s string) string { return "\ufeff" + s }, false},
	"CR":                 {func(s string) string { return strings.ReplaceAll(s, "\n", "\r") }, false},
	"indented":           {func(s string) string { return "  " + strings.ReplaceAll(s, "\n", "\n  ") }, false},
	"no final newline":   {strings.TrimSpace, false},
	"UTF-16":             {func(s string) string { return "\xff\xfe" + strings.Join(strings.Split(s, ""), "\x00") + "\x00" }, false},
	"UTF-16, big-endian": {func(s string) string { return "\xfe\xff\x00" + strings.Join(strings.Split(s, ""), "\x00") }, false},
}
