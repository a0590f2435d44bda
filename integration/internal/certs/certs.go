// Package certs forwards to the package of this name in internal/testbed.
package certs

import "github.com/etcdx/etcdx/internal/testbed/certs"

// The types.
type (
	CA    = certs.CA
	Cert  = certs.Cert
	Files = certs.Files
	Spec  = certs.Spec
)

// The functions.
var (
	Loopback = certs.Loopback
	MustCA   = certs.MustCA
	NewCA    = certs.NewCA
)
