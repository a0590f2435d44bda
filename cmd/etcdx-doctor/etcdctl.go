package main

// The doctor reads more kinds of input than etcdctl does. This file finds out
// whether etcdctl would read the same, so that a healthy report does not speak
// for input that the next program fails on.

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/csv"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/tlsutil"

	"github.com/etcdx/etcdx/internal/tlsfiles"
)

const plainTextHint = "save it as plain ASCII, with no byte-order mark and no indentation, and start each block on a new line"

// etcdctlReads reports whether etcdctl finds endpoints in list. It takes the
// list's first line as CSV. Its endpoint commands keep the blanks around an
// entry, and then fail.
func etcdctlReads(list string, endpoints []string) bool {
	entries, err := csv.NewReader(strings.NewReader(list)).Read()
	return err == nil && slices.EqualFunc(entries, endpoints, func(entry, endpoint string) bool {
		// clientv3 parses an HTTP URL, and dials anything else as it is written.
		u, err := url.Parse(entry)
		if err == nil && (u.Scheme == "http" || u.Scheme == "https") {
			entry = u.Scheme + strings.TrimRight(entry[len(u.Scheme):], "/")
		}
		return entry == endpoint
	})
}

// compareFiles warns where etcd's own loader would not find in the files what the doctor did.
func (s *settings) compareFiles(files *tlsfiles.Set) {
	if files.Roots != nil {
		s.compareRoots(files.CA, files.Roots)
	}
	if files.Pair != nil {
		s.comparePair(files.Cert, files.Key, files.Pair)
	}
	for _, f := range []tlsfiles.PEM{files.CA, files.Cert, files.Key} {
		if err := f.Damage(); err != nil {
			s.warn(err.Error(), "etcd and etcdctl skip that block too: copy the file again")
		}
	}
}

// compareRoots warns unless etcd's own loader finds roots in ca.
func (s *settings) compareRoots(ca tlsfiles.PEM, roots *x509.CertPool) {
	if !ca.Regular {
		return // a pipe cannot be read a second time
	}
	switch loaded, err := tlsutil.NewCertPool([]string{ca.Path}); {
	case err != nil:
		s.warn(fmt.Sprintf("%s was read here, but etcd and etcdctl would refuse it (%v)", ca, err),
			"keep only plain certificates in it: no key, revocation list or trust settings")
	case !loaded.Equal(roots):
		s.warn(fmt.Sprintf("%s was read here, but etcd and etcdctl would miss some or all of it", ca), plainTextHint)
	}
}

// comparePair warns unless etcd's own loader finds pair in cert and key.
func (s *settings) comparePair(cert, key tlsfiles.PEM, pair *tls.Certificate) {
	refused := fmt.Sprintf("%s and %s were read here, but etcd and etcdctl would refuse them", cert, key)
	if !cert.Regular || !key.Regular {
		s.warn(refused, "they read both again for each connection, so give files and not pipes")
		return
	}
	switch loaded, err := tlsutil.NewCert(cert.Path, key.Path, nil); {
	case err != nil:
		s.warn(fmt.Sprintf("%s (%v)", refused, err), plainTextHint)
	case !slices.EqualFunc(loaded.Certificate, pair.Certificate, bytes.Equal):
		s.warn(fmt.Sprintf("%s was read here, but etcd and etcdctl would miss some or all of it", cert), plainTextHint)
	}
}
