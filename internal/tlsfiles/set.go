// Package tlsfiles reads a client's CA, certificate and key as people save them, and
// reads them again for each new connection.
package tlsfiles

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
	"time"

	"github.com/etcdx/etcdx/internal/cause"
)

// A Set is the three files at one moment. It never changes.
type Set struct {
	CA, Cert, Key PEM
	Roots         *x509.CertPool   // nil unless CA is given
	Pair          *tls.Certificate // nil unless Cert and Key are given
}

// Read returns what the files hold. Like etcd it skips a block that cannot be decoded,
// if enough is left; Damage tells of that.
func Read(ca, cert, key File) (*Set, error) {
	const needs = "%s needs %s as well"
	switch {
	case cert.Given() && !key.Given():
		return nil, fmt.Errorf(needs, cert.Origin, key.Origin)
	case key.Given() && !cert.Given():
		return nil, fmt.Errorf(needs, key.Origin, cert.Origin)
	}
	caPEM, caErr := readPEM(ca)
	certPEM, certErr := readPEM(cert)
	keyPEM, keyErr := readPEM(key)
	if err := cmp.Or(caErr, certErr, keyErr); err != nil {
		return nil, err
	}
	return parse(caPEM, certPEM, keyPEM)
}

// again returns what the files hold now, which is s if they have not changed. A damaged
// block is an error here, since that is what a half-written file looks like.
func (s *Set) again() (*Set, error) {
	ca, caErr := s.CA.again()
	cert, certErr := s.Cert.again()
	key, keyErr := s.Key.again()
	if err := cmp.Or(caErr, certErr, keyErr); err != nil {
		return nil, err
	}
	if bytes.Equal(ca.text, s.CA.text) && bytes.Equal(cert.text, s.Cert.text) && bytes.Equal(key.text, s.Key.text) {
		return s, nil
	}
	next, err := parse(ca, cert, key)
	if err != nil {
		return nil, err
	}
	return next, next.Damage()
}

// Damage returns an error if one of the files has a block that cannot be decoded.
func (s *Set) Damage() error { return cmp.Or(s.CA.Damage(), s.Cert.Damage(), s.Key.Damage()) }

func parse(ca, cert, key PEM) (*Set, error) {
	s := &Set{CA: ca, Cert: cert, Key: key}
	if ca.Given() {
		roots, err := ca.certificates(isRoot)
		if err != nil {
			return nil, cmp.Or(ca.Damage(), err)
		}
		s.Roots = x509.NewCertPool()
		for _, root := range roots {
			s.Roots.AddCert(root)
		}
	}
	if cert.Given() {
		pair, err := keyPair(cert, key, time.Now())
		if err != nil {
			return nil, cmp.Or(cert.Damage(), key.Damage(), err)
		}
		s.Pair = &pair
	}
	return s, nil
}

func keyPair(cert, key PEM, now time.Time) (tls.Certificate, error) {
	var none tls.Certificate
	if cert.first(isCertificate) == nil && cert.first(isKey) != nil && key.first(isCertificate) != nil {
		return none, fmt.Errorf("%s holds a key and %s a certificate: they are swapped", cert, key)
	}
	chain, err := cert.certificates(isCertificate)
	if err != nil {
		return none, err
	}
	switch block := key.first(isKey); {
	case block == nil:
		return none, key.lacks("private key")
	case strings.Contains(block.Type+block.Headers["Proc-Type"], "ENCRYPTED"):
		return none, fmt.Errorf("%s is encrypted, and etcd's clients need it without a passphrase", key)
	}

	pair, err := tls.X509KeyPair(cert.text, key.text)
	switch leaf := chain[0]; {
	case err != nil && strings.Contains(err.Error(), "does not match"):
		return none, fmt.Errorf("%s does not match the certificate in %s", key, cert)
	case err != nil:
		return none, fmt.Errorf("%s cannot be used: %w", key, err)
	case now.After(leaf.NotAfter):
		return none, fmt.Errorf("%s expired on %s", cert, cause.Date(leaf.NotAfter))
	case now.Before(leaf.NotBefore):
		return none, fmt.Errorf("%s is not valid until %s", cert, cause.Date(leaf.NotBefore))
	default:
		return pair, nil
	}
}

func isCertificate(b *pem.Block) bool { return b.Type == "CERTIFICATE" }
func isKey(b *pem.Block) bool         { return strings.HasSuffix(b.Type, "PRIVATE KEY") }

// isRoot follows etcd's loader, which ignores the type of a block in a CA file.
// OpenSSL also writes TRUSTED CERTIFICATE and X509 CERTIFICATE.
func isRoot(b *pem.Block) bool {
	_, err := x509.ParseCertificate(b.Bytes)
	return err == nil || isCertificate(b)
}

// certificates parses the blocks that match. It returns at least one certificate,
// or an error.
func (f PEM) certificates(matches func(*pem.Block) bool) ([]*x509.Certificate, error) {
	var certs []*x509.Certificate
	for _, block := range f.blocks {
		if !matches(block) {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: certificate %d is damaged: %w", f, len(certs)+1, err)
		}
		certs = append(certs, cert)
	}
	if len(certs) == 0 {
		if f.first(func(b *pem.Block) bool { return b.Type == "TRUSTED CERTIFICATE" }) != nil {
			return nil, fmt.Errorf("%s is in OpenSSL's trusted form, which etcd cannot read here: convert it with openssl x509", f)
		}
		return nil, f.lacks("certificate")
	}
	return certs, nil
}
