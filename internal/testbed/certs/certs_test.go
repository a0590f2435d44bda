package certs

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"testing"
)

func TestEachFlawFailsVerificationInItsOwnWay(t *testing.T) {
	ca := MustCA(t)
	verify := func(issuer *CA, spec Spec) error {
		_, err := issuer.MustIssue(t, spec).X509.Verify(x509.VerifyOptions{Roots: ca.Pool(), DNSName: "127.0.0.1"})
		return err
	}

	if err := verify(ca, Loopback()); err != nil {
		t.Errorf("sound certificate: %v", err)
	}
	if err := verify(ca, Spec{DNSNames: []string{"other.test"}}); !errors.As(err, new(x509.HostnameError)) {
		t.Errorf("wrong name: got %v", err)
	}
	if err := verify(MustCA(t), Loopback()); !errors.As(err, new(x509.UnknownAuthorityError)) {
		t.Errorf("regenerated CA: got %v", err)
	}
	var invalid x509.CertificateInvalidError
	if err := verify(ca, Loopback().Expired()); !errors.As(err, &invalid) || invalid.Reason != x509.Expired {
		t.Errorf("expired: got %v", err)
	}
}

func TestWrittenFilesLoad(t *testing.T) {
	files, err := MustCA(t).MustIssue(t, Loopback()).Write(t.TempDir(), "server")
	if err != nil {
		t.Fatal(err)
	}
	if _, err := tls.LoadX509KeyPair(files.Cert, files.Key); err != nil {
		t.Error(err)
	}
}
