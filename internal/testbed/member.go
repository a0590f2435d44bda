package testbed

import (
	"fmt"
	"strings"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/testbed/certs"
	"github.com/etcdx/etcdx/internal/testbed/port"
	"github.com/etcdx/etcdx/internal/testbed/proxy"
)

// A Member is one etcd server. Its fields and addresses outlive a restart.
type Member struct {
	Name string
	// ID changes only when the member is replaced, or the cluster is founded again.
	ID uint64
	// Proxy stands between the member and the clients that use Endpoint.
	Proxy *proxy.Proxy
	// PeerProxy stands between the member and the peers that dial it.
	PeerProxy *proxy.Proxy

	cluster     *Cluster
	args        []string
	clientPort  *port.Port
	peerPort    *port.Port
	metricsPort *port.Port
	peerFiles   certs.Files
	client      *clientv3.Client // nil until Connect

	mu        sync.Mutex
	proc      *Process // the latest, alive or not; nil before the first
	faults    Faults
	suspected bool // faulted since Leader last saw it work
}

// NewMember prepares a member's ports and certificate. Bootstrap, Restart and Connect
// then start it. Only one goroutine at a time may add members.
func (c *Cluster) NewMember() (_ *Member, err error) {
	m := &Member{Name: fmt.Sprintf("m%d", len(c.all())), cluster: c, faults: Killed}
	spec := certs.Loopback()
	spec.CommonName = m.Name
	peerCert, peerFiles, err := c.Issue(m.Name+"-peer", spec)
	if err != nil {
		return nil, err
	}
	m.peerFiles = peerFiles
	m.peerPort, m.PeerProxy, err = c.ReserveProxied(func(target string) (*proxy.Proxy, error) {
		return proxy.NewTLS(target, c.CA.MutualTLS(peerCert))
	})
	if err != nil {
		return nil, err
	}
	if m.clientPort, m.Proxy, err = c.ReserveProxied(proxy.New); err != nil {
		return nil, err
	}
	if m.metricsPort, err = c.reservePort(); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = append(c.members, m)
	return m, nil
}

// String returns the member's name.
func (m *Member) String() string { return m.Name }

// Endpoint returns the URL that reaches the member through its Proxy.
func (m *Member) Endpoint() string { return m.cluster.ClientURL(m.Proxy.Addr()) }

// DirectEndpoint returns the URL that bypasses the Proxy, as a benchmark should.
func (m *Member) DirectEndpoint() string { return m.cluster.ClientURL(m.clientPort.Addr()) }

// MetricsAddr returns the host:port of the member's plain HTTP metrics listener.
func (m *Member) MetricsAddr() string { return m.metricsPort.Addr() }

// DataDir returns the path of the member's data folder.
func (m *Member) DataDir() string { return m.cluster.Path(m.Name) }

// PeerURL returns the URL that reaches the member through its PeerProxy.
func (m *Member) PeerURL() string { return "https://" + m.PeerProxy.Addr() }

// Client returns a plain clientv3 client to DirectEndpoint alone. The cluster
// owns it. It is logged in as root, except on a learner, which refuses logins.
func (m *Member) Client() *clientv3.Client { return m.client }

// Process returns the member's latest process, which may have exited.
func (m *Member) Process() *Process {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.proc
}

// InitialCluster returns the value of etcd's --initial-cluster for these members.
func InitialCluster(members []*Member) string {
	var pairs []string
	for _, m := range members {
		pairs = append(pairs, m.Name+"="+m.PeerURL())
	}
	return strings.Join(pairs, ",")
}

// Bootstrap says which cluster the member is to found or join when it next starts with
// no data. The state is "new" or "existing".
func (m *Member) Bootstrap(token string, members []*Member, state string) {
	m.args = m.flags(token, InitialCluster(members), state)
}

// launch starts a process, unless the member has one that was not killed.
func (m *Member) launch() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.faultsLocked()&Killed == 0 {
		return nil
	}
	if m.proc != nil {
		m.proc.Kill() // after SIGTERM it may still be shutting down
	}
	p, err := m.cluster.RunEtcd(m.Name, m.args)
	if err != nil {
		return err
	}
	m.proc = p
	m.faults &^= Killed | Frozen
	return nil
}

// openToPeers lets the peers' proxy accept, once the process listens behind it.
func (m *Member) openToPeers() error {
	// etcd opens its peer port before its client port.
	if err := m.Process().AwaitListening(m.clientPort.Addr()); err != nil {
		return err
	}
	return m.PeerProxy.Accept()
}

// Connect waits until the member serves, and creates its Client, unless it has one.
func (m *Member) Connect() (err error) {
	if m.client == nil {
		m.client, err = m.Process().AwaitServing(m.DirectEndpoint())
	}
	return err
}

// identify learns the member's ID and the cluster's version.
func (m *Member) identify() error {
	return m.Process().Await(func() error {
		status, err := m.Status()
		if err != nil {
			return fmt.Errorf("asking for status: %w", err)
		}
		m.ID = status.Header.MemberId
		return m.cluster.Version.Set(status.Version)
	})
}
