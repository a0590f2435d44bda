package etcdxtest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/etcdx/etcdx/internal/testbed"
)

// An Option changes how [NewCluster] starts a cluster.
type Option func(*settings)

type settings struct{ testbed.Config }

// WithTLS has the members serve TLS and demand a client certificate. Config then has the
// CA, and a certificate that names the user root. The default is plain text.
func WithTLS() Option {
	return func(s *settings) { s.ClientCertAuth = true }
}

// WithAuth turns auth on. Config then logs in as root, and so does [Cluster.Leader], so
// leave that password as it is. The default is no auth.
func WithAuth() Option {
	return func(s *settings) { s.Auth = true }
}

// WithFlags passes etcd's own flags to each member, as in
// WithFlags("--quota-backend-bytes=1000000"). They override what this package sets, except
// that a member's name, folders and listeners cannot be changed.
func WithFlags(flags ...string) Option {
	return func(s *settings) { s.Flags = append(s.Flags, flags...) }
}

// reservedFlags would put a member out of the cluster's reach, or leave its files behind.
var reservedFlags = []string{
	"name", "data-dir", "wal-dir", "config-file", "initial-cluster",
	"listen-client-urls", "listen-peer-urls", "initial-advertise-peer-urls",
}

func checkFlags(flags []string) error {
	for _, flag := range flags {
		name, _, _ := strings.Cut(strings.TrimLeft(flag, "-"), "=")
		if strings.HasPrefix(flag, "-") && slices.Contains(reservedFlags, name) {
			return fmt.Errorf("WithFlags cannot set --%s, because the cluster chooses each member's name, folders and addresses", name)
		}
	}
	return nil
}
