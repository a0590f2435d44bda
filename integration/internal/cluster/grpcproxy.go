package cluster

import (
	"strings"

	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// A GRPCProxy is a running "etcd grpc-proxy". It reaches the voters through their
// proxies, and asks the same TLS of its clients as they do.
type GRPCProxy struct {
	// Proxy stands between the grpc-proxy and its clients.
	Proxy *proxy.Proxy

	endpoint string
}

// Endpoint returns the URL that reaches the grpc-proxy through its Proxy.
func (g *GRPCProxy) Endpoint() string { return g.endpoint }

// StartGRPCProxy starts a grpc-proxy, which closes with the cluster, and waits
// until it serves. The flags are passed to it last.
func (c *Cluster) StartGRPCProxy(flags ...string) (*GRPCProxy, error) {
	listen, front, err := c.ReserveProxied(proxy.New)
	if err != nil {
		return nil, err
	}
	name := "grpc-proxy-" + strings.TrimPrefix(listen.Addr(), "127.0.0.1:")
	args := []string{
		"grpc-proxy", "start",
		"--listen-addr=" + listen.Addr(),
		"--endpoints=" + strings.Join(c.Cluster.Endpoints(), ","),
		"--data-dir=" + c.Path(name),
		// It dials what it advertises, and the default is a fixed port.
		"--advertise-client-url=",
	}
	if c.Config.TLS {
		// grpc-proxy refuses to present a certificate that names a user.
		_, nameless, err := c.Issue(name, certs.Spec{})
		if err != nil {
			return nil, err
		}
		args = append(args,
			"--cert-file="+c.ServerFiles.Cert, "--key-file="+c.ServerFiles.Key,
			"--cert="+nameless.Cert, "--key="+nameless.Key, "--cacert="+c.CAFile,
			"--insecure-skip-tls-verify", // Config.ServerCert may be flawed on purpose
		)
	}
	if c.Config.ClientCertAuth {
		args = append(args, "--trusted-ca-file="+c.CAFile)
	}

	p, err := c.RunEtcd(name, append(args, flags...))
	if err != nil {
		return nil, err
	}
	client, err := p.AwaitServing(c.ClientURL(listen.Addr()))
	if err != nil {
		return nil, err
	}
	_ = client.Close()
	if err := front.Accept(); err != nil {
		return nil, err
	}
	return &GRPCProxy{Proxy: front, endpoint: c.ClientURL(front.Addr())}, nil
}
