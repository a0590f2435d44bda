// Package testbed runs real etcd clusters on loopback, and breaks them on request. It is
// the machinery of etcdxtest and of the integration tests, which add rarer faults to it.
//
// Each member is a child process, so that it can be killed and frozen. Members advertise
// proxies that stand before their client and peer ports, so that they can be cut off.
package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/coreos/go-semver/semver"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/testbed/certs"
	"github.com/etcdx/etcdx/internal/testbed/port"
	"github.com/etcdx/etcdx/internal/testbed/program"
	"github.com/etcdx/etcdx/internal/testbed/proxy"
)

// A Cluster is a set of running etcd members. Its exported fields never change, and its
// methods are safe for concurrent use.
type Cluster struct {
	// Config is what the cluster was started with, defaults included.
	Config Config
	// Voters are the members that the cluster started with.
	Voters []*Member
	// Version is the members' etcd release.
	Version semver.Version

	// CA signs all of the cluster's certificates, and CAFile is its PEM file.
	CA     *certs.CA
	CAFile string
	// ServerFiles are the certificate and key that the members show to clients.
	ServerFiles certs.Files
	// ClientCert names the root user, and ClientFiles are its PEM files.
	ClientCert  *certs.Cert
	ClientFiles certs.Files

	etcd  string // the binary's path
	dir   string
	admin *clientv3.Client

	steering sync.Mutex // orders the changes to admin's endpoints

	mu       sync.Mutex
	members  []*Member // the voters, and those added later
	auth     bool
	logins   []*rootLogin
	logs     []string // the names of the processes that have one
	cleanups []func()
	closed   bool
}

// FirstToken is the token that a cluster is founded with. etcd derives the IDs of the
// cluster and its members from it.
const FirstToken = "etcdx"

// New starts a cluster, and returns once every member serves and knows the leader. If
// etcd has to be built first, it says so to logf. The caller must call Close.
func New(cfg Config, logf program.Logf) (*Cluster, error) {
	etcd, err := program.Etcd(logf)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "etcdx-cluster-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{Config: cfg.withDefaults(), etcd: etcd, dir: dir}
	c.OnClose(func() { _ = os.RemoveAll(dir) })
	if err := c.start(); err != nil {
		err = fmt.Errorf("starting %s: %w\n%s", etcd, err, c.LogTails())
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start() error {
	if err := c.writeCerts(); err != nil {
		return err
	}
	for range c.Config.Size {
		m, err := c.NewMember()
		if err != nil {
			return err
		}
		c.Voters = append(c.Voters, m)
	}
	if err := c.Found(FirstToken); err != nil {
		return err
	}
	if err := c.AdmitClients(); err != nil {
		return err
	}
	if c.Config.Auth {
		return c.EnableAuth()
	}
	return nil
}

// Found starts the voters, none of which may be running, as a new cluster. It waits for a
// leader, and learns the members' IDs. Their proxies refuse clients until AdmitClients.
func (c *Cluster) Found(token string) (err error) {
	for _, m := range c.Voters {
		m.Bootstrap(token, c.Voters, "new")
		if err := m.launch(); err != nil {
			return err
		}
	}
	for _, step := range []func(*Member) error{(*Member).openToPeers, (*Member).Connect, (*Member).identify} {
		for _, m := range c.Voters {
			if err := step(m); err != nil {
				return err
			}
		}
	}
	if c.admin == nil {
		if c.admin, err = c.Dial(directEndpoints(c.Voters)); err != nil {
			return err
		}
	}
	_, err = c.Leader()
	return err
}

// AdmitClients has the voters' proxies accept connections.
func (c *Cluster) AdmitClients() error {
	for _, m := range c.Voters {
		if err := m.Proxy.Accept(); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) writeCerts() (err error) {
	if c.CA, err = certs.NewCA(); err != nil {
		return err
	}
	caFiles, err := c.CA.Write(c.dir, "ca")
	if err != nil {
		return err
	}
	c.CAFile = caFiles.Cert
	if _, c.ServerFiles, err = c.Issue("server", *c.Config.ServerCert); err != nil {
		return err
	}
	c.ClientCert, c.ClientFiles, err = c.Issue("client", certs.Spec{CommonName: RootUser})
	return err
}

// Issue has CA sign a certificate, and writes it to the cluster's folder under this name.
func (c *Cluster) Issue(name string, spec certs.Spec) (*certs.Cert, certs.Files, error) {
	cert, err := c.CA.Issue(spec)
	if err != nil {
		return nil, certs.Files{}, err
	}
	files, err := cert.Write(c.dir, name)
	return cert, files, err
}

// Path returns a path in the cluster's folder, which Close deletes.
func (c *Cluster) Path(name string) string { return filepath.Join(c.dir, name) }

// ReserveProxied reserves a port for a process to listen on, and starts a proxy to it with
// newProxy. The proxy refuses until it is told to Accept. Both close with the cluster.
func (c *Cluster) ReserveProxied(newProxy func(target string) (*proxy.Proxy, error)) (*port.Port, *proxy.Proxy, error) {
	behind, err := c.reservePort()
	if err != nil {
		return nil, nil, err
	}
	front, err := newProxy(behind.Addr())
	if err != nil {
		return nil, nil, err
	}
	front.Refuse()
	c.OnClose(front.Close)
	return behind, front, nil
}

func (c *Cluster) reservePort() (*port.Port, error) {
	p, err := port.Reserve()
	if err != nil {
		return nil, err
	}
	c.OnClose(p.Release)
	return p, nil
}

func (c *Cluster) all() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.members)
}

// OnClose has Close call f, before the functions that were given earlier. If the cluster
// is closed already, it calls f at once.
func (c *Cluster) OnClose(f func()) {
	c.mu.Lock()
	closed := c.closed
	if !closed {
		c.cleanups = append(c.cleanups, f)
	}
	c.mu.Unlock()
	if closed {
		f()
	}
}

// CloseWith closes the cluster when t ends. If t has failed, it first shows the end of each log.
func (c *Cluster) CloseWith(t testing.TB) {
	t.Helper()
	t.Cleanup(func() {
		t.Helper()
		if t.Failed() {
			t.Logf("etcd %v\n%s", c.Version, c.LogTails())
		}
		c.Close()
	})
}

// Close ends the cluster's processes, proxies and clients, and deletes its
// files. It may be called twice.
func (c *Cluster) Close() {
	c.mu.Lock()
	cleanups := c.cleanups
	c.cleanups, c.closed = nil, true
	c.mu.Unlock()

	for _, f := range slices.Backward(cleanups) {
		f()
	}
}
