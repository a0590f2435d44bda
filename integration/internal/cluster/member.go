package cluster

import (
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/certs"
	"github.com/etcdx/etcdx/integration/internal/port"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// A Member is one etcd server. Its fields and addresses outlive a restart.
// Only Cluster.Rebuild and Cluster.Replace change its ID.
type Member struct {
	Name string
	ID   uint64
	// Proxy stands between the member and the clients that use Endpoint.
	Proxy *proxy.Proxy

	cluster     *Cluster
	learner     bool
	args        []string
	clientPort  *port.Port
	peerPort    *port.Port
	metricsPort *port.Port
	peerProxy   *proxy.Proxy
	peerFiles   certs.Files
	client      *clientv3.Client

	mu        sync.Mutex
	proc      *process // the latest, alive or not
	killed    bool
	frozen    bool
	isolated  bool
	stray     bool
	diskHung  bool
	locked    bool
	release   func() // ends HangDisk or LockBackend
	suspected bool   // faulted since Leader last saw it work
}

func (c *Cluster) newMember(name string) (_ *Member, err error) {
	m := &Member{Name: name, cluster: c, killed: true}
	for _, p := range []**port.Port{&m.clientPort, &m.peerPort, &m.metricsPort} {
		if *p, err = c.reservePort(); err != nil {
			return nil, err
		}
	}
	spec := certs.Loopback()
	spec.CommonName = name
	peerCert, peerFiles, err := c.issue(name+"-peer", spec)
	if err != nil {
		return nil, err
	}
	m.peerFiles = peerFiles
	if m.peerProxy, err = c.adopt(proxy.NewTLS(m.peerPort.Addr(), c.CA.MutualTLS(peerCert))); err != nil {
		return nil, err
	}
	if m.Proxy, err = c.adopt(proxy.New(m.clientPort.Addr())); err != nil {
		return nil, err
	}
	return m, nil
}

// String returns the member's name.
func (m *Member) String() string { return m.Name }

// Endpoint returns the URL that reaches the member through its Proxy.
func (m *Member) Endpoint() string { return m.cluster.clientURL(m.Proxy.Addr()) }

// DirectEndpoint returns the URL that bypasses the Proxy, as a benchmark should.
func (m *Member) DirectEndpoint() string { return m.cluster.clientURL(m.clientPort.Addr()) }

// MetricsAddr returns the host:port of the member's plain HTTP metrics listener.
func (m *Member) MetricsAddr() string { return m.metricsPort.Addr() }

func (m *Member) dataDir() string { return m.cluster.path(m.Name) }

func (m *Member) peerURL() string { return "https://" + m.peerProxy.Addr() }

// Client returns a plain clientv3 client to DirectEndpoint alone. The cluster
// owns it. It is logged in as root, except on a learner, which refuses logins.
func (m *Member) Client() *clientv3.Client { return m.client }

// PID returns the ID of the member's latest process.
func (m *Member) PID() int { return m.process().PID() }

// CPUTime returns the user and system time that the running process has used.
// It works on Linux only.
func (m *Member) CPUTime() (time.Duration, error) { return cpuTime(m.PID()) }

func (m *Member) process() *process {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.proc
}

// launch starts a process, unless the member has one that was not killed.
func (m *Member) launch() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.killed {
		return nil
	}
	if m.proc != nil {
		m.proc.Kill() // after Terminate it may still be shutting down
	}
	p, err := m.cluster.spawn(m.Name, m.args)
	if err != nil {
		return err
	}
	m.proc, m.killed, m.frozen = p, false, false
	return nil
}

// open lets the proxies accept, once the process listens behind them.
func (m *Member) open() error {
	if err := m.openToPeers(); err != nil {
		return err
	}
	return m.Proxy.Accept()
}

func (m *Member) openToPeers() error {
	// etcd opens its peer port before its client port.
	if err := m.process().awaitListening(m.clientPort.Addr()); err != nil {
		return err
	}
	return m.peerProxy.Accept()
}

// connect waits until the member serves, and creates its client.
func (m *Member) connect() (err error) {
	m.client, err = m.cluster.awaitServing(m.process(), m.DirectEndpoint())
	return err
}

// ClusterID asks the member which cluster it belongs to.
func (m *Member) ClusterID() (id uint64, err error) {
	err = m.process().await(func() error {
		status, err := m.status()
		id = status.GetHeader().GetClusterId()
		return err
	})
	return id, err
}

// identify learns the member's ID and the cluster's version.
func (m *Member) identify() error {
	return m.process().await(func() error {
		status, err := m.status()
		if err != nil {
			return fmt.Errorf("asking for status: %w", err)
		}
		m.ID = status.Header.MemberId
		return m.cluster.Version.Set(status.Version)
	})
}
