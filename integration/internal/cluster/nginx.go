package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// nginxConfig takes the address to listen on and the servers. Its paths are relative
// to nginx's prefix. With no master process, one signal ends it all.
const nginxConfig = `
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path tmp;
	proxy_temp_path tmp;
	fastcgi_temp_path tmp;
	uwsgi_temp_path tmp;
	scgi_temp_path tmp;
	client_max_body_size 0;
	server {
		listen %s http2;
		location / {
			grpc_pass grpc://etcd;
			grpc_read_timeout 1h;
			grpc_send_timeout 1h;
			client_body_timeout 1h;
		}
	}
	upstream etcd { %s }
}
`

// An Nginx is a running nginx, whose grpc_pass gives each call to the next voter,
// through that member's Proxy.
type Nginx struct {
	// Proxy stands between nginx and its clients.
	Proxy *proxy.Proxy
}

// Endpoint returns the URL that reaches nginx through its Proxy.
func (n *Nginx) Endpoint() string { return "http://" + n.Proxy.Addr() }

// StartNginx starts an nginx, which closes with the cluster. If none is installed,
// the error is [errors.ErrUnsupported].
func (c *Cluster) StartNginx() (*Nginx, error) {
	if c.Config.TLS {
		return nil, errors.New("starting nginx: it is not set up for members that serve TLS")
	}
	bin, err := exec.LookPath("nginx")
	if err != nil {
		bin, err = exec.LookPath("/usr/sbin/nginx") // which Debian has only on root's path
	}
	if err != nil {
		return nil, fmt.Errorf("%w: nginx is not installed", errors.ErrUnsupported)
	}
	listen, front, err := c.ReserveProxied(proxy.New)
	if err != nil {
		return nil, err
	}

	name := "nginx-" + strings.TrimPrefix(listen.Addr(), "127.0.0.1:")
	prefix := c.Path(name)
	servers := "server " + strings.Join(c.proxyAddrs(), "; server ") + ";"
	if err := os.Mkdir(prefix, 0o700); err != nil {
		return nil, err
	}
	if err := os.WriteFile(prefix+"/nginx.conf", fmt.Appendf(nil, nginxConfig, listen.Addr(), servers), 0o600); err != nil {
		return nil, err
	}
	p, err := c.Run(name, bin, []string{"-p", prefix, "-c", "nginx.conf", "-e", "stderr"})
	if err != nil {
		return nil, err
	}
	if err := p.AwaitListening(listen.Addr()); err != nil {
		return nil, err
	}
	return &Nginx{Proxy: front}, front.Accept()
}

// StartNginx is [Cluster.StartNginx].
func (f *Fixture) StartNginx() *Nginx {
	f.t.Helper()
	n, err := f.Cluster.StartNginx()
	f.check(err)
	return n
}
