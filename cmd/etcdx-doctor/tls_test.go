package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"
)

// newPair returns a certificate that is valid for an hour, and its key.
func newPair(t *testing.T, from time.Time) (cert, key string) {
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

// withFiles returns settings for files with these contents, in the current
// directory. An empty one is not given.
func withFiles(t *testing.T, ca, cert, key string) *settings {
	t.Helper()
	write := func(name, text string) file {
		if text == "" {
			return file{}
		}
		if err := os.WriteFile(name+".pem", []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return file{name + ".pem", "--" + name}
	}
	return &settings{cacert: write("cacert", ca), cert: write("cert", cert), key: write("key", key)}
}

func TestPEMIsReadHoweverItWasSaved(t *testing.T) {
	t.Chdir(t.TempDir())
	now := time.Now()
	cert, key := newPair(t, now)
	other, _ := newPair(t, now)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(cert + other))

	for name, tt := range map[string]struct {
		save         func(string) string
		wantWarnings bool
	}{
		"as is":              {func(s string) string { return s }, false},
		"CRLF":               {func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") }, false},
		"text above":         {func(s string) string { return "Bag Attributes\n  name: caf\xe9\n" + s }, false},
		"byte-order mark":    {func(s string) string { return "\ufeff" + s }, true},
		"CR":                 {func(s string) string { return strings.ReplaceAll(s, "\n", "\r") }, true},
		"indented":           {func(s string) string { return "  " + strings.ReplaceAll(s, "\n", "\n  ") }, true},
		"no final newline":   {strings.TrimSpace, true}, // harmless until two are joined
		"UTF-16":             {func(s string) string { return "\xff\xfe" + strings.Join(strings.Split(s, ""), "\x00") + "\x00" }, true},
		"UTF-16, big-endian": {func(s string) string { return "\xfe\xff\x00" + strings.Join(strings.Split(s, ""), "\x00") }, true},
	} {
		s := withFiles(t, tt.save(cert)+tt.save(other), tt.save(cert), tt.save(key))
		cfg, err := s.loadTLS(now)
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if !cfg.RootCAs.Equal(roots) || cfg.GetClientCertificate == nil || (len(s.warnings) > 0) != tt.wantWarnings {
			t.Errorf("%s: all CAs read: %v, warnings: %v", name, cfg.RootCAs.Equal(roots), s.warnings)
		}
	}
}

func TestOneFileMayHoldBothCertificateAndKey(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := newPair(t, time.Now())
	if _, err := withFiles(t, "", key+cert, key+cert).loadTLS(time.Now()); err != nil {
		t.Error(err)
	}
}

func TestEtcdsLoaderSaysWhetherEtcdctlWouldTakeAFile(t *testing.T) {
	t.Chdir(t.TempDir())
	now := time.Now()
	cert, key := newPair(t, now)
	other, _ := newPair(t, now)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(cert))

	const refused, missed = "etcdctl would refuse", "etcdctl would miss some or all"
	for name, tt := range map[string]struct {
		ca, cert, key string
		want          []string
	}{
		"TRUSTED CERTIFICATE": {strings.ReplaceAll(cert, "CERT", "TRUSTED CERT"), cert, key, nil},
		"X509 CERTIFICATE":    {strings.ReplaceAll(cert, "CERT", "X509 CERT"), cert, key, nil},
		"a key among the CAs": {cert + key, cert, key, []string{refused}},
		"a CA cut short":      {cert + other[:100], cert, key, []string{"cut short"}},
		"a marked CA file":    {"\ufeff" + cert, cert, key, []string{missed}},
		"a marked key":        {cert, cert, "\ufeff" + key, []string{refused}},
		"a marked chain":      {cert, cert + "\ufeff" + other, key, []string{missed}},
	} {
		s := withFiles(t, tt.ca, tt.cert, tt.key)
		if cfg, err := s.loadTLS(now); err != nil || !cfg.RootCAs.Equal(roots) {
			t.Errorf("%s: the CA was not read: %v", name, err)
		}
		checkWarnings(t, name, *s, tt.want...)
	}
}

func TestAPipeIsReadOnlyOnce(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("there is no /dev/fd")
	}
	pipe := func(text string) file {
		r, w, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = r.Close() })
		if _, err := w.WriteString(text); errors.Join(err, w.Close()) != nil {
			t.Fatal("cannot fill the pipe")
		}
		return file{fmt.Sprint("/dev/fd/", r.Fd()), "a flag"}
	}
	cert, key := newPair(t, time.Now())
	s := settings{cacert: pipe(cert), cert: pipe(cert), key: pipe(key)}
	if _, err := s.loadTLS(time.Now()); err != nil {
		t.Fatal(err)
	}
	checkWarnings(t, "pipes", s, "etcdctl would refuse them")
}

func TestOnlyATLSFlagTurnsTLSOn(t *testing.T) {
	for args, want := range map[string]*tls.Config{
		"":                                     nil,
		"-d a.test":                            nil,
		"--insecure-discovery=false":           nil,
		"--insecure-transport=false":           {},
		"--insecure-skip-tls-verify":           {InsecureSkipVerify: true},
		"-d a.test --insecure-discovery=false": {ServerName: "a.test"},
	} {
		s, err := parseSettings(strings.Fields(args), environment(""))
		if err != nil {
			t.Fatal(err)
		}
		if cfg, err := s.loadTLS(time.Now()); err != nil || !reflect.DeepEqual(cfg, want) {
			t.Errorf("%q: got %+v, %v", args, cfg, err)
		}
	}
}

func TestABadFileIsNamed(t *testing.T) {
	t.Chdir(t.TempDir())
	now := time.Now()
	cert, key := newPair(t, now)
	_, otherKey := newPair(t, now)
	oldCert, oldKey := newPair(t, now.Add(-2*time.Hour))
	earlyCert, earlyKey := newPair(t, now.Add(time.Hour))

	for _, tt := range []struct{ ca, cert, key, want string }{
		{"hello", "", "", "--cacert cacert.pem holds no certificate in PEM form"},
		{key, "", "", `--cacert cacert.pem holds no certificate, but a block of type "PRIVATE KEY"`},
		{cert[:100], "", "", "cut short or damaged"},
		{"", cert, key[:100], "--key key.pem has a PEM block that is cut short"},
		{cert + strings.ReplaceAll(key, "PRIVATE KEY", "CERTIFICATE"), "", "", "certificate 2 is damaged"},
		{strings.Repeat(" ", maxFileSize+1), "", "", "too large"},
		{"", strings.ReplaceAll(cert, "CERT", "TRUSTED CERT"), key, "convert it with openssl x509"},
		{"", cert, "", "--cert needs --key"},
		{"", "", key, "--key needs --cert"},
		{"", key, cert, "they are swapped"},
		{"", cert, cert, "--key key.pem holds no private key"},
		{"", cert, otherKey, "--key key.pem does not match the certificate in --cert cert.pem"},
		{"", cert, strings.ReplaceAll(key, "PRIVATE", "ENCRYPTED PRIVATE"), "--key key.pem is encrypted"},
		{"", cert, strings.ReplaceAll(cert, "CERTIFICATE", "PRIVATE KEY"), "--key key.pem cannot be used"},
		{"", oldCert, oldKey, "--cert cert.pem expired on"},
		{"", earlyCert, earlyKey, "--cert cert.pem is not valid until"},
	} {
		if _, err := withFiles(t, tt.ca, tt.cert, tt.key).loadTLS(now); err == nil || !strings.Contains(err.Error(), tt.want) {
			t.Errorf("got %v, want %q", err, tt.want)
		}
	}
	for path, want := range map[string]string{
		"absent.pem":               "cannot read --key absent.pem: ",
		strings.Repeat("LS0t", 60): "cannot read the file in --key: ",
	} {
		if _, err := readPEM(file{path, "--key"}); err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "LS0t") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
