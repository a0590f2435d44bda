package testbed

import (
	"fmt"
	"strconv"
	"time"

	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// Config describes a cluster. The zero value is one member, with neither TLS
// nor auth.
type Config struct {
	// Size is the number of voting members. The default is 1.
	Size int

	// TLS serves clients over TLS, with a certificate from Cluster.CA.
	TLS bool
	// ClientCertAuth also demands a client certificate from Cluster.CA. It
	// implies TLS.
	ClientCertAuth bool
	// ServerCert replaces certs.Loopback as the members' certificate, and
	// implies TLS. Admin and Member.Client work however flawed it is.
	ServerCert *certs.Spec

	// Auth calls EnableAuth once the cluster is up.
	Auth bool
	// JWT makes the members issue signed tokens instead of simple ones.
	JWT bool
	// TokenTTL is a token's life, in whole seconds. The default is etcd's, five
	// minutes. A simple token's life starts again with each use.
	TokenTTL time.Duration

	// AdvertiseClientURL is what every member advertises in place of its proxy.
	AdvertiseClientURL string

	// Fsync has the members sync what they write.
	Fsync bool

	// ElectionTimeout is the members'. The heartbeat is a tenth of it. The default is
	// etcd's 1 s.
	ElectionTimeout time.Duration

	// Flags are passed to every member last, so they override the harness's own.
	Flags []string
}

func (cfg Config) withDefaults() Config {
	cfg.Size = max(cfg.Size, 1)
	cfg.TLS = cfg.TLS || cfg.ClientCertAuth || cfg.ServerCert != nil
	if cfg.ServerCert == nil {
		cfg.ServerCert = new(certs.Loopback())
	}
	if cfg.TokenTTL == 0 {
		cfg.TokenTTL = 5 * time.Minute
	}
	if cfg.ElectionTimeout == 0 {
		cfg.ElectionTimeout = time.Second
	}
	return cfg
}

// ClientURL returns the URL of a port that serves etcd's clients.
func (c *Cluster) ClientURL(addr string) string {
	if c.Config.TLS {
		return "https://" + addr
	}
	return "http://" + addr
}

// flags returns a member's command line. Every flag here exists in etcd 3.4 to 3.7.
func (m *Member) flags(token, initialCluster, state string) []string {
	c, cfg := m.cluster, m.cluster.Config
	advertised := cfg.AdvertiseClientURL
	if advertised == "" {
		advertised = m.Endpoint()
	}
	flags := []string{
		"--name=" + m.Name,
		"--data-dir=" + m.DataDir(),
		"--initial-cluster=" + initialCluster,
		"--initial-cluster-state=" + state,
		"--initial-cluster-token=" + token,
		"--listen-client-urls=" + m.DirectEndpoint(),
		"--advertise-client-urls=" + advertised,
		"--listen-metrics-urls=http://" + m.MetricsAddr(),

		// Peers dial with TLS, which ends at the proxy: see Isolate.
		"--listen-peer-urls=http://" + m.peerPort.Addr(),
		"--initial-advertise-peer-urls=" + m.PeerURL(),
		"--peer-cert-file=" + m.peerFiles.Cert,
		"--peer-key-file=" + m.peerFiles.Key,
		"--peer-trusted-ca-file=" + c.CAFile,

		// Defaults from 3.5 on. Without pre-vote, a member that rejoins forces an election.
		"--logger=zap",
		"--pre-vote=true",

		fmt.Sprintf("--election-timeout=%d", cfg.ElectionTimeout.Milliseconds()),
		fmt.Sprintf("--heartbeat-interval=%d", cfg.ElectionTimeout.Milliseconds()/10),

		// What is written outlives SIGKILL without fsync, and a busy disk then
		// causes no elections.
		"--unsafe-no-fsync=" + strconv.FormatBool(!cfg.Fsync),
		"--bcrypt-cost=4",
		"--enable-grpc-gateway=false",
		// The check refuses a new member for the cluster's first five seconds.
		"--strict-reconfig-check=false",
	}
	if cfg.TLS {
		flags = append(flags, "--cert-file="+c.ServerFiles.Cert, "--key-file="+c.ServerFiles.Key)
	}
	if cfg.ClientCertAuth {
		flags = append(flags, "--client-cert-auth=true", "--trusted-ca-file="+c.CAFile)
	}
	if cfg.JWT {
		flags = append(flags, fmt.Sprintf("--auth-token=jwt,sign-method=ES256,priv-key=%s,ttl=%s", c.ServerFiles.Key, cfg.TokenTTL))
	} else {
		flags = append(flags, fmt.Sprintf("--auth-token-ttl=%d", max(cfg.TokenTTL/time.Second, 1)))
	}
	return append(flags, cfg.Flags...)
}
