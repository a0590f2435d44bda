// Package certs makes throwaway certificate authorities and certificates.
package certs

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"
)

// A Spec describes a certificate. Every certificate can identify both a server
// and a client.
type Spec struct {
	CommonName string // the etcd user, in a client certificate
	DNSNames   []string
	IPs        []net.IP
	NotBefore  time.Time // default: 30 days ago
	NotAfter   time.Time // default: in 30 days
}

const defaultValidity = 30 * 24 * time.Hour

// Loopback describes a certificate for localhost and 127.0.0.1.
func Loopback() Spec {
	return Spec{DNSNames: []string{"localhost"}, IPs: []net.IP{net.IPv4(127, 0, 0, 1)}}
}

// Expired returns s with a validity that ended an hour ago.
func (s Spec) Expired() Spec { return s.ExpiringIn(-time.Hour) }

// ExpiringIn returns s with a validity that ends d from now, rounded down to a
// whole second as X.509 requires.
func (s Spec) ExpiringIn(d time.Duration) Spec {
	s.NotAfter = time.Now().Add(d).Truncate(time.Second)
	return s
}

func (s Spec) template() *x509.Certificate {
	if s.NotBefore.IsZero() {
		s.NotBefore = time.Now().Add(-defaultValidity)
	}
	if s.NotAfter.IsZero() {
		s.NotAfter = time.Now().Add(defaultValidity)
	}
	return &x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"etcdx tests"}, CommonName: s.CommonName},
		DNSNames:    s.DNSNames,
		IPAddresses: s.IPs,
		NotBefore:   s.NotBefore,
		NotAfter:    s.NotAfter,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
}

// A Cert is a certificate with its ECDSA P-256 key.
type Cert struct {
	X509    *x509.Certificate
	CertPEM []byte
	KeyPEM  []byte

	key *ecdsa.PrivateKey
}

// newCert signs template with a new key. A nil issuer makes it self-signed.
func newCert(template *x509.Certificate, issuer *Cert) (*Cert, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, fmt.Errorf("generating a key: %w", err)
	}
	keyDER, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, fmt.Errorf("encoding a key: %w", err)
	}
	if issuer == nil {
		issuer = &Cert{X509: template, key: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.X509, key.Public(), issuer.key)
	if err != nil {
		return nil, fmt.Errorf("signing a certificate: %w", err)
	}
	parsed, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("parsing a new certificate: %w", err)
	}
	return &Cert{
		X509:    parsed,
		CertPEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		KeyPEM:  pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER}),
		key:     key,
	}, nil
}

// TLS returns the certificate in the form that tls.Config takes.
func (c *Cert) TLS() tls.Certificate {
	return tls.Certificate{Certificate: [][]byte{c.X509.Raw}, PrivateKey: c.key, Leaf: c.X509}
}

// Files holds the paths of a certificate and its key.
type Files struct{ Cert, Key string }

// Write stores the certificate and its key in dir, as name.crt and name.key.
func (c *Cert) Write(dir, name string) (Files, error) {
	f := Files{Cert: filepath.Join(dir, name+".crt"), Key: filepath.Join(dir, name+".key")}
	if err := os.WriteFile(f.Cert, c.CertPEM, 0o600); err != nil {
		return Files{}, err
	}
	if err := os.WriteFile(f.Key, c.KeyPEM, 0o600); err != nil {
		return Files{}, err
	}
	return f, nil
}

// A CA is a self-signed certificate authority.
type CA struct{ *Cert }

// NewCA returns an authority with a new key. All of them have the same name, so
// a second one is what an operator gets by regenerating the first.
func NewCA() (*CA, error) {
	template := Spec{CommonName: "etcdx test CA"}.template()
	template.IsCA = true
	template.BasicConstraintsValid = true
	template.KeyUsage |= x509.KeyUsageCertSign
	cert, err := newCert(template, nil)
	if err != nil {
		return nil, err
	}
	return &CA{cert}, nil
}

// Issue returns a certificate signed by ca.
func (ca *CA) Issue(spec Spec) (*Cert, error) {
	return newCert(spec.template(), ca.Cert)
}

// Pool returns a pool that holds only ca.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.X509)
	return pool
}

// ClientTLS returns a client configuration that trusts only ca. It presents
// cert, which may be nil or come from another authority.
func (ca *CA) ClientTLS(cert *Cert) *tls.Config {
	cfg := &tls.Config{RootCAs: ca.Pool()}
	if cert != nil {
		cfg.Certificates = []tls.Certificate{cert.TLS()}
	}
	return cfg
}

// MutualTLS returns a server configuration that presents cert, and demands a
// client certificate signed by ca.
func (ca *CA) MutualTLS(cert *Cert) *tls.Config {
	return &tls.Config{
		Certificates: []tls.Certificate{cert.TLS()},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    ca.Pool(),
	}
}
