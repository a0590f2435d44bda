// Package cluster runs real etcd clusters on loopback, and breaks them on request.
//
// Each member is a child process, so that it can be killed and frozen. The child
// is the binary that ETCD_BIN names, or one that is built once into the user's cache
// folder. Members advertise proxies that stand before their client and peer ports.
//
// Programs call [New] and get errors. Tests call [Start], which cleans up and
// fails the test instead.
package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/coreos/go-semver/semver"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/certs"
	"github.com/etcdx/etcdx/integration/internal/port"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// A Cluster is a set of running etcd members. Its fields never change. Its
// methods are safe for concurrent use, except Close and those that change the
// membership or replace the data.
type Cluster struct {
	// Members are the voting members that the cluster started with.
	Members []*Member
	// Version is the members' etcd release.
	Version semver.Version
	// GRPCProxy is what Endpoints leads to if ThroughGRPCProxy, and otherwise nil.
	GRPCProxy *GRPCProxy

	// CA signs all of the cluster's certificates, and CAFile is its PEM file.
	CA     *certs.CA
	CAFile string
	// ClientCert names the root user, and ClientFiles are its PEM files.
	ClientCert  *certs.Cert
	ClientFiles certs.Files

	cfg         Config
	dir         string
	serverFiles certs.Files
	admin       *clientv3.Client
	rebuilds    int

	steering sync.Mutex // orders the changes to admin's endpoints

	mu       sync.Mutex
	learners []*Member
	auth     bool
	logins   []*rootLogin
	logs     []string // paths
	cleanups []func()
}

// New starts a cluster, and returns once every member serves and knows the
// leader. The caller must call Close.
func New(cfg Config) (*Cluster, error) {
	dir, err := os.MkdirTemp("", "etcdx-cluster-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{cfg: cfg.withDefaults(), dir: dir}
	c.onClose(func() { _ = os.RemoveAll(dir) })
	if err := c.start(); err != nil {
		err = fmt.Errorf("starting etcd: %w\n%s", err, c.LogTails())
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start() error {
	if err := c.writeCerts(); err != nil {
		return err
	}
	for i := range c.cfg.Size {
		m, err := c.newMember(fmt.Sprintf("m%d", i))
		if err != nil {
			return err
		}
		c.Members = append(c.Members, m)
	}
	for _, m := range c.Members {
		m.args = m.flags(initialCluster(c.Members), "new")
		if err := m.launch(); err != nil {
			return err
		}
	}
	for _, m := range c.Members {
		if err := m.open(); err != nil {
			return err
		}
	}
	for _, m := range c.Members {
		if err := m.connect(); err != nil {
			return err
		}
		if err := m.identify(); err != nil {
			return err
		}
	}

	var err error
	if c.admin, err = c.dial(directEndpoints(c.Members)); err != nil {
		return err
	}
	if _, err := c.Leader(); err != nil {
		return err
	}
	if c.cfg.Auth {
		if err := c.EnableAuth(); err != nil {
			return err
		}
	}
	if ThroughGRPCProxy() {
		c.GRPCProxy, err = c.StartGRPCProxy()
	}
	return err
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
	if _, c.serverFiles, err = c.issue("server", *c.cfg.ServerCert); err != nil {
		return err
	}
	c.ClientCert, c.ClientFiles, err = c.issue("client", certs.Spec{CommonName: RootUser})
	return err
}

func (c *Cluster) issue(name string, spec certs.Spec) (*certs.Cert, certs.Files, error) {
	cert, err := c.CA.Issue(spec)
	if err != nil {
		return nil, certs.Files{}, err
	}
	files, err := cert.Write(c.dir, name)
	return cert, files, err
}

func (c *Cluster) path(name string) string { return filepath.Join(c.dir, name) }

func (c *Cluster) reservePort() (*port.Port, error) {
	p, err := port.Reserve()
	if err != nil {
		return nil, err
	}
	c.onClose(p.Release)
	return p, nil
}

// adopt takes what a proxy's constructor returns. The proxy closes with the
// cluster, and refuses until there is a process behind it.
func (c *Cluster) adopt(p *proxy.Proxy, err error) (*proxy.Proxy, error) {
	if err != nil {
		return nil, err
	}
	p.Refuse()
	c.onClose(p.Close)
	return p, nil
}

func initialCluster(members []*Member) string {
	var pairs []string
	for _, m := range members {
		pairs = append(pairs, m.Name+"="+m.peerURL())
	}
	return strings.Join(pairs, ",")
}

// all returns the voters and the learners.
func (c *Cluster) all() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Concat(c.Members, c.learners)
}

// Member returns the voter or learner with this ID, as found in a response
// header, or nil.
func (c *Cluster) Member(id uint64) *Member {
	for _, m := range c.all() {
		if m.ID == id {
			return m
		}
	}
	return nil
}

// AtLeast reports whether the members run the given release or a later one.
func (c *Cluster) AtLeast(major, minor, patch int64) bool {
	return slices.Compare(c.Version.Slice(), []int64{major, minor, patch}) >= 0
}

// AddLearner starts a learner and waits until it serves. It becomes part of
// neither Members nor Endpoints. By default etcd allows one learner at a time.
func (c *Cluster) AddLearner() (*Member, error) {
	others := c.all()
	if slices.ContainsFunc(others, (*Member).faulted) {
		return nil, errors.New("adding a learner: a member is under a fault")
	}
	m, err := c.newMember(fmt.Sprintf("m%d", len(others)))
	if err != nil {
		return nil, err
	}
	m.learner = true

	ctx, cancel := patiently()
	defer cancel()
	resp, err := c.admin.MemberAddAsLearner(ctx, []string{m.peerURL()})
	if err != nil {
		return nil, fmt.Errorf("adding a learner: %w", err)
	}
	m.ID = resp.Member.ID

	// The learner gives up if the member that it asks has not yet heard of it.
	if _, err := c.Leader(); err != nil {
		return nil, err
	}
	m.args = m.flags(initialCluster(append(others, m)), "existing")
	if err := m.Restart(); err != nil {
		return nil, err
	}
	if err := m.connect(); err != nil {
		return nil, err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.learners = append(c.learners, m)
	return m, nil
}

func (c *Cluster) onClose(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanups = append(c.cleanups, f)
}

// Close ends the cluster's processes, proxies and clients, and deletes its
// files. It may be called twice.
func (c *Cluster) Close() {
	c.mu.Lock()
	cleanups := c.cleanups
	c.cleanups = nil
	c.mu.Unlock()

	for _, f := range slices.Backward(cleanups) {
		f()
	}
}
