package cluster

import (
	"strings"

	"github.com/etcdx/etcdx/integration/internal/certs"
	"github.com/etcdx/etcdx/integration/internal/port"
	"github.com/etcdx/etcdx/integration/internal/proxy"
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

// reserveFront returns a port for a process that serves clients, and a proxy to it.
func (c *Cluster) reserveFront() (*port.Port, *proxy.Proxy, error) {
	listen, err := c.reservePort()
	if err != nil {
		return nil, nil, err
	}
	front, err := c.adopt(proxy.New(listen.Addr()))
	return listen, front, err
}

// StartGRPCProxy starts a grpc-proxy, which closes with the cluster, and waits
// until it serves. The flags are passed to it last.
func (c *Cluster) StartGRPCProxy(flags ...string) (*GRPCProxy, error) {
	listen, front, err := c.reserveFront()
	if err != nil {
		return nil, err
	}
	name := "grpc-proxy-" + strings.TrimPrefix(listen.Addr(), "127.0.0.1:")
	args := []string{
		"grpc-proxy", "start",
		"--listen-addr=" + listen.Addr(),
		"--endpoints=" + strings.Join(endpoints(c.Members), ","),
		"--data-dir=" + c.path(name),
		// It dials what it advertises, and the default is a fixed port.
		"--advertise-client-url=",
	}
	if c.cfg.TLS {
		// grpc-proxy refuses to present a certificate that names a user.
		_, nameless, err := c.issue(name, certs.Spec{})
		if err != nil {
			return nil, err
		}
		args = append(args,
			"--cert-file="+c.serverFiles.Cert, "--key-file="+c.serverFiles.Key,
			"--cert="+nameless.Cert, "--key="+nameless.Key, "--cacert="+c.CAFile,
			"--insecure-skip-tls-verify", // Config.ServerCert may be flawed on purpose
		)
	}
	if c.cfg.ClientCertAuth {
		args = append(args, "--trusted-ca-file="+c.CAFile)
	}

	p, err := c.spawn(name, append(args, flags...))
	if err != nil {
		return nil, err
	}
	client, err := c.awaitServing(p, c.clientURL(listen.Addr()))
	if err != nil {
		return nil, err
	}
	_ = client.Close()
	if err := front.Accept(); err != nil {
		return nil, err
	}
	return &GRPCProxy{Proxy: front, endpoint: c.clientURL(front.Addr())}, nil
}
