package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
	"time"

	"github.com/etcdx/etcdx/internal/cause"
)

// loadTLS returns the TLS config that s asks for, and adds warnings about its
// files. As in etcdctl there is none unless a TLS flag is set, and an endpoint
// with no scheme then stays plain.
func (s *settings) loadTLS(now time.Time) (*tls.Config, error) {
	switch {
	case s.cert.given() && !s.key.given():
		return nil, fmt.Errorf("%s needs --key as well", s.cert.origin)
	case s.key.given() && !s.cert.given():
		return nil, fmt.Errorf("%s needs --cert as well", s.key.origin)
	case !s.wantsTLS():
		return nil, nil
	}

	ca, caErr := readPEM(s.cacert)
	cert, certErr := readPEM(s.cert)
	key, keyErr := readPEM(s.key)
	if err := cmp.Or(caErr, certErr, keyErr); err != nil {
		return nil, err
	}

	cfg := &tls.Config{InsecureSkipVerify: s.skipVerify, ServerName: s.serverName()}
	if err := s.trust(cfg, ca); err != nil {
		return nil, err
	}
	if err := s.present(cfg, cert, key, now); err != nil {
		return nil, err
	}
	for _, f := range []pemFile{ca, cert, key} {
		if err := f.damage(); err != nil {
			s.warn(err.Error(), "etcd and etcdctl skip that block too: copy the file again")
		}
	}
	return cfg, nil
}

func (s *settings) wantsTLS() bool {
	return s.cacert.given() || s.cert.given() || s.skipVerify || !s.insecureTransport || s.serverName() != ""
}

// trust has cfg trust the certificates in ca, if that was given.
func (s *settings) trust(cfg *tls.Config, ca pemFile) error {
	if !ca.given() {
		return nil
	}
	roots, err := ca.certificates(isRoot)
	if err != nil {
		return cmp.Or(ca.damage(), err)
	}
	cfg.RootCAs = x509.NewCertPool()
	for _, root := range roots {
		cfg.RootCAs.AddCert(root)
	}
	s.compareRoots(ca, cfg.RootCAs)
	return nil
}

// present has cfg present cert, if that was given.
func (s *settings) present(cfg *tls.Config, cert, key pemFile, now time.Time) error {
	if !cert.given() {
		return nil
	}
	pair, err := keyPair(cert, key, now)
	if err != nil {
		return cmp.Or(cert.damage(), key.damage(), err)
	}
	// etcdctl too presents it whichever CAs the server asks for.
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	s.comparePair(cert, key, pair)
	return nil
}

func keyPair(cert, key pemFile, now time.Time) (tls.Certificate, error) {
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
func (f pemFile) certificates(matches func(*pem.Block) bool) ([]*x509.Certificate, error) {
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
